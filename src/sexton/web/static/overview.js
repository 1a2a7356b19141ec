// The service at a glance, and the lists of jobs behind its counts.

import {
  $, action, amounts, bar, duration, el, fill, jobLink, number, state, table, verdict,
} from "./dom.js";

const ORDER = ["done", "failed", "cancelled", "running", "stopping", "stuck", "queued", "waiting"];

export function overview(get) {
  async function summary() {
    const view = await get("overview");
    document.querySelector("#directory").textContent = view.directory;
    for (const part of [progress, trouble, nodes, pilots, housekeeping, running]) part(view);
  }

  let drawn = "";
  async function timeline() {
    const { html } = await get(`timeline?span=${$("#span").value}`);
    // The only markup that comes from the server, where `drawing.py` escapes what users wrote.
    if (html !== drawn) $("#timeline").innerHTML = drawn = html;
  }

  return [[summary, 1000], [timeline, 2000]];
}

function progress(view) {
  const ended = view.total - view.live;
  const words = `${number(ended)} of ${number(view.total)} jobs ended`;
  fill($("#progress"), view.total ? words : "No jobs yet");
  document.title = view.live ? `${Math.floor((100 * ended) / view.total)}% · sexton` : "sexton";
  const rate = view.rate >= 1 ? `${number(+view.rate.toPrecision(3))} a second`
    : `${+(60 * view.rate).toPrecision(2)} a minute`;
  const pace = view.rate ? [rate, `about ${duration(view.time_left)} left`] : [];
  fill($("#pace"), [`${view.cpus.used} of ${view.cpus.total} CPUs held`, ...pace].join(" · "));
  const present = ORDER.filter((name) => view.jobs[name]);
  fill($("#bar"), ...present.map((name) => bar(name, view.jobs[name] / view.total)));
  const count = (name) => el("li", { "data-key": name },
    el("a", { href: `#list/${name}` }, state(name, `${number(view.jobs[name])} ${name}`)));
  fill($("#counts"), ...present.map(count));
  const next = view.next;
  $("#next").hidden = !next?.why;
  if (next?.why) fill($("#next"), "Next is job ", jobLink(next.id), `, which ${next.why}.`);
}

function trouble(view) {
  const stuck = (job) => [
    `${job.id} ${job.node}`, state("stuck"), el("span", {}, "job ", jobLink(job.id)), job.node,
    duration(job.age), `pid ${job.pids.join(", ")} outlived SIGKILL`,
  ];
  const { trouble: journal, closing } = view.controller;
  const found = view.audit?.findings;
  const rows = [
    ...[journal, closing && "it is going down", found && `its audit has findings: ${found}`]
      .filter(Boolean)
      .map((why) => [why, state("failed", "trouble"), "the service", null, null, why]),
    ...view.stuck.map(stuck),
    ...view.closed_nodes.map((node) =>
      [node.name, state(node.state), "node", node.name, null, node.reason]),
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
      node.name,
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
    `${job.id} ${job.node}`, jobLink(job.id), state(job.state), job.node, amounts(job.resources),
    duration(job.age),
  ];
  $("#housekeeping").hidden = !view.housekeeping.length;
  const heads = ["Job", "State", "Node", "Holds*", "For"];
  table("#housekeeping", heads, view.housekeeping.map(row), { total: view.totals.housekeeping });
}

function running(view) {
  const row = (job) => [
    job.id, jobLink(job.id), state(job.state), job.name,
    job.nodes > 1 ? `${job.node} +${job.nodes - 1}` : job.node,
    amounts(job.resources), duration(job.age),
  ];
  const heads = ["Job", "State", "Name*", "Node", "Holds", "For"];
  table("#running", heads, view.running.map(row), { total: view.totals.running });
}

function pilots(view) {
  const row = (pilot) => {
    const what = `pilot ${pilot.id}`;
    const stop = (verb, harsh) => action(verb, `pilots/${pilot.id}/${verb.toLowerCase()}`, what,
      { harsh, ask: `${verb} ${what}, and the jobs that run on it?` });
    return [
      pilot.id, String(pilot.id), state(pilot.state),
      `${pilot.engine} ${pilot.auto ? "(automatic)" : (pilot.engine_id ?? "")}`,
      pilot.auto ? null : `${pilot.joined} of ${pilot.nodes}`, pilot.reason,
      pilot.state === "failed" ? null : el("span", {}, stop("Cancel", false), stop("Kill", true)),
    ];
  };
  $("#pilots").hidden = !view.pilots.length;
  const heads = ["Pilot", "State", "Engine", "Nodes", "Why*", ""];
  table("#pilots", heads, view.pilots.map(row), { total: view.totals.pilots });
}

// It is read once: finding the jobs in a state can take a pass over all of them.
export function list(get, which, after = "0") {
  async function read() {
    const { jobs, more } = await get(`jobs?state=${which}&after=${after}`);
    const row = (job) => [
      job.id, jobLink(job.id), state(job.state, verdict(job)), job.name, job.node,
      duration(job.wall_time, 2),
    ];
    fill($("#jobs h2"), `Jobs that are ${which}`);
    table("#jobs", ["Job", "State", "Name*", "Node", "Time"], jobs.map(row));
    $("#more").hidden = !more;
    $("#more").href = `#list/${which}/${jobs.at(-1)?.id}`;
    return true;
  }

  return [[read, 1000]];
}
