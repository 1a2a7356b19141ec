"""The controller's end of the process that runs its engines. It is started when first needed."""

import os
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress

from sexton.contain import shortage, spawn
from sexton.protocol.engine import EngineCall, EngineReply
from sexton.wire import frames
from sexton.wire.loop import Loop, Timer
from sexton.wire.stream import ByteStream

_FD = 3
_NO_HOST = "the engines cannot start"

# It gets None if the process died, so that nobody knows what was done.
OnReply = Callable[[EngineReply | None], None]


class EngineHost:
    def __init__(
        self, loop: Loop, on_child: Callable[[int], None], shortages: dict[str, str]
    ) -> None:
        """`on_child` gets the pid, where an agent in this process would otherwise sweep it."""
        self._loop = loop
        self._on_child = on_child
        self._stream: ByteStream | None = None
        self._pid = 0
        self._decoder = frames.Decoder[EngineReply](EngineReply)
        self._waiting: dict[int, OnReply] = {}
        self._last_call = 0
        self._unsent: list[EngineCall] = []
        self._shortages = shortages
        self._gaps, self._timer = shortage.gaps(), Timer(loop)

    def call(self, call: EngineCall, then: OnReply) -> None:
        call.id = self._last_call = self._last_call + 1
        self._waiting[call.id] = then
        self._unsent.append(call)
        if not self._timer.is_set:
            self._timer.set(0, self._send)

    def _send(self) -> None:
        calls, self._unsent = self._unsent, []
        self._shortages.pop(_NO_HOST, None)
        try:
            self._stream = self._stream or self._start()
        except OSError as error:
            if shortage.is_shortage(error):
                self._unsent, self._shortages[_NO_HOST] = calls, shortage.describe(error)
                self._timer.set(next(self._gaps), self._send)
                return
            for call in calls:
                reply = EngineReply(call.id, f"cannot start the engine: {error.strerror}")
                self._waiting.pop(call.id)(reply)
        else:
            self._gaps = shortage.gaps()
            self._stream.write(frames.encode(calls))

    def _start(self) -> ByteStream:
        shortage.renew_spares()
        ours, theirs = socket.socketpair()
        argv = spawn.argv(spawn.ENGINE_HOST, _FD)
        with theirs, ExitStack() as on_failure:
            on_failure.callback(ours.close)
            handed = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), _FD)]
            self._pid = os.posix_spawn(argv[0], argv, os.environ, file_actions=handed)
            on_failure.pop_all()
        self._on_child(self._pid)
        return ByteStream(self._loop, ours, self._on_frames, self._on_end)

    def _on_frames(self, buffer: bytearray) -> None:
        for reply in self._decoder.take(buffer):
            self._waiting.pop(reply.id)(reply)

    def _on_end(self) -> None:
        self.close()
        waiting, self._waiting, self._unsent = self._waiting, {}, []
        for then in waiting.values():
            then(None)

    def close(self) -> None:
        if self._stream:
            self._stream.close()
            self._stream = None
            with suppress(ChildProcessError):
                os.waitpid(self._pid, 0)  # it exits the moment that its channel closes
