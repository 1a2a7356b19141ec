"""Runs a job that has `files` or `fetch` in a directory of its own.

It stands between `AttemptRunner` and the slots. Copying, packing and removing are done on threads.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec import structs

from sexton.agent.attempts import SlotReport, attempt_of
from sexton.agent.slots.pool import SlotPool
from sexton.contain import scratch
from sexton.contain.directories import make_directory
from sexton.model.jobs import Context, Outcome
from sexton.model.units import printable
from sexton.protocol.agent import Assign, Finished, Returned, StopMode


class ScratchRunner:
    def __init__(self, slots: SlotPool, report: Callable[[SlotReport], None]) -> None:
        self._slots = slots
        self._node = slots.node
        self._report = report
        self.signal, self.fence, self.close = slots.signal, slots.fence, slots.close
        self.partial_output, self.log_tail = slots.partial_output, slots.log_tail
        self.is_past_fence = slots.is_past_fence
        self._assigns: dict[int, Assign] = {}
        self._filling: dict[int, bool] = {}  # and whether it is still wanted

    def _path(self, attempt: int) -> str:
        return f"{self._node.run_dir}/job-{attempt}"

    def start(self, assign: Assign, context: Context) -> None:
        if not (assign.options.files or assign.options.fetch):
            self._slots.start(assign, context)
            return
        self._assigns[assign.attempt], self._filling[assign.attempt] = assign, True
        then = partial(self._on_filled, assign, context)
        self._node.loop.in_thread(partial(self._fill, assign), then)

    def stop(self, assign: Assign, stop_mode: StopMode) -> None:
        if assign.attempt in self._filling:
            self._filling[assign.attempt] = False
        else:
            self._slots.stop(assign, stop_mode)

    def _fill(self, assign: Assign) -> str:
        """Copies, as a job may change its files."""
        import shutil  # slow to import, and few jobs have files

        directory, name = os.fsencode(self._path(assign.attempt)), b""
        try:
            make_directory(self._path(assign.attempt))
            for name, (source, _), executable in assign.options.files:
                target = os.path.normpath(os.path.join(directory, name))
                if not target.startswith(directory + b"/"):
                    raise OSError(0, "it leads outside the scratch directory")
                os.makedirs(os.path.dirname(target), exist_ok=True)
                shutil.copyfile(f"{self._node.blobs}/{source}", target)
                os.chmod(target, 0o755 if executable else 0o644)
        except OSError as error:
            return f"cannot put {os.fsdecode(name)!r} on node {self._node.name}: {error.strerror}"
        return ""

    def _on_filled(self, assign: Assign, context: Context, error: str) -> None:
        if not self._filling.pop(assign.attempt):
            self.on_report(Returned([assign.attempt]))
        elif error:
            outcome = Outcome(reason="exception", error=printable(error))
            self.on_report(Finished(assign.attempt, outcome))
        else:
            options = structs.replace(assign.options, cwd=os.fsencode(self._path(assign.attempt)))
            self._slots.start(structs.replace(assign, options=options), context)

    def on_report(self, report: SlotReport) -> None:
        is_end = self._assigns and isinstance(report, Finished | Returned)
        if is_end and (assign := self._assigns.pop(attempt_of(report), None)):
            # Such a job is alone in its lane, so no report can overtake its own.
            clean_up = partial(self._clean_up, assign, report)
            self._node.loop.in_thread(clean_up, lambda _: self._report(report))
        else:
            self._report(report)

    def _clean_up(self, assign: Assign, report: SlotReport) -> None:
        if isinstance(report, Finished) and assign.options.fetch and not assign.rank:
            outcome = report.outcome
            problem = self._pack(assign, outcome)
            if problem and outcome.reason is None:
                self._slots.discard(Outcome(value=outcome.value))
                outcome.value, outcome.reason = None, "exception"
                outcome.error = printable(f"cannot fetch from node {self._node.name}: {problem}")
        scratch.remove(self._path(assign.attempt))

    def _pack(self, assign: Assign, outcome: Outcome) -> str:
        from sexton.store import archives

        name = f"{assign.attempt}.fetched"
        path = f"{self._node.blobs}/{name}"
        patterns = list(map(os.fsdecode, assign.options.fetch))
        try:
            unmatched = archives.pack(self._path(assign.attempt), patterns, path)
            outcome.fetched = name, os.path.getsize(path)
        except (archives.ArchiveError, OSError, ValueError) as error:
            with suppress(OSError):
                os.unlink(path)
            return str(error)
        return f"{unmatched[0]!r} matches nothing" if unmatched else ""
