// Builds and updates elements. A string only ever becomes text, never markup.

export const $ = (selector) => document.querySelector(`main ${selector}`);

export function el(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.filter((child) => child !== null && child !== undefined));
  return element;
}

// Changes only what differs, so that the focus and a selection outlive each update.
export function fill(parent, ...children) {
  const fresh = el("div", {}, ...children);
  const [olds, news] = [[...parent.childNodes], [...fresh.childNodes]];
  const keyOf = (node) => node.dataset?.key;
  const wanted = new Set(news.map(keyOf));
  olds.filter((old) => keyOf(old) && !wanted.has(keyOf(old))).forEach((old) => old.remove());
  news.forEach((node, at) => {
    const old = parent.childNodes[at];
    if (!old) parent.append(node);
    else if (old.isEqualNode(node)) return;
    else if (keyOf(old) !== keyOf(node)) old.before(node);
    else if (old.tagName === "BUTTON" && node.tagName === "BUTTON") {
      for (const { name, value } of node.attributes) old.setAttribute(name, value);
      old.textContent = node.textContent;
    } else if (old.cloneNode().isEqualNode(node.cloneNode())) fill(old, ...node.childNodes);
    else old.replaceWith(node);
  });
  while (parent.childNodes.length > news.length) parent.lastChild.remove();
}

// Each row is its key and then its cells. A head that ends in "*" takes the room that is left.
export function table(selector, heads, rows, { total = rows.length, none = "None." } = {}) {
  const cell = (value, at) => el("td", heads[at].endsWith("*") ? { class: "long" } : {}, value);
  const row = ([key, ...cells]) => el("tr", { "data-key": key }, ...cells.map(cell));
  const head = el("tr", {}, ...heads.map((name) => el("th", {}, name.replace("*", ""))));
  const more = total > rows.length ? `and ${number(total - rows.length)} more` : "";
  fill(
    $(`${selector} table`),
    el("caption", {}, rows.length ? more : none),
    el("thead", {}, rows.length ? head : null),
    el("tbody", {}, ...rows.map(row)),
  );
}

export function bar(kind, share) {
  const part = el("span", { class: kind });
  part.style.width = `${(100 * share).toFixed(2)}%`;
  return part;
}

export const number = (count) => count.toLocaleString("en-US");
export const jobLink = (id) => el("a", { href: `#job/${id}` }, String(id));
export const state = (name, words = name) => el("span", { class: `state ${name}` }, words);

// `main.js` sends it when it is pressed.
export function action(label, path, what, { harsh = false, ask = "" } = {}) {
  const attributes = { "data-post": path, "data-ask": ask, "aria-label": `${label} ${what}` };
  return el("button", { class: harsh ? "harsh" : "", ...attributes }, label);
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

// Such as "failed (exit 3)".
export function verdict(job) {
  const code = { exit: job.exit_code, signal: job.signal }[job.reason];
  return job.reason ? `${job.state} (${job.reason}${code ? ` ${code}` : ""})` : job.state;
}
