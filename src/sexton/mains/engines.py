"""The process in which a controller's engines run, so that none can block it or bring it down."""

import os
import socket
import threading
from contextlib import suppress
from functools import cache

from sexton import engines
from sexton.contain import shortage
from sexton.contain.startup import start_clean
from sexton.protocol.engine import EngineCall, EngineReply
from sexton.wire import frames

_load = cache(engines.load)


def _run(call: EngineCall) -> EngineReply:
    reply = EngineReply(call.id)
    try:
        engine = shortage.retry(_load, call.allocations[0].request.engine)
        reply.fastest_s, reply.slowest_s = engine.fastest_s, engine.slowest_s
        if call.action == "submit":
            reply.engine_id = str(engine.submit(call.allocations[0]))
        elif call.action == "poll":
            reply.statuses = engine.poll(call.prefix, call.allocations)
        else:
            getattr(engine, call.action)(call.allocations)
    except Exception as error:
        known = isinstance(error, engines.EngineError | OSError)
        text = str(error) if known else f"{type(error).__name__}: {error}"
        reply.error = text[:2000].encode(errors="backslashreplace").decode() or "it failed"
        if isinstance(error, engines.EngineError):
            reply.temporary, reply.in_doubt = error.temporary, error.in_doubt
    return reply


def main(fd: int) -> None:
    start_clean([fd])
    sock = socket.socket(fileno=fd)
    decoder, buffer, lock = frames.Decoder[EngineCall](EngineCall), bytearray(), threading.Lock()

    def serve(call: EngineCall) -> None:
        frame = frames.encode([_run(call)])
        with lock, suppress(OSError):
            sock.sendall(frame)

    try:
        while data := sock.recv(1 << 16):
            buffer += data
            for call in decoder.take(buffer):
                try:
                    threading.Thread(target=serve, args=[call], daemon=True).start()
                except RuntimeError:  # the limit on processes is reached
                    serve(call)
    finally:
        os._exit(0)
