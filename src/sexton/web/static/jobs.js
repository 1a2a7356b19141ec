// A group, or other jobs, as a table with their failures and pictures. The page and the report give
// it a `source`, which answers as the routes under /api/table do.

import { change, here, queryOf } from "./address.js";
import { causes } from "./causes.js";
import { pictures } from "./pictures.js";
import {
  $,
  STATES,
  bars,
  choices,
  duration,
  el,
  ended,
  fill,
  groupLink,
  jobLink,
  notSubmitted,
  number,
  plural,
  size,
  state,
  sum,
  table,
  verdict,
  withUnsubmitted,
} from "./dom.js";
import { AGAIN, OVER, refresh } from "./polls.js";

const ROWS = 100;
const SLOW_MS = 100;
const TYPING_MS = 150;

export function jobs(source, scope) {
  const title = scope.group ?? (scope.ids ? `Jobs ${scope.ids.replaceAll(",", ", ")}` : "All jobs");
  document.title = `${title} · sexton`;
  document.querySelector("main").replaceChildren(...layout(title));
  const asked = (...names) =>
    queryOf({
      ...scope,
      ...Object.fromEntries(names.map((name) => [name, here().query.get(name)])),
    });
  const search = () => asked("q", "state", "cause", "sort");
  let [answered, page, isStopped, request] = [null, null, false, new AbortController()];

  listen(source, search);
  $("#stop").addEventListener("click", () => {
    isStopped = !isStopped;
    request.abort();
    showWork(page?.reading, isStopped);
    refresh();
  });

  async function rows() {
    const query = asked("q", "state", "cause", "sort", "from");
    if (isStopped) return OVER;
    request = new AbortController();
    const isNew = String(query) !== answered;
    const slow = isNew && setTimeout(() => $("#working") && showWork(page?.reading ?? {}), SLOW_MS);
    try {
      const wasReading = !page || page.reading;
      page = await source.table(query, request.signal);
      if (wasReading && !page.reading) refresh(); // the failures and the pictures waited for this
    } catch (error) {
      if (request.signal.aborted) return OVER;
      throw error;
    } finally {
      clearTimeout(slow);
    }
    answered = String(query);
    showWork(page.reading);
    showRows(page, scope, Number(query.get("from")));
    source.linkCsv($("#csv"), search());
    return page.reading ? AGAIN : null;
  }

  async function progress() {
    const group = scope.group && (await source.group(scope.group));
    if (group) showProgress(withUnsubmitted(group.jobs, [group]), group.time_left);
    else if (whole()) showProgress(page.whole ?? page.counts);
  }

  const whole = () => page && !page.reading && page;
  const pauseMs = source.isLive ? 1000 : 0;
  return [
    [rows, pauseMs],
    [progress, pauseMs],
    [causes(source, scope, whole), pauseMs],
    [pictures(source, search, whole), 2 * pauseMs],
  ];
}

function layout(title) {
  const button = (id, label) => el("button", { id, type: "button" }, label);
  const hint = "words, or lr=0.1 loss<2";
  return [
    el(
      "section",
      {},
      el(
        "div",
        { class: "row" },
        el("h2", { id: "title", class: "large" }, title),
        el("span", { id: "pace", class: "quiet" }),
      ),
      el("div", { id: "bar", class: "bar", role: "img", "aria-labelledby": "pace" }),
      el("ul", { id: "counts", class: "legend" }),
    ),
    el(
      "section",
      { id: "jobs" },
      el(
        "div",
        { class: "controls" },
        el("h2", {}, "Jobs"),
        el("input", {
          id: "search",
          type: "search",
          "aria-label": "Search",
          placeholder: hint,
          maxlength: 500,
        }),
        el("select", { id: "only", "aria-label": "State" }),
        button("any-cause", ""),
        el("a", { id: "csv", href: "#" }, "Download CSV"),
      ),
      el(
        "p",
        { id: "working", hidden: true },
        el("span", { role: "status" }),
        " ",
        button("stop", "Stop"),
      ),
      el(
        "div",
        { class: "controls" },
        el("span", { id: "shown", class: "quiet" }),
        button("previous", "Previous"),
        button("later", "Next"),
      ),
      el("div", { class: "scrolls" }, el("table", { class: "sorted" })),
    ),
    el("section", { id: "causes", hidden: true }),
    el("section", { id: "pictures", hidden: true }),
  ];
}

// A button with `data-set` changes those parts of the address.
function listen(source, search) {
  const set = (values) => {
    change({ from: "", ...values });
    if (!document.activeElement.matches("input")) getSelection().empty(); // it would keep its rows
    source.linkCsv($("#csv"), search());
    $(".scrolls").scrollTop = 0;
    refresh();
  };
  let typing = 0;
  $("#search").value = here().query.get("q") ?? "";
  $("#search").addEventListener("input", ({ target }) => {
    clearTimeout(typing);
    typing = setTimeout(() => target.isConnected && set({ q: target.value }), TYPING_MS);
  });
  $("#only").addEventListener("change", ({ target }) => set({ state: target.value }));
  for (const section of document.querySelectorAll("main section")) {
    section.addEventListener("click", ({ target }) => {
      const values = target.closest("[data-set]")?.dataset.set;
      if (values) set(JSON.parse(values));
      if (values && section.id !== "jobs") $("#jobs").scrollIntoView();
    });
  }
  $("#any-cause").hidden = $("#previous").hidden = $("#later").hidden = true;
  $("#any-cause").dataset.set = JSON.stringify({ cause: "" });
}

