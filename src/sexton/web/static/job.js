// One job: what it is, its story, its output as it comes, and its processes.

import { $, amounts, duration, el, fill, jobLink, size, state, table, verdict } from "./dom.js";

const FINAL = ["done", "failed", "cancelled"];
const KEPT_LETTERS = 200000;
// Colours and other orders to a terminal mean nothing here.
const ESCAPES = /\x1b\[[0-9;?]*[A-Za-z]/g;

export function job(get, id) {
  document.title = `job ${id} · sexton`;
  fill($("#title"), `Job ${id}`);
  $("#cancel").dataset.post = `jobs/${id}/cancel`;
  $("#kill").dataset.post = `jobs/${id}/kill`;
  const story = [];

  async function facts() {
    const { job: view, events } = await get(`jobs/${id}?after=${story.at(-1)?.seq ?? 0}`);
    story.push(...events);
    describe(view);
    table("#story", ["Time", "Event", "Node", "Detail*"], story.map(storyRow));
  }

  async function processes() {
    const trees = await get(`jobs/${id}/processes`);
    const rows = trees.flatMap(treeRows);
    const total = trees.reduce((sum, tree) => sum + tree.count, 0);
    $("#processes").hidden = !rows.length;
    table("#processes", ["Node", "Pid", "Command*", "State", "CPU time", "Memory"], rows, { total });
  }

  const outputs = ["stdout", "stderr"].map((stream) => [follower(get, id, stream), 500]);
  return [[facts, 1000], [processes, 1000], ...outputs];
}

function describe(view) {
  const when = (time) => time && new Date(1000 * time).toLocaleString();
  const quoted = (word) =>
    /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`;
  const links = (ids) => el("span", {}, ...ids.flatMap((each) => [jobLink(each), " "]));
  const facts = Object.entries({
    "Error": view.error,
    "Stuck pids": view.pids.join(", "),
    "Command": view.command?.map(quoted).join(" "),
    "Directory": view.cwd,
    "Key": view.key,
    "Needs": amounts(view.needs),
    "After": view.after.length && links(view.after.slice(0, 20)),
    "Node": view.node,
    "Attempts": view.attempts,
    "Submitted": when(view.submitted),
    "Started": when(view.started),
    "Ended": when(view.ended),
    "Wall time": duration(view.wall_time, 2),
    "CPU time": duration(view.cpu_time, 2),
    "Peak memory": view.peak_memory && size(view.peak_memory),
    "Leftovers": view.leftovers,
    "Retried as": view.retried_as && jobLink(view.retried_as),
  }).filter(([, value]) => value);
  fill($("#title"), `Job ${view.id}: ${view.name}`);
  fill($("#state"), state(view.state, verdict(view)));
  fill($("#why"), view.why && `It ${view.why}.`);
  fill($("#facts"), ...facts.flatMap(([name, value]) => [el("dt", {}, name), el("dd", {}, value)]));
  fill($("#traceback"), view.traceback);
  $("#traceback").hidden = !view.traceback;
  $("#actions").hidden = FINAL.includes(view.state);
}

function storyRow({ seq, time, type, node, job: _, attempt: __, ...detail }) {
  const words = Object.entries(detail).map(([name, value]) => {
    if (name === "resources") return amounts(value);
    if (name.endsWith("_time")) return `${name}=${duration(value, 2)}`;
    return `${name}=${name === "peak_memory" ? size(value) : value}`;
  });
  const clock = new Date(1000 * time).toLocaleTimeString([], {
    hour: "2-digit", minute: "2-digit", second: "2-digit", fractionalSecondDigits: 3, hour12: false,
  });
  return [seq, clock, type, node, words.join("  ")];
}

function treeRows({ node, processes }) {
  const pids = new Set(processes.map((each) => each.pid));
  const rows = (each, depth) => [
    [
      `${node} ${each.pid}`, node, String(each.pid),
      `${depth ? `${"  ".repeat(depth - 1)}└ ` : ""}${each.command}`,
      each.status, duration(each.cpu_s, 2), size(each.resident_bytes),
    ],
    ...processes.filter(({ parent }) => parent === each.pid).flatMap((c) => rows(c, depth + 1)),
  ];
  return processes.filter(({ parent }) => !pids.has(parent)).flatMap((each) => rows(each, 0));
}

// Reads all that is new, and keeps the end of it. A new attempt's output replaces the last one's.
function follower(get, id, stream) {
  const box = $(`#${stream}`);
  let [offset, attempt, text, decoder] = [0, 0, "", new TextDecoder()];

  function show() {
    const atEnd = box.scrollTop + box.clientHeight >= box.scrollHeight - 8;
    box.textContent = text.replace(ESCAPES, "");
    if (atEnd) box.scrollTop = box.scrollHeight;
  }

  return async () => {
    for (let shownAt = 0; ; ) {
      const piece = await get(`jobs/${id}/output/${stream}?offset=${offset}&attempt=${attempt}`);
      const bytes = Uint8Array.from(atob(piece.data), (letter) => letter.charCodeAt(0));
      const anew = piece.attempt !== attempt;
      if (anew) [text, decoder] = ["", new TextDecoder()];
      [offset, attempt] = [piece.offset + bytes.length, piece.attempt];
      text += decoder.decode(bytes, { stream: true });
      if (text.length > KEPT_LETTERS) text = `[…]\n${text.slice(-KEPT_LETTERS + 4)}`;
      if (bytes.length ? Date.now() - shownAt > 500 : anew || shownAt) show();
      if (!bytes.length) return piece.final;
      if (Date.now() - shownAt > 500) shownAt = Date.now();
    }
  };
}
