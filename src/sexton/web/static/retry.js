// Asks before it retries failures, and offers more memory or time.

import { queryOf } from "./address.js";
import { ask } from "./api.js";
import { duration, el, fill, jobLink, plural, size } from "./dom.js";
import { refresh } from "./polls.js";

// `job` is the latest of the failures. Those that come after it are not retried unasked.
// `most` has the greatest memory and timeout that any of them had.
export function askToRetry(scope, { cause, count, job, most }) {
  const dialog = document.querySelector("#retrying");
  const form = dialog.querySelector("form");
  const part = (name) => dialog.querySelector(`.${name}`);
  const { memory, timeout } = most;
  form.reset();
  fill(part("question"), `Retry ${plural(count, "job")}?`);
  fill(part("cause"), cause);
  fill(part("refusal"));
  const had = [memory && `${size(memory)} of memory`, timeout && `${duration(timeout, 1)} to run`];
  fill(
    part("had"),
    had.some(Boolean) &&
      `${count > 1 ? "They had up to" : "It had"} ${had.filter(Boolean).join(" and ")}.`,
  );
  if (job.reason === "memory" && memory) form.memory.value = `${Math.ceil(memory / 2 ** 19)}M`;
  if (job.reason === "timeout" && timeout) form.timeout.value = `${Math.ceil(2 * timeout)}s`;
  part("close").onclick = () => dialog.close();
  form.onsubmit = async (event) => {
    event.preventDefault();
    const more = { memory: form.memory.value, timeout: form.timeout.value };
    form.go.disabled = true;
    try {
      const query = queryOf({ ...scope, cause, last: job.id, ...more });
      announce(await ask(`table/retry?${query}`, null, "POST"));
      dialog.close();
    } catch (error) {
      fill(part("refusal"), error.message);
    }
    form.go.disabled = false;
    refresh();
  };
  dialog.showModal();
}

function announce({ jobs, dependants, first, warning }) {
  const notice = document.querySelector("#notice");
  const also = dependants
    ? `, and ${plural(dependants, "job")} that had failed for want of them`
    : "";
  const link = jobs === 1 && el("span", {}, " It is now job ", jobLink(first[0]), ".");
  fill(notice, `Retried ${plural(jobs, "job")}${also}.`, link, warning && ` ${warning}`);
  notice.hidden = false;
}
