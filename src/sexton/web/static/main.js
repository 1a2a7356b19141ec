// Chooses the view from the address, keeps it fresh, and says when the service is away.
//
// A view fills in its template and returns its polls, each a function and its pause. A poll that
// returns true has nothing more to learn.

import { Away, ask } from "./api.js";
import { job } from "./job.js";
import { list, overview } from "./overview.js";

const VIEWS = { job, list };
// However slow the machine is, a poll pauses for many times as long as it took.
const THRIFT = 20;
const LONGEST_PAUSE_MS = 4000;

const main = document.querySelector("main");
const find = document.querySelector("#find");
const sleepers = new Set();
let visit = new AbortController();

function banner(name, words) {
  const element = document.getElementById(name);
  element.hidden = !words;
  if (element.textContent !== words) element.textContent = words;
  if (name === "away") main.classList.toggle("stale", Boolean(words));
}

function sleep(ms) {
  return new Promise((resolve) => {
    const wake = () => resolve(sleepers.delete(wake));
    sleepers.add(wake);
    setTimeout(wake, ms);
  });
}

const refresh = () => [...sleepers].forEach((wake) => wake());

async function keepFresh([poll, pauseMs], signal) {
  let [lastMs, wasRefused] = [0, false];
  while (!signal.aborted) {
    const began = performance.now();
    let tookMs = 0;
    try {
      const isOver = await poll();
      banner("away", "");
      if (wasRefused) banner("refused", "");
      wasRefused = false;
      if (isOver) return;
      tookMs = performance.now() - began;
    } catch (error) {
      if (signal.aborted) return;
      wasRefused = !(error instanceof Away);
      if (wasRefused) banner("refused", error.message);
      banner("away", wasRefused ? "" : `${error.message} This page keeps trying.`);
    }
    const thriftMs = THRIFT * Math.min(lastMs, tookMs); // one slow answer means nothing
    lastMs = tookMs;
    await sleep(Math.min(LONGEST_PAUSE_MS, Math.max(pauseMs, thriftMs)));
    while (document.hidden && !signal.aborted) await sleep(LONGEST_PAUSE_MS);
  }
}

function show() {
  visit.abort();
  const { signal } = (visit = new AbortController());
  const [name, ...words] = location.hash.slice(1).split("/");
  const view = Object.hasOwn(VIEWS, name) ? VIEWS[name] : overview;
  banner("refused", "");
  main.replaceChildren(document.querySelector(`template#${view.name}`).content.cloneNode(true));
  const get = (path) => ask(path, signal);
  for (const poll of view(get, ...words.map(encodeURIComponent))) keepFresh(poll, signal);
}

main.addEventListener("click", async ({ target }) => {
  const { job: id, post, ask: question } = target.dataset;
  if (id) location.hash = `job/${id}`;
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
document.addEventListener("visibilitychange", refresh);

find.addEventListener("submit", (event) => {
  event.preventDefault();
  location.hash = `job/${find.job.value}`;
  find.reset();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && location.hash) location.hash = "";
  if (event.key !== "/" || event.target === find.job) return;
  event.preventDefault();
  find.job.focus();
});
window.addEventListener("hashchange", () => {
  show();
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
});
show();
