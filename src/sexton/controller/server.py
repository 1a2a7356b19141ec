"""Where connections come in: a Unix socket for this user, and on request a TCP port for agents."""

import math
import os
import socket
from functools import partial
from typing import TYPE_CHECKING

from sexton.contain.startup import say
from sexton.controller.handlers.agent import AgentHandler
from sexton.controller.handlers.client import ClientHandler
from sexton.controller.requests.context import RequestContext
from sexton.protocol.agent import FromAgent
from sexton.protocol.client import FromClient
from sexton.wire import frames
from sexton.wire.connection import Handlers, MessageStream
from sexton.wire.loop import Callback, Timer
from sexton.wire.stream import ByteStream, peer_is_us, serve

if TYPE_CHECKING:
    import ssl

# For connections that have not yet shown a certificate.
_HANDSHAKE_TIMEOUT_S = 10.0
_MAX_UNAUTHENTICATED = 1024
_BACKLOG = 4096


class Server:
    def __init__(self, ctx: RequestContext, lease_s: float, max_backlog: float = math.inf) -> None:
        """`max_backlog` is for clients that will connect again if they are cut off."""
        self._ctx = ctx
        self._loop = ctx.controller.loop
        self._max_backlog = max_backlog
        self._lease_s = lease_s
        self._unauthenticated: dict[MessageStream, None] = {}

    def open_local(self, path: str) -> None:
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(os.fsencode(path))
        listener.listen(_BACKLOG)
        serve(self._loop, listener, lambda s: self.accept(s) if peer_is_us(s) else s.close())

    def open_remote(self, host: str, port: int, tls: "ssl.SSLContext") -> int:
        """Returns the port. Raises OSError."""
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
        serve(self._loop, listener, partial(self._accept_remote, tls))
        bound: int = listener.getsockname()[1]
        return bound

    def accept(self, sock: socket.socket, on_end: Callback | None = None) -> MessageStream:
        opened_at = self._loop.time()

        def ended(error: Exception | None) -> None:
            if on_end:
                on_end()

        def greeted(connection: MessageStream, role: str) -> Handlers:
            if role == "agent":
                agent = AgentHandler(self._ctx, connection, None, opened_at)
                return FromAgent, agent.receive, agent.drop
            client = ClientHandler(self._ctx, connection, self._max_backlog)

            def drop() -> None:
                client.drop()
                ended(None)

            return FromClient, client.receive, drop

        return MessageStream(partial(ByteStream, self._loop, sock), "controller", greeted, ended)

    def _accept_remote(self, tls: "ssl.SSLContext", sock: socket.socket) -> None:
        from sexton.wire.tls import TlsStream

        opened_at = self._loop.time()

        def greeted(connection: MessageStream, role: str) -> Handlers:
            if role != "agent":
                raise frames.BadFrame("only agents may come over the network")
            del self._unauthenticated[connection]
            agent = AgentHandler(self._ctx, connection, self._lease_s, opened_at)
            return FromAgent, agent.receive, agent.drop

        def failed(error: Exception | None) -> None:
            self._reject(connection)
            if isinstance(error, frames.BadFrame):
                say(f"closed an agent's connection: {error}")

        if len(self._unauthenticated) >= _MAX_UNAUTHENTICATED:
            self._reject(next(iter(self._unauthenticated)))
        stream = partial(TlsStream, self._loop, sock, tls)
        connection = MessageStream(stream, "controller", greeted, failed)
        self._unauthenticated[connection] = None
        Timer(self._loop).set(_HANDSHAKE_TIMEOUT_S, lambda: self._reject(connection))

    def _reject(self, connection: MessageStream) -> None:
        if connection in self._unauthenticated:
            del self._unauthenticated[connection]
            connection.close()
