// Builds and updates elements. A string only ever becomes text, never markup.

export const $ = (selector) => document.querySelector(`main ${selector}`);

export function el(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.filter((child) => child || child === 0));
  return element;
}

export function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(node);
}

// Changes only what differs, so that the focus stays. Text that is selected is left as it is.
export function fill(parent, ...children) {
  const news = [...el("div", {}, ...children).childNodes];
  const keyOf = (node) => node.dataset?.key;
  const wanted = new Set(news.map(keyOf));
  const olds = new Map([...parent.children].filter(keyOf).map((old) => [keyOf(old), old]));
  for (const [key, old] of olds) if (!wanted.has(key) && !isSelected(old)) old.remove();
  let old = parent.firstChild;
  for (const node of news) {
    while (old && keyOf(old) && !wanted.has(keyOf(old))) old = old.nextSibling;
    const moved = olds.get(keyOf(node));
    if (moved && moved !== old && isSelected(moved)) continue;
    if (old && keyOf(old) === keyOf(node)) {
      const next = old.nextSibling;
      update(old, node);
      old = next;
    } else {
      moved?.remove();
      parent.insertBefore(node, old);
    }
  }
  for (let next; old; old = next) {
    next = old.nextSibling;
    if (!isSelected(old)) old.remove();
  }
}

function update(old, node) {
  if (old.isEqualNode(node)) return;
  if (old.tagName && old.tagName === node.tagName) {
    for (const { name } of [...old.attributes])
      if (!node.hasAttribute(name)) old.removeAttribute(name);
    for (const { name, value } of node.attributes) {
      if (name === "style")
        old.style.cssText = value; // the page's policy forbids the attribute
      else if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    }
    fill(old, ...node.childNodes);
  } else if (!isSelected(old)) old.replaceWith(node);
}

// Each row is its key and then its cells. A head that ends in "*" takes the room that is left.
export function table(selector, heads, rows, given = {}) {
  const names = heads.map((head) => head.replace(/\*$/, ""));
  const { total = rows.length, none = "None.", head = (name) => el("th", {}, name) } = given;
  const cell = (value, at) =>
    el("td", { "data-label": names[at], class: heads[at].endsWith("*") && "long" }, value);
  const row = ([key, ...cells]) => el("tr", { "data-key": key }, ...cells.map(cell));
  const more = total > rows.length ? `and ${number(total - rows.length)} more` : "";
  fill(
    $(`${selector} table`),
    el("caption", {}, rows.length ? more : none),
    el("thead", {}, rows.length ? el("tr", {}, ...names.map(head)) : null),
    el("tbody", {}, ...rows.map(row)),
  );
}

// Each is a name and a value. Those with no value are left out.
export function facts(list, entries) {
  const pair = ([name, value]) => [
    el("dt", { "data-key": `dt ${name}` }, name),
    el("dd", { "data-key": `dd ${name}` }, value),
  ];
  fill(list, ...entries.filter(([, value]) => value).flatMap(pair));
}

// Each choice is a value and its label.
export function choices(select, list, chosen) {
  fill(select, ...list.map(([value, label]) => el("option", { value }, label)));
  if (select.value !== chosen) select.value = chosen;
}

export function bar(kind, share) {
  const part = el("span", { class: kind });
  part.style.width = `${(100 * share).toFixed(2)}%`;
  return part;
}

export const number = (count) => count.toLocaleString("en-US");
export const plural = (count, word) => `${number(count)} ${word}${count === 1 ? "" : "s"}`;
export const state = (name, words = name) => el("span", { class: `state ${name}` }, words);
export const joined = (parts, between = ", ") =>
  el("span", {}, ...parts.flatMap((part, at) => (at ? [between, part] : [part])));

const linkTo = (view) => (word) =>
  el("a", { href: `#${view}/${encodeURIComponent(word)}` }, String(word));
export const [jobLink, groupLink, pilotLink] = ["job", "group", "pilot"].map(linkTo);

// One of our sentences, with a link for each job, group and pilot that it names.
export function withLinks(sentence) {
  const names =
    /(?<=\bjob (?:\d+(?: \([a-z ]+\))?, )*)(\d+)\b|(?<=\bgroup )([\w.@:+-]+)|(?<=\bpilot )(\d+)\b/g;
  const parts = [];
  let at = 0;
  for (const { 0: word, 1: job, 2: group, index } of sentence.matchAll(names)) {
    parts.push(sentence.slice(at, index), (job ? jobLink : group ? groupLink : pilotLink)(word));
    at = index + word.length;
  }
  return el("span", {}, ...parts, sentence.slice(at));
}

// `main.js` sends it when it is pressed.
export function action(label, path, what, { harsh = false, ask = "" } = {}) {
  const attributes = { "data-post": path, "data-ask": ask, "aria-label": `${label} ${what}` };
  return el("button", { class: harsh ? "acts harsh" : "acts", ...attributes }, label);
}

export function duration(seconds, digits = 0) {
  if (seconds === null || seconds === undefined) return null;
  if (seconds < 59.5) return `${seconds.toFixed(digits)} s`;
  const whole = Math.round(seconds);
  const two = (part) => String(Math.floor(part)).padStart(2, "0");
  return `${Math.floor(whole / 3600)}:${two((whole / 60) % 60)}:${two(whole % 60)}`;
}

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return `${+(bytes / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function amounts(stock) {
  const shown = Object.entries(stock).filter(([name, n]) => n && !(name === "nodes" && n === 1));
  return shown.map(([name, n]) => `${name}=${name === "memory" ? size(n) : n}`).join("  ");
}

export const pairs = (values) =>
  Object.entries(values)
    .map(([name, value]) => `${name}=${value}`)
    .join("  ");

// Such as "failed (exit 3)".
export function verdict(job) {
  const code = { exit: job.exit_code, signal: job.signal }[job.reason];
  return job.reason ? `${job.state} (${job.reason}${code ? ` ${code}` : ""})` : job.state;
}

export const STATES = [
  "done",
  "failed",
  "cancelled",
  "running",
  "stopping",
  "stuck",
  "queued",
  "waiting",
];
export const sum = (counts) => Object.values(counts).reduce((all, count) => all + count, 0);
export const ended = (counts) => sum(STATES.slice(0, 3).map((name) => counts[name] ?? 0));
// A run submits its inputs only as there is room, and those that it has yet to count too.
export const withUnsubmitted = (counts, groups) => ({
  ...counts,
  unsubmitted: sum(groups.map((group) => group.unsubmitted)),
});
export const notSubmitted = ({ unsubmitted }) =>
  unsubmitted > 0 &&
  el("li", { "data-key": "unsubmitted", class: "quiet" }, `${number(unsubmitted)} not submitted`);
export const bars = (counts) =>
  STATES.filter((name) => counts[name]).map((name) => bar(name, counts[name] / sum(counts)));
