// Shows the table, failures and pictures of a report, and its jobs, from the data in the file.

import { follow, here } from "./address.js";
import { duration, el, facts, groupLink, jobLink, pairs, size, state, verdict } from "./dom.js";
import { jobs } from "./jobs.js";
import { keepFresh } from "./polls.js";
import { reportTable } from "./report_table.js";
import { showText } from "./terminal.js";

const data = JSON.parse(document.querySelector("#data").textContent);
const main = document.querySelector("main");
let visit = new AbortController();

function showJob(id) {
  const job = [...data.rows, ...data.others].find((each) => String(each.id) === id);
  const [list, tail] = [el("dl", { id: "facts" }), el("pre", { id: "stderr", tabindex: 0 })];
  document.title = `job ${id} · sexton`;
  main.replaceChildren(
    el(
      "section",
      {},
      el("h2", { id: "title", class: "large" }, job ? `Job ${id}: ${job.name}` : `Job ${id}`),
      job
        ? list
        : el("p", {}, `The report had no room for this job. \`sexton show ${id}\` prints it.`),
      job?.tail && el("h3", {}, "The end of stderr"),
      job?.tail && tail,
      el("p", {}, el("a", { href: "#" }, "Back to the report")),
    ),
  );
  if (!job) return;
  facts(list, [
    ["State", state(job.state, verdict(job))],
    ["Retried as", job.retried_as && jobLink(job.retried_as)],
    ["Error", job.error],
    ["Group", job.group && groupLink(job.group)],
    ["Params", pairs(job.params)],
    ["Results", job.results_error ?? pairs(job.results)],
    ["Node", job.node],
    ["Attempts", job.attempts],
    ["Wall time", duration(job.wall_time, 2)],
    ["Timeout", duration(job.timeout, 2)],
    ["CPU time", duration(job.cpu_time, 2)],
    ["Peak memory", job.peak_memory && size(job.peak_memory)],
    ["Memory asked for", job.asked_memory && size(job.asked_memory)],
  ]);
  showText(tail, job.tail ?? "");
}

function show() {
  visit.abort();
  visit = new AbortController();
  const { name, word, query } = here();
  for (const part of document.querySelectorAll(".home")) part.hidden = Boolean(name);
  if (name === "job") return showJob(word);
  const [first] = data.rows;
  const only = data.rows.every(({ group }) => group === first.group) ? first?.group : undefined;
  const group = name === "group" ? word : name ? undefined : only;
  const scope = { group, ids: query.get("ids") };
  const fail = (error) => error && reportError(error);
  for (const poll of jobs(reportTable(data, scope), scope)) keepFresh(poll, visit.signal, fail);
}

follow(show);
