"""A worker's channel to its agent, on which any thread, and any process that it forks, may log."""

import os
import threading
from collections.abc import Callable

from sexton.contain.channel import Channel, Frame, pack, write_all
from sexton.contain.messages import RelayKind, RelayToClient, encode

# Linux writes this much to a socket in one piece, whoever else is writing.
_MAX_FROM_FORKS = 32 << 10

RelayFunction = Callable[[RelayKind, bytes], None]


class SharedChannel(Channel):
    def __init__(self, fd: int) -> None:
        super().__init__(fd)
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._sender: int | None = None
        self._deferred: type[BaseException] | None = None
        os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        self._lock, self._sender, self._deferred = threading.RLock(), None, None

    def send(self, frame: Frame) -> None:
        with self._lock:
            self._sender = threading.get_ident()
            try:
                write_all(self.fd, pack(frame))
            except ConnectionError:
                pass  # the agent is gone, which the next read shows
            finally:
                self._sender, deferred, self._deferred = None, self._deferred, None
        if deferred:
            raise deferred

    def relay(self, kind: RelayKind, data: bytes) -> None:
        if os.getpid() != self._pid and len(data) > _MAX_FROM_FORKS:
            raise ValueError(f"a forked process may log {_MAX_FROM_FORKS:,} bytes at once")
        self.send(encode(RelayToClient(kind, data)))

    def raise_between_frames(self, error: type[BaseException]) -> None:
        """For a signal handler, which must not cut a frame in two."""
        if self._sender != threading.get_ident():
            raise error
        self._deferred = error
