// Shows output as a terminal would. xterm.js interprets it, and its rows become plain elements, so
// that they wrap and can be selected and searched like any text.

import { el, isSelected } from "./dom.js";
import { Terminal } from "./vendor/xterm.js";

const [COLUMNS, ROWS] = [1000, 50];

// The first sixteen are the style sheet's, so that they suit light and dark.
function colour(isRgb, code) {
  if (isRgb) return `#${code.toString(16).padStart(6, "0")}`;
  if (code < 16) return `var(--ansi${code % 8})`;
  if (code >= 232) return `rgb(${Array(3).fill(8 + 10 * (code - 232))})`;
  const levels = [36, 6, 1].map((step) => Math.floor((code - 16) / step) % 6);
  return `rgb(${levels.map((level) => level && 55 + 40 * level)})`;
}

function styleOf(cell) {
  if (cell.isAttributeDefault()) return "";
  let ink = !cell.isFgDefault() && colour(cell.isFgRGB(), cell.getFgColor());
  let ground = !cell.isBgDefault() && colour(cell.isBgRGB(), cell.getBgColor());
  if (cell.isInverse()) [ink, ground] = [ground, ink || "var(--ink)"];
  if (ground && (!ink || (cell.isFgPalette() && cell.getFgColor() < 16))) ink = "var(--on-band)";
  return [
    ink && `color: ${ink}`,
    ground && `background: ${ground}`,
    cell.isBold() && "font-weight: bold",
    cell.isItalic() && "font-style: italic",
    cell.isDim() && "opacity: .7",
    cell.isUnderline() && "text-decoration: underline",
  ]
    .filter(Boolean)
    .join(";");
}

// A row of the terminal, as [style, text] for each run of one style.
function runsOf(line, cell) {
  const runs = [["", line.isWrapped ? "" : "\n"]];
  for (
    let at = 0, left = line.translateToString(true).length;
    left > 0 && at < line.length;
    at += 1
  ) {
    if (!line.getCell(at, cell).getWidth()) continue;
    const [style, text] = [styleOf(cell), cell.getChars() || " "];
    if (style === runs.at(-1)[0]) runs.at(-1)[1] += text;
    else runs.push([style, text]);
    left -= text.length;
  }
  return runs;
}

function rowOf(runs, isFirst) {
  return el(
    "span",
    {},
    ...runs.map(([style, text], at) => {
      if (!style) return isFirst && !at ? text.replace(/^\n/, "") : text;
      const run = el("span", {}, text);
      run.style.cssText = style;
      return run;
    }),
  );
}

export class Screen {
  #terminal;
  #cell;
  #scrolled = 0; // rows that have left the terminal's top, and so cannot change
  #pending = new Map(); // rows that `box` lacks, by their numbers
  #dropped = 0;
  #decoder = new TextDecoder();

  // Empties `box`, and from then on keeps the last `most` rows in it.
  constructor(box, most = 5000) {
    Object.assign(this, { box, most });
    box.replaceChildren();
    const terminal = new Terminal({
      cols: COLUMNS,
      rows: ROWS,
      scrollback: 1,
      convertEol: true,
      scrollOnEraseInDisplay: true,
      allowProposedApi: true,
      logLevel: "off",
    });
    [this.#terminal, this.#cell] = [terminal, terminal.buffer.active.getNullCell()];
    // A region that scrolls by itself, a second screen and a reset would each lose lines of the log.
    terminal.parser.registerCsiHandler({ final: "r" }, () => true);
    for (const final of "hl")
      terminal.parser.registerCsiHandler({ prefix: "?", final }, () => true);
    terminal.parser.registerEscHandler({ final: "c" }, () => true);
    terminal.onScroll(() => {
      const buffer = terminal.buffer.active;
      if (!buffer.baseY) return;
      this.#pending.set(this.#scrolled, runsOf(buffer.getLine(buffer.baseY - 1), this.#cell));
      this.#pending.delete(this.#scrolled - this.most);
      this.#scrolled += 1;
    });
  }

  get isCut() {
    return this.#dropped > 0;
  }

  // Takes text or bytes, which may end anywhere.
  async write(data) {
    const text = typeof data === "string" ? data : this.#decoder.decode(data, { stream: true });
    // CAN ends any control sequence, so one that is broken hides no more than the rest of its line.
    const safe = text.replace(/[\x80-\x9f]/g, "\ufffd").replaceAll("\n", "\x18\n");
    await new Promise((resolve) => this.#terminal.write(safe, resolve));
    const buffer = this.#terminal.buffer.active;
    const rows = [...Array(ROWS).keys()].map((y) =>
      runsOf(buffer.getLine(buffer.baseY + y), this.#cell),
    );
    const isBlank = (runs) => runs.length === 1 && !runs[0][1].trim();
    const shown = this.#dropped + this.box.childElementCount - this.#scrolled;
    const count = Math.max(shown, 1 + rows.findLastIndex((runs) => !isBlank(runs)));
    rows.slice(0, count).forEach((runs, y) => this.#pending.set(this.#scrolled + y, runs));
    this.#show();
  }

  #show() {
    const { box } = this;
    const follows = box.scrollTop + box.clientHeight >= box.scrollHeight - 8 && !isSelected(box);
    const rows = [...box.children];
    for (const [place, runs] of [...this.#pending].sort(([a], [b]) => a - b)) {
      if (place > this.#dropped + rows.length) {
        // more came at once than is kept
        rows.splice(0).forEach((row) => row.remove());
        this.#dropped = place;
      }
      const [old, row] = [rows[place - this.#dropped], rowOf(runs, place === this.#dropped)];
      if (old && isSelected(old)) continue;
      if (old && !old.isEqualNode(row)) old.replaceWith((rows[place - this.#dropped] = row));
      if (!old) rows.push(box.appendChild(row));
      this.#pending.delete(place);
    }
    if (follows) {
      const surplus = rows.slice(0, -this.most);
      surplus.forEach((row) => row.remove());
      this.#dropped += surplus.length;
      box.scrollTop = box.scrollHeight;
    }
  }
}

// For text that is whole. It is shown anew only if it has changed.
const shownIn = new WeakMap();
export async function showText(box, text, most) {
  if (shownIn.get(box) === String(text) || (shownIn.has(box) && isSelected(box))) return;
  shownIn.set(box, String(text));
  await new Screen(box, most).write(text);
}
