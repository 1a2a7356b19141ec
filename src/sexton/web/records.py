"""The page's way to a state directory in which no service runs.

Whoever reads a journal holds the directory, and keeps `sexton up` waiting. So this lets go of it
soon, and remembers the answers for as long as the journal has no new commit.
"""

import math
import os
import threading
import time
from contextlib import suppress
from typing import Any

import msgspec

from sexton.client.offline import RecordsClient
from sexton.client.transports.endpoint import Endpoint
from sexton.protocol import client as cp

_IDLE_S = 0.2
_LONGEST_HOLD_S = 5.0
_PAUSE_S = 0.1  # in which a controller that waits takes the directory
_KEPT_ANSWERS = 100


class Records:
    """Raises NoService if there is no journal to read. Thread-safe."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._lock = threading.Lock()
        self._client: RecordsClient | None = None
        self._opened_at = self._used_at = 0.0
        self._why = ""
        self._held_until = 0.0
        self._answers: dict[tuple[object, bytes], bytes] = {}

    def why_held(self, since: float) -> str:
        """Why no service runs, if this has held the directory since then."""
        return self._why if self._held_until >= since else ""

    def last_commit(self) -> object:
        assert self._endpoint.directory
        with suppress(OSError), open(f"{self._endpoint.directory.journal}.commits", "rb") as file:
            return os.fstat(file.fileno()).st_mtime_ns, file.read()
        return None

    def ask(self, query: cp.Query, why: str) -> Any:
        """`why` no service runs."""
        with self._lock:
            self._why = why
            key = self.last_commit(), msgspec.msgpack.encode(query)
            if key in self._answers:
                self._answers[key] = self._answers.pop(key)  # the newest last
                return msgspec.msgpack.decode(self._answers[key])
            client = self._open()
            try:
                answer = client.ask(query)
            finally:
                self._used_at = time.monotonic()
            if client.no_service and not (isinstance(query, cp.ListRows) and answer["rows"]):
                self._answers[key] = msgspec.msgpack.encode(answer)
                if len(self._answers) > _KEPT_ANSWERS:
                    del self._answers[next(iter(self._answers))]
            return answer

    def _open(self) -> RecordsClient:
        if self._client and time.monotonic() > self._opened_at + _LONGEST_HOLD_S:
            self._close()
            time.sleep(_PAUSE_S)
        if not self._client:
            self._held_until = math.inf
            try:
                self._client = RecordsClient(self._endpoint)
            except BaseException:
                self._held_until = 0.0
                raise
            self._why = self._client.no_service
            self._opened_at = time.monotonic()
            threading.Thread(target=self._close_when_idle, args=[self._client], daemon=True).start()
        return self._client

    def _close(self) -> None:
        if client := self._client:
            self._client = None
            client.close()
            self._held_until = time.monotonic()

    def _close_when_idle(self, client: RecordsClient) -> None:
        while self._client is client:
            time.sleep(_IDLE_S / 2)
            with self._lock:
                if self._client is client and time.monotonic() > self._used_at + _IDLE_S:
                    self._close()
