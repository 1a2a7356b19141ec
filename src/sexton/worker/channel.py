"""A worker's end of its channel to the agent."""

import os
from threading import RLock, get_ident

from sexton.contain import messages
from sexton.contain.channel import Channel, Frame, pack, write_all

# Linux writes this much to a socket in one piece, whoever else is writing.
_MAX_FROM_FORKS = 32 << 10


class SharedChannel(Channel):
    """Any thread of the worker, and any process that it forks, may log on it."""

    def __init__(self, fd: int) -> None:
        super().__init__(fd)
        self._pid = os.getpid()
        self._lock = RLock()
        self._sender: int | None = None
        self._deferred: type[BaseException] | None = None
        os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        self._lock, self._sender, self._deferred = RLock(), None, None

    def send(self, frame: Frame) -> None:
        with self._lock:
            self._sender = get_ident()
            try:
                write_all(self.fd, pack(frame))
            except ConnectionError:
                pass  # the agent is gone, which the next read shows
            finally:
                self._sender, deferred, self._deferred = None, self._deferred, None
        if deferred:
            raise deferred

    def relay(self, kind: messages.RelayKind, data: bytes) -> None:
        if os.getpid() != self._pid and len(data) > _MAX_FROM_FORKS:
            raise ValueError(f"a forked process may log {_MAX_FROM_FORKS:,} bytes at once")
        self.send(messages.encode(messages.RelayToClient(kind, data)))

    def raise_between_frames(self, error: type[BaseException]) -> None:
        """For a signal handler, which must not cut a frame in two."""
        if self._sender != get_ident():
            raise error
        self._deferred = error
