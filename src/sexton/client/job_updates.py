"""What the controller's messages, or the end of the connection, do to a client's handles."""

import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

from sexton.client import errors, results
from sexton.client.job import Job
from sexton.client.job_range import JobRange
from sexton.client.relay import Relay
from sexton.client.reused_keys import ReusedKeys
from sexton.model.jobs import Final
from sexton.protocol import client as cp
from sexton.store.client_store import ClientStore

# A reader that falls this far behind gets an error, and no more.
MAX_UNREAD = 1_000_000
_PLAIN = frozenset({type(None), bool, int, float, str, bytes})


class Events(Iterator[dict[str, Any]]):
    """What `Pool.events` returns."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[dict[str, Any] | Exception] = SimpleQueue()
        self._full = False

    def add(self, events: list[dict[str, Any]]) -> None:
        if not self._full and self._queue.qsize() > MAX_UNREAD:
            self._full = True
            self._queue.put(OverflowError(f"more than {MAX_UNREAD:,} events were left unread"))
        for event in () if self._full else events:
            self._queue.put(event)

    def end(self) -> None:
        self._queue.put(StopIteration())

    def __next__(self) -> dict[str, Any]:
        event = self._queue.get()
        if isinstance(event, Exception):
            self.end()
            raise event
        return event


class Breakage(NamedTuple):
    """Why a pool cannot go on."""

    message: str
    traceback: str = ""

    def error(self) -> BaseException:
        return results.with_traceback(errors.broken(self.message), self.traceback)


class ViewState:
    """Of a view that has an initializer of its own."""

    broken: Breakage | None = None


def _raise(error: BaseException, *_: object) -> None:
    raise error


def one_by_one(handles: Sequence[Job[Any] | JobRange]) -> Iterator[Job[Any]]:
    """For ranges that have no ids, so that each of their calls is still open."""
    for handle in handles:
        if isinstance(handle, JobRange):
            yield from map(handle.member, range(len(handle.arguments)))
        else:
            yield handle


class JobUpdater:
    """Only the receiving thread uses it, but for `run_callbacks`, which has a thread of its own."""

    def __init__(self, store: ClientStore) -> None:
        self.relay = Relay()
        self.ended = 0  # of the jobs that this client submitted
        self.callbacks_done = threading.Event()
        self._store = store
        self._reused_keys = ReusedKeys(store)
        self._with_callbacks: SimpleQueue[Job[Any] | None] = SimpleQueue()

    def on_key_taken(self, job: Job[Any], submit: cp.Submit, message: cp.KeyTaken) -> None:
        if text := self._reused_keys.warning(submit, message):
            try:
                warnings.warn(text, RuntimeWarning, stacklevel=1)
            except RuntimeWarning as error:  # a filter has made it one
                job._reader = partial(_raise, error)

    def on_update(self, handles: Sequence[Job[Any] | JobRange], message: cp.ToClient) -> None:
        if type(message) is cp.Accepted:
            found = set(message.found)
            for handle, job_id in zip(handles, message.jobs, strict=True):
                if isinstance(handle, JobRange):
                    handle.on_accepted(job_id)
                else:
                    handle._on_accepted(job_id, job_id in found)
            return
        for job in one_by_one(handles):
            if type(message) is cp.Changed:
                job._on_changed(message)
            elif type(message) is cp.Progressed:
                job._on_progress(message.value)
            elif type(message) is cp.Yielded and job._on_piece:
                job._on_piece(message.piece)
            elif type(message) is cp.Refused:
                job._on_refused(message.why)
                self._after_end(job)

    def on_final(
        self, jobs: Sequence[Job[Any]], final: Final, broken: Breakage | None, stopped_by: str
    ) -> None:
        """`stopped_by` is the method with which the user ended the pool's workers, if any."""
        outcome, is_wanted = final.outcome, final.state == "done" and jobs and jobs[0]._reader
        for job in jobs:
            job._note_usage(final)
            if job._view:
                broken = broken or job._view.broken
            is_own = job is jobs[0] and not job._looked_up
            has_printed = is_own and (outcome.stdout or outcome.stderr or outcome.ranks)
            if has_printed and job._reader is results.read_call and not job._found:
                self.relay.print_rest(final, self._store)
            if broken and is_own and final.state != "done":
                reason = final.reason if outcome.broken else "lost"
                job._set_final("failed", reason, broken.error(), outcome)
            elif stopped_by and is_own and final.state == "cancelled" and final.attempts:
                error = errors.broken(f"{job._title()} was stopped by {stopped_by}()")
                job._fail_future(error, final.state, final)
            else:
                job._on_final(final, self._store)
            self._after_end(job)
        if not (is_wanted and self._store.is_temporary):
            self._store.release(outcome)
        elif type(outcome.value) is not bytes or outcome.stdout or outcome.stderr or outcome.ranks:
            stored = self._store.retain(outcome)
            for job in jobs:
                job._stored = stored
        elif type(jobs[0]._result) not in _PLAIN or jobs[0].state != "done":
            jobs[0]._stored = outcome.value

    def on_all_done(self, jobs: list[Job[Any]], final: Final) -> None:
        """Does what `on_final` would for each job of a range."""
        pickles, outcome = final.outcome.values, final.outcome
        assert pickles and outcome.walls_s
        try:
            loaded = self._store.load_all(pickles)
        except BaseException:  # only the one at fault is to fail
            for job in jobs:
                self.on_final([job], final.of_job(job.id), None, "")
            return
        node, cpu_share = final.node and sys.intern(final.node), outcome.cpu_share
        for job, value, pickled, wall_s in zip(jobs, loaded, pickles, outcome.walls_s, strict=True):
            job._set_usage(final.attempts, node, wall_s, wall_s * cpu_share, outcome.peak_bytes)
            if type(value) not in _PLAIN and self._store.is_temporary:
                job._stored = pickled
            job._set_final("done", None, None, None, value)
            self._after_end(job)

    def on_range_final(
        self, calls: JobRange, places: range, final: Final, broken: Breakage | None
    ) -> None:
        assert calls.id
        job, start = calls.new_job(places.start), calls.id + places.start - final.job
        if not final.outcome.values:
            self.on_final([job], final.of_job(job.id), broken, "")
            self.ended += len(places) - 1
            calls.on_ended(places, job)
            return
        try:
            loaded = self._store.load_all(final.outcome.values[start : start + len(places)])
        except BaseException:  # only the one at fault is to fail
            for job in map(calls.member, places):
                self.on_final([job], final.of_job(job.id), broken, "")
        else:
            job._set_final("done", None, result=loaded)
            self.ended += len(places)
            calls.on_ended(places, job)

    def on_closed(self, jobs: list[Job[Any]], broken: Breakage | None, is_private: bool) -> None:
        """There will be no more news of these jobs."""
        for job in jobs:
            if job.state == "stuck":
                job._give_up_as_stuck()
            elif not is_private:
                why = broken.message if broken else "its pool was shut down"
                error = errors.broken(f"{job._title()} stays with the service: {why}")
                job._fail_future(error, job.state)
            elif broken:
                job._set_final("failed", "lost", broken.error())
            else:
                job._set_final("cancelled", "cancel")
            self._after_end(job)

    def _after_end(self, job: Job[Any]) -> None:
        self.ended += not job._looked_up
        if job._done_callbacks:
            self._with_callbacks.put(job)

    def run_callbacks(self) -> None:
        while job := self._with_callbacks.get():
            job._run_callbacks()
            del job
        self.callbacks_done.set()

    def end_callbacks(self) -> None:
        self._with_callbacks.put(None)
