// The service at a glance.

import {
  $,
  STATES,
  action,
  amounts,
  bar,
  bars,
  duration,
  el,
  fill,
  isSelected,
  jobLink,
  joined,
  notSubmitted,
  number,
  pilotLink,
  state,
  table,
  withLinks,
  withUnsubmitted,
} from "./dom.js";
import { showGroups, showPilots } from "./lists.js";

const ENDED_PILOTS = 5;

export function overview(get) {
  async function summary() {
    const view = await get("overview");
    const newest = await get("pilots");
    for (const part of [progress, trouble, nodes, gpus, workers, housekeeping, running]) part(view);
    $("#groups").hidden = !view.groups.length;
    showGroups(view.groups.toReversed());
    const shown = new Map(
      [...view.pilots, ...newest.items.slice(0, ENDED_PILOTS)].map((p) => [p.id, p]),
    );
    $("#pilots").hidden = !shown.size;
    showPilots([...shown.values()].sort((a, b) => b.id - a.id));
    fill($("#all-pilots"), `All ${number(newest.total)} pilots`);
    $("#all-pilots").hidden = shown.size >= newest.total;
  }
  let drawn = "";
  async function timeline() {
    const { html } = await get(`timeline?span=${$("#span").value}`);
    // The only markup that comes from the server, where `drawing.py` escapes what users wrote.
    if (html !== drawn && !isSelected($("#timeline"))) $("#timeline").innerHTML = drawn = html;
  }
  return [
    [summary, 1000],
    [timeline, 2000],
  ];
}

function progress(view) {
  const counts = withUnsubmitted(view.jobs, view.groups);
  const [ended, total] = [view.total - view.live, view.total + counts.unsubmitted];
  const words = `${number(ended)} of ${number(total)} jobs ended`;
  fill($("#progress"), view.total ? words : "No jobs yet");
  document.title = view.live ? `${Math.floor((100 * ended) / total)}% · sexton` : "sexton";
  const rate =
    view.rate >= 1
      ? `${number(+view.rate.toPrecision(3))} a second`
      : `${+(60 * view.rate).toPrecision(2)} a minute`;
  const pace = [
    view.rate && rate,
    view.time_left && `about ${duration(view.time_left)} left`,
  ].filter(Boolean);
  fill($("#pace"), [`${view.cpus.used} of ${view.cpus.total} CPUs held`, ...pace].join(" · "));
  fill($("#bar"), ...bars(counts));
  const count = (name) =>
    el(
      "li",
      { "data-key": name },
      el("a", { href: `#jobs?state=${name}` }, state(name, `${number(view.jobs[name])} ${name}`)),
    );
  fill($("#counts"), ...STATES.filter((name) => view.jobs[name]).map(count), notSubmitted(counts));
  const next = view.next?.id !== view.blocked?.id && view.next;
  for (const [id, job, words] of [
    ["next", next, "Next is job "],
    ["blocked", view.blocked, "No node can take job "],
  ]) {
    $(`#${id}`).hidden = !job?.why;
    if (job?.why) fill($(`#${id}`), words, jobLink(job.id), ", which ", withLinks(job.why), ".");
  }
}

function trouble(view) {
  const stuck = (job) => [
    `${job.id} ${job.node}`,
    state("stuck"),
    el("span", {}, "job ", jobLink(job.id)),
    job.node,
    duration(job.age),
    `pid ${job.pids.join(", ")} outlived SIGKILL`,
  ];
  const { trouble: journal, closing } = view.controller;
  const found = view.audit?.findings;
  const rows = [
    ...[journal, closing && "it is going down", found && `its audit has findings: ${found}`]
      .filter(Boolean)
      .map((why) => [why, state("failed", "trouble"), "the service", null, null, why]),
    ...view.stuck.map(stuck),
    ...view.closed_nodes.map((node) => [
      node.name,
      state(node.state),
      "node",
      node.name,
      null,
      node.reason,
    ]),
  ];
  const left = (name) => view.totals[name] - view[name].length;
  const total = rows.length + left("stuck") + left("closed_nodes");
  $("#trouble").hidden = !rows.length;
  table("#trouble", ["State", "What", "Node", "For", "Why*"], rows, { total });
}

function nodes(view) {
  const row = (node) => {
    const { cpus, ...others } = node.used;
    const meter = el("span", { class: "bar" }, bar("running", cpus / (node.total.cpus || 1)));
    const verb = node.state === "up" ? "Drain" : "Undrain";
    const path = `nodes/${encodeURIComponent(node.name)}/${verb.toLowerCase()}`;
    return [
      node.name,
      el("span", {}, node.name, node.pilot && el("span", {}, " of pilot ", pilotLink(node.pilot))),
      node.connected ? state(node.state) : state("stopping", "not connected"),
      el("span", {}, meter, `${cpus} of ${node.total.cpus}`),
      String(node.jobs),
      amounts(others),
      action(verb, path, node.name),
    ];
  };
  const heads = ["Node", "State", "CPUs held", "Jobs", "Also held*", ""];
  table("#nodes", heads, view.nodes.map(row), { total: view.totals.nodes });
}

function housekeeping(view) {
  const row = (job) => [
    `${job.id} ${job.node}`,
    jobLink(job.id),
    state(job.state),
    job.node,
    amounts(job.resources),
    duration(job.age),
  ];
  $("#housekeeping").hidden = !view.housekeeping.length;
  const heads = ["Job", "State", "Node", "Holds*", "For"];
  table("#housekeeping", heads, view.housekeeping.map(row), { total: view.totals.housekeeping });
}

function running(view) {
  const row = (job) => [
    job.id,
    jobLink(job.id),
    state(job.state),
    job.name,
    placeOf(job),
    amounts(job.resources),
    duration(job.age),
  ];
  const heads = ["Job", "State", "Name*", "Node", "Holds", "For"];
  table("#running", heads, view.running.map(row), { total: view.totals.running });
}

function workers(view) {
  const row = (kind) => (job) => [
    `${kind} ${job.id}`,
    kind,
    jobLink(job.id),
    job.state === "idle" ? "idle" : job.name,
    placeOf(job),
    amounts(job.resources),
    duration(job.age),
  ];
  const rows = [...view.actors.map(row("actor")), ...view.warm_workers.map(row("warm worker"))];
  const total = view.totals.actors + view.totals.warm_workers;
  $("#workers").hidden = !total;
  table("#workers", ["Kind", "Job", "Name*", "Node", "Holds", "For"], rows, { total });
}

function gpus(view) {
  const words = { job: "job ", actor: "the actor that is job " };
  const holder = ({ id, kind }) =>
    el("span", {}, words[kind] ?? `the ${kind} of job `, jobLink(id));
  const row = ({ node, index, holders }) => [
    `${node} ${index}`,
    node,
    String(index),
    holders.length ? joined(holders.map(holder)) : "free",
  ];
  $("#gpus").hidden = !view.gpus.length;
  table("#gpus", ["Node", "GPU", "Held by*"], view.gpus.map(row), { total: view.totals.gpus });
}

function placeOf({ on, nodes: count, gpus: devices }) {
  const more = count > on.length ? ` and ${count - on.length} more` : "";
  return el(
    "span",
    { class: "value" },
    on.join(", "),
    more,
    devices.length > 0 && ` (GPU ${devices.join(", ")})`,
  );
}
