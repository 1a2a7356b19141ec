"""The job that this process is running, if it is a worker: what `report` and `current_pool` use."""

import os
import threading
import time
from collections.abc import Callable
from typing import Any

MAX_REPORT = 1 << 20
REPORT_EVERY_S = 0.1


class Running:
    """A report goes at once if the last one is old enough. Otherwise the newest goes when it is."""

    def __init__(self, send: Callable[[int, bytes], None], agent_socket: str, scratch: str) -> None:
        self.pid = os.getpid()
        self.agent_socket = agent_socket
        self.directory = scratch
        self.attempt = 0  # between calls
        self.pool: Any = None
        self.at_end: list[Callable[[], None]] = []
        self._send = send
        self.lock = threading.RLock()
        self._pending: bytes | None = None
        self._timer: threading.Timer | None = None
        self._sent_at: float | None = None

    def report(self, pickled: bytes) -> None:
        with self.lock:
            self._pending = pickled
            if self._sent_at is None:
                self.at_end.append(self._last_report)
            if self._timer:
                return
            wait_s = (self._sent_at or -1e9) + REPORT_EVERY_S - time.monotonic()
            if wait_s <= 0:
                self._flush()
            else:
                self._timer = threading.Timer(wait_s, self._flush)
                self._timer.daemon = True
                self._timer.start()

    def _flush(self) -> None:
        with self.lock:
            pending, self._pending, self._timer = self._pending, None, None
            if pending is not None and self.attempt:
                self._sent_at = time.monotonic()
                self._send(self.attempt, pending)

    def _last_report(self) -> None:
        with self.lock:
            if self._timer:
                self._timer.cancel()
            self._flush()
            self._sent_at, self.attempt = None, 0

    def end(self) -> None:
        while self.at_end:
            self.at_end.pop()()


running: Running | None = None
is_importing_script = False


def get() -> Running | None:
    """None outside a call, and in a process that the call forked."""
    return running if running and running.attempt and running.pid == os.getpid() else None


def report(value: object) -> None:
    """Makes `value` the running job's `progress`. Outside a job it does nothing.

    Call it as often as you like: ten values a second are passed on, and always the last.
    """
    if job := get():
        import cloudpickle

        pickled = cloudpickle.dumps(value)
        if len(pickled) > MAX_REPORT:
            raise ValueError(
                f"the report takes {len(pickled):,} bytes on node {os.environ.get('SEXTON_NODE')}, "
                f"but the limit is {MAX_REPORT:,}"
            )
        job.report(pickled)
