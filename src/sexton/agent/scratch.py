"""Runs a job that has `files` or `fetch` in a directory of its own.

It stands between the stages and the slots. Copying, packing and removing are done on threads.
"""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec import structs

from sexton.agent.attempts import Report
from sexton.agent.slots.pool import SlotPool
from sexton.contain import scratch
from sexton.model.jobs import Context, Outcome
from sexton.model.units import printable
from sexton.protocol.agent import Assign, Finished, Returned, StopMode


class Scratches:
    def __init__(self, slots: SlotPool) -> None:
        self._slots = slots
        self._site = slots.site
        slots.report = self._on_report
        self.report: Callable[[Report], None] = lambda report: None
        self.signal, self.fence, self.close = slots.signal, slots.fence, slots.close
        self.remains, self.last_words = slots.remains, slots.last_words
        self.is_past_fence = slots.is_past_fence
        self._assigns: dict[int, Assign] = {}
        self._filling: dict[int, bool] = {}  # and whether it is still wanted

    def _path(self, attempt: int) -> str:
        return f"{self._site.instance}/job-{attempt}"

    def start(self, assign: Assign, context: Context) -> None:
        if not (assign.options.files or assign.options.fetch):
            self._slots.start(assign, context)
            return
        self._assigns[assign.attempt], self._filling[assign.attempt] = assign, True
        then = partial(self._on_filled, assign, context)
        self._site.loop.in_thread(partial(self._fill, assign), then)

    def stop(self, assign: Assign, stop_mode: StopMode) -> None:
        if assign.attempt in self._filling:
            self._filling[assign.attempt] = False
        else:
            self._slots.stop(assign, stop_mode)

    def _fill(self, assign: Assign) -> str:
        """Copies, as a job may change its files."""
        directory, name = os.fsencode(self._path(assign.attempt)), b""
        try:
            os.makedirs(directory, 0o700, exist_ok=True)
            for name, (source, _), executable in assign.options.files:
                target = os.path.normpath(os.path.join(directory, name))
                if not target.startswith(directory + b"/"):
                    raise OSError(0, "it leads outside the scratch directory")
                os.makedirs(os.path.dirname(target), exist_ok=True)
                shutil.copyfile(f"{self._site.blobs}/{source}", target)
                os.chmod(target, 0o755 if executable else 0o644)
        except OSError as error:
            return f"cannot put {os.fsdecode(name)!r} on node {self._site.node}: {error.strerror}"
        return ""

    def _on_filled(self, assign: Assign, context: Context, error: str) -> None:
        if not self._filling.pop(assign.attempt):
            self._on_report(Returned([assign.attempt]))
        elif error:
            outcome = Outcome(reason="exception", error=printable(error))
            self._on_report(Finished(assign.attempt, outcome))
        else:
            options = structs.replace(assign.options, cwd=os.fsencode(self._path(assign.attempt)))
            self._slots.start(structs.replace(assign, options=options), context)

    def _on_report(self, report: Report) -> None:
        if not self._assigns:
            self.report(report)
            return
        # Such a job is alone in its lane, so no report can overtake its own.
        attempt = report.attempts[0] if isinstance(report, Returned) else report.attempt
        if attempt in self._assigns and isinstance(report, Finished | Returned):
            empty = partial(self._empty, self._assigns.pop(attempt), report)
            self._site.loop.in_thread(empty, lambda _: self.report(report))
        else:
            self.report(report)

    def _empty(self, assign: Assign, report: Finished | Returned) -> None:
        if isinstance(report, Finished) and assign.options.fetch and not assign.rank:
            outcome = report.outcome
            problem = self._pack(assign, outcome)
            if problem and outcome.reason is None:
                self._slots.discard(Outcome(value=outcome.value))
                outcome.value, outcome.reason = None, "exception"
                outcome.error = printable(f"cannot fetch from node {self._site.node}: {problem}")
        scratch.remove(self._path(assign.attempt))

    def _pack(self, assign: Assign, outcome: Outcome) -> str:
        from sexton.store import archives

        name = f"{assign.attempt}.fetched"
        path = f"{self._site.blobs}/{name}"
        patterns = list(map(os.fsdecode, assign.options.fetch))
        try:
            unmatched = archives.pack(self._path(assign.attempt), patterns, path)
            outcome.fetched = name, os.path.getsize(path)
        except (archives.ArchiveError, OSError, ValueError) as error:
            with suppress(OSError):
                os.unlink(path)
            return str(error)
        return f"{unmatched[0]!r} matches nothing" if unmatched else ""
