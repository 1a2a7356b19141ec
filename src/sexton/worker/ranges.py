"""Runs the calls of a range, at a few microseconds each.

Each call is claimed, has its own id, and is followed by a look for children. The rest of the reset
is left out after a call that was quick and changed nothing that `changes` can see, and is made up
for at the end of the range. A result that needs no more said is held, and sent with its neighbours.
Any other is sent as that of a single call.
"""

import mmap
import pickle
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any, Protocol

from sexton.contain import held_results, messages
from sexton.contain.channel import ClaimPipe, Frame
from sexton.contain.containment import Containment
from sexton.script.copies import watch
from sexton.wire.values import NUMBERS, Stored, dump_plain
from sexton.worker import changes, coroutines
from sexton.worker.channel import SharedChannel
from sexton.worker.current import Running
from sexton.worker.output import Logs
from sexton.worker.reset import Baseline
from sexton.worker.usage import UsageMeter

# A call that takes longer gets the whole reset, which takes about as long.
_QUICK_S = 50e-6
# The agent may have to delay the report of a call that took this long; see `agent.interruptions`.
_HELD_S = 0.001
# A pickle without this byte names no function or class, so loading it runs no code.
_GLOBAL = pickle.STACK_GLOBAL[0]

Update = tuple[Stored | None, Stored | None] | None


class RangeHost(Protocol):
    """What this needs of the worker."""

    baseline: Baseline
    channel: SharedChannel
    claims: ClaimPipe
    logs: Logs | None
    meter: UsageMeter
    running: Running
    tree: Containment
    has_begun: bool
    in_user_code: bool
    is_terminated: bool

    def cached_function(self, code: Stored) -> Callable[..., Any] | None: ...

    def load_and_call(
        self, code: Stored, arguments: Stored, reusable: bool, *, update: Update
    ) -> object: ...

    def leave_if_due(self, ok: bool, value: Any) -> None: ...

    def conclude(self, attempt: int, began: float, outcome: list[Any]) -> tuple[Frame, bool]: ...

    def end_range(self) -> None: ...