function showWork(reading, isStopped = false) {
  const part = reading?.total ? `${number(reading.read)} of ${plural(reading.total, "job")}` : "";
  const stopped = `Stopped${part && ` after ${part}`}. What is shown may be incomplete or out of date.`;
  const working = part ? `Reading jobs. So far, the table has only ${part}.` : "Working…";
  $("#working").hidden = !reading && !isStopped;
  fill($("#working span"), isStopped ? stopped : working);
  fill($("#stop"), isStopped ? "Go on" : "Stop");
}

function showProgress(counts, leftS) {
  const left = leftS === null || leftS === undefined ? "" : ` · about ${duration(leftS)} left`;
  fill($("#pace"), `${number(ended(counts))} of ${plural(sum(counts), "job")} ended${left}`);
  fill($("#bar"), ...bars(counts));
  const count = (name) =>
    el(
      "li",
      { "data-key": name },
      el(
        "button",
        { class: "plain", "data-set": JSON.stringify({ state: name, cause: "" }) },
        state(name, `${number(counts[name])} ${name}`),
      ),
    );
  fill($("#counts"), ...STATES.filter((name) => counts[name]).map(count), notSubmitted(counts));
}

// A long decimal is rounded for the eye, and is whole in its tip and in the CSV.
function value(text) {
  const isLong = /^-?\d+\.\d{7,}(e[-+]?\d+)?$/.test(text);
  return el(
    "span",
    { class: "value", title: isLong && text },
    isLong ? String(+Number(text).toPrecision(6)) : text,
  );
}

function showRows(page, scope, skipped) {
  const { query } = here();
  // The space keeps a name's own star from being read as a sign to `table`.
  const named = (kind, of) => (name) => [
    `${kind}:${name}`,
    name.replace(/\*$/, "* "),
    (job) => Object.hasOwn(job[of], name) && value(job[of][name]),
  ];
  const columns = [
    ["id", "Job", (job) => jobLink(job.id)],
    !scope.group && ["group", "Group", (job) => job.group && groupLink(job.group)],
    ...page.params.map(named("param", "params")),
    [
      "state",
      "State",
      (job) => state(job.state, verdict(job) + (job.retried_as ? ", retried" : "")),
    ],
    ["wall_time", "Time", (job) => duration(job.wall_time, 2)],
    ["peak_memory", "Memory", (job) => (job.peak_memory ? size(job.peak_memory) : null)],
    ...page.results.map(named("result", "results")),
    ["node", "Node", (job) => job.node],
    ["name", "Name*", (job) => job.name],
  ].filter(Boolean);
  const head = (name, at) => {
    const [key, sort] = [columns[at][0], query.get("sort")];
    const way = { [key]: "ascending", [`-${key}`]: "descending" }[sort] ?? false;
    const set = JSON.stringify({ sort: sort === key || (!sort && key === "id") ? `-${key}` : key });
    return el(
      "th",
      { "aria-sort": way, class: key.includes(":") && "users" },
      el("button", { class: "plain", "data-set": set }, name),
    );
  };
  const rows = page.rows.map((job) => [job.id, ...columns.map(([, , cell]) => cell(job))]);
  table(
    "#jobs",
    columns.map(([, name]) => name),
    rows,
    { head, none: page.reading ? "" : "No job matches." },
  );

  const [all, last] = [sum(page.counts), skipped + rows.length];
  const range =
    rows.length && page.matches > rows.length
      ? `${number(skipped + 1)} to ${number(last)} of `
      : "";
  fill(
    $("#shown"),
    [
      `${range}${plural(page.matches, "job")}${page.matches < all ? `, out of ${number(all)}` : ""}.`,
      page.has_more_names && "Some params and results have no column; `sexton list --csv` has all.",
      page.note,
      ...page.sought_as_text.map((word) => `${word} names no column, and was sought as text.`),
    ]
      .filter(Boolean)
      .join(" "),
  );
  for (const [id, from, isThere] of [
    ["previous", Math.max(0, Math.min(skipped, page.matches) - ROWS), skipped > 0],
    ["later", last, last < page.matches],
  ]) {
    $(`#${id}`).dataset.set = JSON.stringify({ from: from || "" });
    $(`#${id}`).hidden = !skipped && page.matches <= ROWS;
    $(`#${id}`).disabled = !isThere;
  }
  const chosen = query.get("state") ?? "";
  const states = STATES.filter((name) => page.counts[name] || name === chosen);
  choices($("#only"), [["", "any state"], ...states.map((name) => [name, name])], chosen);
  $("#any-cause").hidden = !query.get("cause");
  fill($("#any-cause"), `✕ ${query.get("cause")}`);
}
