// Groups and pilots: their rows, the lists of all of them, and one pilot with its log.

import { change, changed, here, queryOf } from "./address.js";
import { bytesOf } from "./api.js";
import {
  $,
  action,
  amounts,
  bars,
  duration,
  el,
  ended,
  facts,
  fill,
  groupLink,
  number,
  pilotLink,
  state,
  table,
} from "./dom.js";
import { showText } from "./terminal.js";

const ROWS = 100;
const LIVE = ["pending", "running", "stopping"];

export function showGroups(groups) {
  const row = ({ name, jobs, total, unsubmitted, time_left: leftS }) => [
    name,
    groupLink(name),
    el(
      "span",
      {},
      el("span", { class: "bar" }, ...bars({ ...jobs, unsubmitted })),
      `${number(ended(jobs))} of ${number(total + unsubmitted)}`,
    ),
    jobs.running ? number(jobs.running) : null,
    jobs.failed
      ? el(
          "a",
          { href: `${groupLink(name).hash}?state=failed` },
          state("failed", number(jobs.failed)),
        )
      : null,
    leftS === null ? null : `about ${duration(leftS)}`,
  ];
  table("#groups", ["Group*", "Ended", "Running", "Failed", "Time left"], groups.map(row));
}

function stopButtons({ id, state: now }) {
  const stop = (verb, harsh) =>
    action(verb, `pilots/${id}/${verb.toLowerCase()}`, `pilot ${id}`, {
      harsh,
      ask: `${verb} pilot ${id}, and the jobs that run on it?`,
    });
  return LIVE.includes(now) && el("span", {}, stop("Cancel", false), stop("Kill", true));
}

const engineOf = (pilot) =>
  `${pilot.engine} ${pilot.auto ? "(automatic)" : (pilot.engine_id ?? "")}`;
const joinedOf = (pilot) => !pilot.auto && `${pilot.joined} of ${pilot.nodes}`;

export function showPilots(pilots) {
  const row = (pilot) => [
    pilot.id,
    pilotLink(pilot.id),
    state(pilot.state),
    engineOf(pilot),
    joinedOf(pilot),
    pilot.reason,
    stopButtons(pilot),
  ];
  table("#pilots", ["Pilot", "State", "Engine", "Nodes", "Why*", ""], pilots.map(row));
}

// Newest first, a page at a time.
function paged(get, route, show) {
  document.title = `${route} · sexton`;
  return [
    [
      async () => {
        const { query } = here();
        const { items, total } = await get(`${route}?${queryOf(query)}`);
        const skipped = Number(query.get("from"));
        const link = (from, label) => el("a", { href: changed({ from: from || "" }) }, label);
        show(items);
        fill(
          $(".pages"),
          items.length > 0 &&
            `${number(skipped + 1)} to ${number(skipped + items.length)} of ${number(total)}. `,
          skipped > 0 && link(Math.max(0, skipped - ROWS), "Newer"),
          " ",
          skipped + ROWS < total && link(skipped + ROWS, "Older"),
        );
      },
      1000,
    ],
  ];
}

export const pilots = (get) => paged(get, "pilots", showPilots);

export function groups(get) {
  $("#search").value = here().query.get("q") ?? "";
  $("#search").addEventListener("input", ({ target }) => change({ q: target.value, from: "" }));
  return paged(get, "groups", showGroups);
}

export function pilot(get, id) {
  document.title = `pilot ${id} · sexton`;
  fill($("#title"), `Pilot ${id}`);
  return [
    [
      async () => {
        const {
          pilot: view,
          nodes,
          total_nodes: total,
          log,
        } = await get(`pilots/${encodeURIComponent(id)}`);
        fill($("#actions"), stopButtons(view));
        facts($("#facts"), [
          ["State", state(view.state)],
          ["Why", view.reason],
          ["Engine", engineOf(view)],
          ["Nodes joined", joinedOf(view)],
          ["Requested by", view.parent && pilotLink(view.parent)],
        ]);
        const row = (node) => [
          node.name,
          node.name,
          state(node.state),
          amounts(node.total),
          node.reason,
        ];
        table("#nodes", ["Node", "State", "Offers", "Why*"], nodes.map(row), { total });
        await showText($("#log"), new TextDecoder().decode(bytesOf(log)), 20000);
      },
      2000,
    ],
  ];
}
