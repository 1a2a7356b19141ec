"""A client's job handles, and what the controller's messages do to them."""

import os
import warnings
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from sexton.client import errors, results
from sexton.client.job import Job
from sexton.client.relay import Relay
from sexton.client.reused_keys import ReusedKeys
from sexton.model.jobs import ArrayRecord, Context, Final, Outcome, State
from sexton.protocol.client import (
    Accepted,
    Changed,
    Hello,
    KeyTaken,
    Progressed,
    Refused,
    Stop,
    Submit,
    UseContext,
    Watch,
)

if TYPE_CHECKING:
    from sexton.client.connection import Connection

Submission = tuple[Job[Any], Context, Submit]


def _raise(error: BaseException, *_: object) -> None:
    raise error


class Tracker:
    """Only the link's receiving thread changes it, but for `unaccepted` and `others` growing."""

    def __init__(self, link: "Connection", call_back: Callable[[Job[Any]], None]) -> None:
        self._link = link
        self._backend = link.backend
        self._call_back = call_back
        self.unaccepted: deque[Submission] = deque()
        self.jobs: dict[int, Job[Any]] = {}
        self.others: dict[int, list[Job[Any]]] = {}  # further handles of a job
        self.active: dict[int, State] = {}
        self.relay = Relay()
        self.answered = 0  # submits
        self.ended = 0  # of those
        self.newest: int | None = None  # no submit that is yet unanswered has an id up to this
        self._reused_keys = ReusedKeys(self._backend.incoming, self._backend.blobs)

    def on_key_taken(self, message: KeyTaken) -> None:
        job, _, submit = self.unaccepted[message.position]
        if self._link.checks_keys and (text := self._reused_keys.warning(submit, message)):
            try:
                warnings.warn(text, RuntimeWarning, stacklevel=1)
            except RuntimeWarning as error:  # a filter has made it one
                job._reader = partial(_raise, error)

    def on_accepted(self, message: Accepted) -> None:
        found = set(message.found)
        for job_id in message.jobs:
            job = self.unaccepted.popleft()[0]
            if self.jobs.setdefault(job_id, job) is not job:
                self.others.setdefault(job_id, []).append(job)
            if job_id in found:
                job._found = True
            else:
                self.newest = job_id
            job._accept(job_id, self._link)
        self.answered += len(message.jobs)

    def on_refused(self, message: Refused) -> None:
        for _ in range(message.count):
            job = self.unaccepted.popleft()[0]
            error = errors.JobError(f"{job._title()} was refused: {message.why}")
            job._settle("failed", None, Outcome(), None, error)
            self._after(job)
        self.answered += message.count

    def on_changed(self, message: Changed) -> None:
        if job := self.jobs.get(message.job):
            job._change(message.state, message.pids)
            if message.state in ("waiting", "queued"):
                self.active.pop(message.job, None)
            else:
                self.active[message.job] = message.state
        for other in self.others.get(message.job, ()):
            other._change(message.state, message.pids)

    def on_progress(self, message: Progressed) -> None:
        for job in (self.jobs.get(message.job), *self.others.get(message.job, ())):
            if job:
                job._progress = message.value

    def on_final(self, final: Final) -> None:
        outcome, link = final.outcome, self._link
        if job := self.jobs.pop(final.job, None):
            self.active.pop(final.job, None)
            has_printed = outcome.stdout or outcome.stderr or outcome.ranks
            if has_printed and job._reader is results.read_call and not job._found:
                read = partial(results.contents, outcome, directory=self._backend.blobs)
                self.relay.print_rest(final, read)
            if outcome.broken and final.state == "failed" and not job._found:
                link.fail(*outcome.error.partition("\n")[::2])
            if link.broken and final.state != "done":
                reason = final.reason if outcome.broken else "lost"
                job._settle("failed", reason, outcome, None, link.breakage())
            elif link.workers_ended_by and final.state == "cancelled" and final.attempts:
                error = errors.broken(f"{job._title()} was stopped by {link.workers_ended_by}()")
                with job._condition:  # as a Future it has failed, but the job's state is true
                    job._settle("failed", final.reason, outcome, None, error)
                    job._job_state = final.state
            else:
                job._conclude(final, self._backend.blobs)
            self._after(job)
        if self.others:
            with link.lock:
                others = self.others.pop(final.job, [])
            for other in others:
                other._conclude(final, self._backend.blobs)
                self._after(other)
        if not self._backend.durable:
            for name, _ in outcome.files():
                with suppress(FileNotFoundError):
                    os.unlink(f"{self._backend.blobs}/{name}")

    def _after(self, job: Job[Any]) -> None:
        self.ended += not job._looked_up
        if job._done_callbacks:
            self._call_back(job)

    def handles(self) -> list[Job[Any]]:
        return [*self.jobs.values(), *(job for jobs in list(self.others.values()) for job in jobs)]

    def recap(self) -> list[ArrayRecord]:
        """What a new connection begins with: every job that is open, and what was asked of it."""
        if self.unaccepted:  # they may be jobs by now, so the next greeting's last id is no bound
            self.newest = self.newest or 0
        since = self.newest if self.unaccepted else None
        messages: list[ArrayRecord] = [Hello(self._backend.owner, self.answered, since)]
        with self._link.lock:
            handles = self.handles()
        for own in (True, False):
            ids = [job.id for job in handles if job._looked_up != own]
            messages += (Watch(ids[at : at + 1000], own) for at in range(0, len(ids), 1000))
        messages += (
            Stop(stop_mode, [job.id]) for job in handles for stop_mode in job._stop_modes()
        )
        context = None
        for _, used, submit in self.unaccepted:
            messages += [submit] if used is context else [UseContext(used), submit]
            context = used
        return messages

    def give_up(self) -> None:
        """No more will be heard of any of them."""
        link = self._link
        for job in [*self.handles(), *(submission[0] for submission in self.unaccepted)]:
            if job.state == "stuck":
                pids = ", ".join(map(str, job.pids))
                error = errors.JobError(f"{job._title()} is stuck: SIGKILL did not end pid {pids}")
                job._settle("stuck", None, Outcome(), None, error)
            elif not self._backend.private:
                why = link.broken[0] if link.broken else "its pool was shut down"
                gone = errors.broken(f"{job._title()} stays with the service: {why}")
                job._let_go(gone)
            elif link.broken:
                job._settle("failed", "lost", Outcome(), None, link.breakage())
            else:
                job._settle("cancelled", "cancel", Outcome(), None, None)
            self._after(job)
        for each in (self.jobs, self.others, self.unaccepted, self.active):
            each.clear()
