// Failures, gathered by cause.

import { queryOf } from "./address.js";
import { $, el, fill, jobLink, number, pairs, plural, state } from "./dom.js";
import { showText } from "./terminal.js";

const LAST_LINES = 8;

// `whole` gives the table's page once all of it has been read.
export function causes(source, scope, whole) {
  const section = $("#causes");
  const [list, more] = [el("div"), el("p", { class: "quiet" })];
  section.append(el("h2", {}, "Failures"), list, more);
  const items = new Map();

  return async () => {
    if (!whole()) return;
    const found = await source.causes(queryOf(scope));
    const current = new Set(found.causes.map(({ cause }) => cause));
    for (const [cause, item] of items) {
      if (!current.has(cause) && items.delete(cause)) item.remove();
    }
    section.hidden = !found.total;
    // They keep their places, so that no button moves under the pointer.
    for (const each of found.causes) {
      if (!items.has(each.cause)) items.set(each.cause, list.appendChild(newItem()));
      await describe(
        items.get(each.cause),
        each,
        source.retry && (() => source.retry(scope, each)),
      );
    }
    const rest = found.total - found.causes.length;
    fill(more, rest > 0 && `And ${plural(rest, "rarer cause")}, whose jobs are in the table.`);
  };
}

function newItem() {
  return el(
    "article",
    { class: "cause" },
    el(
      "div",
      { class: "row" },
      el("h3"),
      el(
        "span",
        {},
        el("button", { class: "list" }, "List"),
        el("button", { class: "acts retry" }, "Retry…"),
      ),
    ),
    el("p"),
    el("pre", { tabindex: 0, "aria-label": "The last lines of stderr" }),
  );
}

async function describe(item, { cause, count, job, shared }, retry) {
  const part = (selector) => item.querySelector(selector);
  const has = pairs(shared) && `${count > 1 ? "All have" : "It has"} ${pairs(shared)}. `;
  const isBlocked = job.reason === "dependency";
  fill(part("h3"), state("failed", `${number(count)} × `), cause);
  fill(
    part("p"),
    has,
    count > 1 ? "The latest is job " : "It is job ",
    jobLink(job.id),
    isBlocked ? ". A retry of what failed before runs these again too." : job.tail ? ":" : ".",
    !job.tail && !isBlocked && job.error && ` ${job.error}`,
  );
  part(".list").dataset.set = JSON.stringify({ cause, state: "" });
  part(".list").setAttribute("aria-label", `List: ${cause}`);
  part(".retry").setAttribute("aria-label", `Retry: ${cause}`);
  part(".retry").hidden = !retry || isBlocked;
  part(".retry").onclick = retry;
  part("pre").hidden = !job.tail;
  await showText(part("pre"), job.tail ?? "", LAST_LINES);
}
