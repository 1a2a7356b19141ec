// Keeps a view fresh. A poll is a function and its pause, and may return OVER or AGAIN.

export const [OVER, AGAIN] = ["it has no more to learn", "it has more to read at once"];
// However slow the machine is, a poll pauses for many times as long as it took.
const THRIFT = 20;
const LONGEST_PAUSE_MS = 4000;

const sleepers = new Set();
let refreshes = 0;

// With no time, until the next refresh.
function sleep(ms) {
  return new Promise((resolve) => {
    const wake = () => resolve(sleepers.delete(wake));
    sleepers.add(wake);
    if (ms) setTimeout(wake, ms);
  });
}

export function refresh() {
  refreshes += 1;
  [...sleepers].forEach((wake) => wake());
}

// `report` gets each error, and null once the poll works again.
export async function keepFresh([poll, pauseMs], signal, report) {
  let [lastMs, hasFailed] = [0, false];
  while (!signal.aborted) {
    const [began, refreshesBefore] = [performance.now(), refreshes];
    let [tookMs, outcome] = [0, null];
    try {
      outcome = await poll();
      if (hasFailed) report(null);
      [tookMs, hasFailed] = [performance.now() - began, false];
    } catch (error) {
      if (signal.aborted) return;
      hasFailed = true;
      report(error);
    }
    if (outcome === AGAIN || refreshes !== refreshesBefore) continue;
    const thriftMs = THRIFT * Math.min(lastMs, tookMs); // one slow answer means nothing
    lastMs = tookMs;
    const waitMs = Math.min(LONGEST_PAUSE_MS, Math.max(pauseMs, thriftMs));
    await sleep(outcome === OVER || !pauseMs ? 0 : waitMs);
    while (document.hidden && !signal.aborted) await sleep(0);
  }
}

document.addEventListener("visibilitychange", refresh);
// What was selected has been left as it was.
document.addEventListener(
  "selectionchange",
  (() => {
    let hadSelection = false;
    return () => {
      const hasSelection = !getSelection().isCollapsed;
      if (hadSelection && !hasSelection) refresh();
      hadSelection = hasSelection;
    };
  })(),
);
