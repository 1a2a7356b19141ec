// Chooses the view from the address, keeps it fresh, and says when the service is away.
//
// A view fills in its template and returns its polls.

import { follow, here } from "./address.js";
import { Away, ask, download } from "./api.js";
import { job } from "./job.js";
import { jobs } from "./jobs.js";
import { groups, pilot, pilots } from "./lists.js";
import { overview } from "./overview.js";
import { keepFresh, refresh } from "./polls.js";
import { askToRetry } from "./retry.js";

const main = document.querySelector("main");
const find = document.querySelector("#find");
let visit = new AbortController();

function tableOf(scope) {
  const { signal } = visit;
  return jobs(
    {
      isLive: true,
      table: (query, stop) => ask(`table?${query}`, AbortSignal.any([signal, stop])),
      causes: (query) => ask(`table/causes?${query}`, signal),
      points: (query) => ask(`table/points?${query}`, signal),
      group: (group) => ask(`group?${new URLSearchParams({ group })}`, signal),
      retry: askToRetry,
      linkCsv: (link, query) =>
        Object.assign(link, {
          href: download(`table.csv?${query}`),
          download: `${scope.group ?? "jobs"}.csv`,
        }),
    },
    scope,
  );
}

const VIEWS = {
  job,
  groups,
  pilot,
  pilots,
  group: (_, group) => tableOf({ group }),
  jobs: () => tableOf({ ids: here().query.get("ids") }),
};

function banner(name, words) {
  const element = document.getElementById(name);
  element.hidden = !words;
  if (element.textContent !== words) element.textContent = words;
}

// Only this poll speaks for the service, so that every view hears of its return.
async function service() {
  let [words, isStale] = ["", false];
  try {
    const { directory, down } = await ask("service");
    banner("directory", directory);
    words = down ? `Read-only: ${down}. This is what was last recorded.` : "";
  } catch (error) {
    [words, isStale] = [`${error.message} This page keeps trying.`, true];
  }
  const hasChanged = document.body.classList.contains("down") !== Boolean(words);
  banner("away", words);
  main.classList.toggle("stale", isStale);
  document.body.classList.toggle("down", Boolean(words));
  if (!hasChanged) return;
  banner("refused", "");
  refresh();
}

function show() {
  if (here().name === "list") history.replaceState(history.state, "", `#jobs?state=${here().word}`);
  visit.abort();
  const { signal } = (visit = new AbortController());
  const { name, word } = here();
  const shown = Object.hasOwn(VIEWS, name) ? name : "overview";
  banner("refused", "");
  banner("notice", "");
  main.replaceChildren(document.querySelector(`#${shown}-view`)?.content.cloneNode(true) ?? "");
  const report = (error) => error instanceof Away || banner("refused", error?.message ?? "");
  const polls = (VIEWS[shown] ?? overview)((path) => ask(path, signal), word);
  for (const poll of polls) keepFresh(poll, signal, report);
}

main.addEventListener("click", async ({ target }) => {
  const { post, ask: question } = target.dataset;
  if (!post || (question && !confirm(question))) return;
  try {
    await ask(post, null, "POST");
    banner("refused", "");
  } catch (error) {
    banner("refused", `That may not have been done. ${error.message}`);
  }
  refresh();
});
main.addEventListener("change", refresh);

find.addEventListener("submit", (event) => {
  event.preventDefault();
  const q = find.job.value.trim();
  location.hash = /^\d+$/.test(q) ? `job/${q}` : `jobs?${new URLSearchParams({ q, sort: "-id" })}`;
  find.reset();
});
document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input")) return;
  event.preventDefault();
  find.job.focus();
});
follow(show);
keepFresh([service, 1000], new AbortController().signal, console.error);
