"""The controller's end of the process that runs its engines. It is started when first needed."""

import os
import socket
from collections.abc import Callable
from contextlib import suppress

from sexton.contain import spawn
from sexton.protocol.engine import EngineCall, EngineReply
from sexton.wire import frames
from sexton.wire.loop import Loop
from sexton.wire.stream import ByteStream

_FD = 3

# It gets None if the process died, so that nobody knows what was done.
OnReply = Callable[[EngineReply | None], None]


class EngineHost:
    def __init__(self, loop: Loop, on_child: Callable[[int], None]) -> None:
        """`on_child` gets the pid, where an agent in this process would otherwise sweep it."""
        self._loop = loop
        self._on_child = on_child
        self._stream: ByteStream | None = None
        self._pid = 0
        self._decoder = frames.Decoder[EngineReply](EngineReply)
        self._waiting: dict[int, OnReply] = {}
        self._last_call = 0

    def call(self, call: EngineCall, then: OnReply) -> None:
        call.id = self._last_call = self._last_call + 1
        self._waiting[call.id] = then
        try:
            self._stream = self._stream or self._start()
        except OSError as error:
            self._loop.soon(lambda: self._waiting.pop(call.id)(EngineReply(call.id, text)))
            text = f"cannot start the engine: {error.strerror}"
        else:
            self._stream.write(frames.encode([call]))

    def _start(self) -> ByteStream:
        ours, theirs = socket.socketpair()
        argv = spawn.argv(spawn.ENGINE_HOST, _FD)
        with theirs:
            handed = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), _FD)]
            self._pid = os.posix_spawn(argv[0], argv, os.environ, file_actions=handed)
        self._on_child(self._pid)
        return ByteStream(self._loop, ours, self._on_frames, self._on_end)

    def _on_frames(self, buffer: bytearray) -> None:
        for reply in self._decoder.take(buffer):
            self._waiting.pop(reply.id)(reply)

    def _on_end(self) -> None:
        self.close()
        waiting, self._waiting = self._waiting, {}
        for then in waiting.values():
            then(None)

    def close(self) -> None:
        if self._stream:
            self._stream.close()
            self._stream = None
            with suppress(ChildProcessError):
                os.waitpid(self._pid, 0)  # it exits the moment that its channel closes