class RangeRunner:
    def __init__(self, host: RangeHost, path: str) -> None:
        """Raises OSError or ValueError if the file for its results cannot be mapped."""
        with open(path, "r+b") as file:
            self._memory = mmap.mmap(file.fileno(), held_results.FILE_BYTES)
        changes.listen()
        self._host = host
        self._has_no_leftovers = host.tree.quick_look()
        # Of the results that it holds:
        self._values: list[bytes] = []
        self._walls_s: list[float] = []
        self._cpu_s = 0.0
        self._metered = 0  # how many of them `_cpu_s` is for

    def run(
        self,
        attempt: int,
        job: int,
        code: Stored,
        calls: list[bytes],
        reusable: bool,
        update: Update,
    ) -> bool:
        """The first call has been claimed and named. Returns False if one was the worker's last."""
        host, first, stop = self._host, attempt, attempt + len(calls)
        while True:
            with suppress(OSError):
                host.baseline.enter_directory()
            rest = calls[attempt - first :] if attempt > first else calls
            named = attempt, job + attempt - first
            attempt, began, outcome = self._run_quickly(*named, code, rest, reusable, update)
            host.baseline.expect_job(attempt, job + attempt - first)
            self._meter()
            if not outcome:
                self._send(attempt + 1)
                host.end_range()
                return True
            if not self._conclude(attempt, began, outcome):
                return False
            attempt, update = attempt + 1, None
            if attempt == stop or not host.claims.claim(attempt):
                self._send(attempt)
                return True

    def _run_quickly(
        self,
        attempt: int,
        job: int,
        code: Stored,
        calls: list[bytes],
        reusable: bool,
        update: Update,
    ) -> tuple[int, float, list[Any]]:
        """Goes on until a call needs more than this does, or the next cannot be claimed.

        Returns the last attempt that it ran and, unless its result is held, when it began and
        whether it succeeded, with its result or exception.
        """
        host, running, logs = self._host, self._host.running, self._host.logs
        claimed = host.claims.claim_each(range(attempt, attempt + len(calls)))
        name_job, job_shift = host.baseline.job_namer(), job - attempt
        is_untouched, has_no_leftovers = host.baseline.watch(), self._has_no_leftovers
        hold_value, hold_wall = self._values.append, self._walls_s.append
        write, head, loads, dumps = (
            self._memory.write,
            held_results.HEAD.pack,
            pickle.loads,
            pickle.dumps,
        )
        room = held_results.FULL_BYTES - self._memory.tell()
        function = None if update else host.cached_function(code)
        began, head_bytes = monotonic(), held_results.HEAD.size
        host.has_begun = True
        for attempt, pickled in zip(claimed, calls, strict=False):
            name_job(attempt, attempt + job_shift)
            running.attempt = attempt
            try:
                try:
                    host.in_user_code = True
                    if function is None or _GLOBAL in pickled:
                        host.has_begun = False
                        value = host.load_and_call(code, pickled, reusable, update=update)
                        function, update = host.cached_function(code), None
                    else:
                        args, kwargs = loads(pickled)
                        value = function(*args, **kwargs)
                        if type(value) not in NUMBERS:
                            value = coroutines.result_of(value)
                finally:
                    host.in_user_code = False
            except BaseException as error:
                return attempt, began, [False, error]
            now = monotonic()
            if not (
                (wall_s := now - began) < _QUICK_S and is_untouched() and has_no_leftovers()
                and not (host.is_terminated or running.at_end or watch.is_active)
                and (logs is None or logs.are_empty())
                and (stored := dumps(value) if type(value) in NUMBERS else dump_plain(value))
                and (size := len(stored)) <= held_results.MAX_RESULT_BYTES
            ):  # fmt: skip
                return attempt, began, [True, value]
            write(head(attempt, wall_s, size) + stored)
            hold_value(stored)
            hold_wall(wall_s)
            if (room := room - head_bytes - size) <= 0:
                self._meter()
                self._send(attempt + 1)
                room, now = held_results.FULL_BYTES, monotonic()
            began = now
        running.attempt = 0
        return attempt, began, []

    def _meter(self) -> None:
        """A quick call cannot have waited for anything, so it used the CPU for all of its time."""
        cpu_s = sum(self._walls_s[self._metered :])
        self._host.meter.skip(cpu_s)
        self._cpu_s, self._metered = self._cpu_s + cpu_s, len(self._walls_s)

    def _conclude(self, attempt: int, began: float, outcome: list[Any]) -> bool:
        """As for a single call. Returns False if it was the worker's last."""
        host = self._host
        host.leave_if_due(*outcome)
        if not outcome[0]:  # after a shortage the worker may end here, and hand back all it has
            self._send(attempt)
        result, has_more = host.conclude(attempt, began, outcome)
        _, _, (wall_s, cpu_s, _), ok, value, _, _, _, printed, *notes = result
        is_plain = ok and has_more and type(value) is bytes and not (printed or any(notes))
        if not (is_plain and wall_s < _HELD_S and len(value) <= held_results.MAX_RESULT_BYTES):
            self._send(attempt)
            host.channel.send(result)
            return has_more
        self._memory.write(held_results.HEAD.pack(attempt, wall_s, len(value)) + value)
        self._values.append(value)
        self._walls_s.append(wall_s)
        self._cpu_s, self._metered = self._cpu_s + cpu_s, len(self._walls_s)
        if self._memory.tell() >= held_results.FULL_BYTES:
            self._send(attempt + 1)
        return True

    def _send(self, stop: int) -> None:
        """The results that it holds, which are of the attempts just before this one."""
        if values := self._values:
            about = values, self._walls_s, self._cpu_s, self._host.meter.resident_bytes
            results = messages.RangeResults(stop - len(values), *about)
            self._host.channel.send(messages.encode(results))
            values.clear()
            self._walls_s.clear()
            self._cpu_s, self._metered = 0.0, 0
            self._memory.seek(0)
