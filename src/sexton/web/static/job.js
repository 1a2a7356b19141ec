// One job: how it is, its output as it comes, its details, its processes and its story.

import {
  $,
  amounts,
  duration,
  el,
  facts,
  fill,
  groupLink,
  jobLink,
  joined,
  pairs,
  size,
  state,
  table,
  verdict,
  withLinks,
} from "./dom.js";
import { offerAttempts, output } from "./output.js";
import { AGAIN } from "./polls.js";
import { askToRetry } from "./retry.js";

const FINAL = ["done", "failed", "cancelled"];
const [EVENTS_A_PAGE, KEPT_EVENTS] = [1000, 1000];

export function job(get, word) {
  const id = encodeURIComponent(word);
  document.title = `job ${word} · sexton`;
  fill($("#title"), `Job ${word}`);
  $("#cancel").dataset.post = `jobs/${id}/cancel`;
  $("#kill").dataset.post = `jobs/${id}/kill`;
  const story = [];
  let view = null;
  $("#retry").addEventListener("click", () =>
    askToRetry(
      { ids: id },
      { count: 1, job: view, most: { memory: view.needs.memory, timeout: view.timeout } },
    ),
  );

  async function details() {
    const answer = await get(`jobs/${id}?after=${story.at(-1)?.seq ?? 0}`);
    story.push(...answer.events);
    describe((view = answer.job), story);
    const rows = story.slice(0, KEPT_EVENTS).map(storyRow);
    table("#story", ["Time", "Event", "Node", "Detail*"], rows, { total: story.length });
    return answer.events.length === EVENTS_A_PAGE ? AGAIN : null;
  }

  async function processes() {
    const isOver = FINAL.includes(view?.state) || document.body.classList.contains("down");
    const trees = isOver ? [] : await get(`jobs/${id}/processes`);
    const rows = trees.flatMap(treeRows);
    const total = trees.reduce((sum, tree) => sum + tree.count, 0);
    $("#processes").hidden = !rows.length;
    table("#processes", ["Node", "Pid", "Command*", "State", "CPU time", "Memory"], rows, {
      total,
    });
  }

  return [[details, 1000], [processes, 1000], ...output(get, id)];
}

function kindOf(view) {
  if (view.actor) return el("span", {}, "A call of the actor that is job ", jobLink(view.actor));
  if (view.is_actor) return "An actor";
  if (view.keep_warm) return "A call on a warm worker";
  return view.launch === "once" && "It starts once, and launches its ranks on its nodes";
}

function describe(view, story) {
  const when = (time) => time && new Date(1000 * time).toLocaleString();
  const quoted = (word) =>
    /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`;
  const before = [
    ...[...view.after, ...view.after_any].map(jobLink),
    ...view.after_groups.map(groupLink),
  ];
  const grants = story.filter(({ type }) => type === "grant");
  const latest = grants.filter(({ attempt }) => attempt === grants.at(-1).attempt);
  const place = ({ node, devices }) => (devices ? `${node} (GPU ${devices.join(", ")})` : node);
  facts($("#facts"), [
    ["Error", view.error],
    ["Stuck pids", view.pids.join(", ")],
    ["Kind", kindOf(view)],
    ["Group", view.group && groupLink(view.group)],
    ["Params", pairs(view.params)],
    ["Results", view.results_error ?? pairs(view.results)],
    ["Command", view.command?.map(quoted).join(" ")],
    ["Directory", view.cwd],
    ["Writes stdout to", view.stdout],
    ["Writes stderr to", view.stderr],
    ["Key", view.key],
    ["Needs", amounts(view.needs)],
    [
      "After",
      before.length && joined([...before.slice(0, 100), ...(before[100] ? ["and more"] : [])]),
    ],
    [
      latest.length > 1 ? "Nodes" : "Node",
      view.node && (latest.map(place).join(", ") || view.node),
    ],
    ["Timeout", duration(view.timeout, view.timeout % 1 ? 2 : 0) ?? "none"],
    ["Retries", String(view.retries)],
    ["Attempts", view.attempts],
    ["Submitted", when(view.submitted)],
    ["Started", when(view.started)],
    ["Ended", when(view.ended)],
    ["Wall time", duration(view.wall_time, 2)],
    ["CPU time", duration(view.cpu_time, 2)],
    ["Peak memory", view.peak_memory && size(view.peak_memory)],
    ["Leftovers", view.leftovers],
  ]);
  fill($("#title"), `Job ${view.id}: ${view.name}`);
  fill($("#state"), state(view.state, verdict(view)));
  const why = view.retried_as ? `was retried as job ${view.retried_as}` : view.why;
  fill($("#why"), why && el("span", {}, "It ", withLinks(why), "."));
  fill($("#traceback"), view.traceback);
  $("#traceback").hidden = !view.traceback;
  $("#cancel").hidden = $("#kill").hidden = FINAL.includes(view.state);
  $("#retry").hidden = view.retried_as || !(view.state === "failed" || view.reason === "preempted");
  offerAttempts(view.attempts);
}

function storyRow({ seq, time, type, node, job: _, attempt: __, ...detail }) {
  const words = Object.entries(detail).map(([name, value]) => {
    if (name === "resources") return amounts(value);
    if (name.endsWith("_time")) return `${name}=${duration(value, 2)}`;
    return `${name}=${name === "peak_memory" ? size(value) : value}`;
  });
  const clock = new Date(1000 * time).toLocaleTimeString([], {
    hour: "2-digit",
    minute: "2-digit",
    second: "2-digit",
    fractionalSecondDigits: 3,
    hour12: false,
  });
  return [seq, clock, type, node, words.join("  ")];
}

function treeRows({ node, processes }) {
  const pids = new Set(processes.map((each) => each.pid));
  const rows = (each, depth) => [
    [
      `${node} ${each.pid}`,
      node,
      String(each.pid),
      `${depth ? `${"  ".repeat(depth - 1)}└ ` : ""}${each.command}`,
      each.status,
      duration(each.cpu_s, 2),
      size(each.resident_bytes),
    ],
    ...processes.filter(({ parent }) => parent === each.pid).flatMap((c) => rows(c, depth + 1)),
  ];
  return processes.filter(({ parent }) => !pids.has(parent)).flatMap((each) => rows(each, 0));
}
