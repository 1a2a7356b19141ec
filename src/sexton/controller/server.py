"""Where connections come in: a Unix socket for this user, and on request a TCP port for agents."""

import os
import socket
from functools import partial
from typing import TYPE_CHECKING

from sexton.controller.controller import Controller
from sexton.controller.handlers.agent import AgentHandler
from sexton.controller.handlers.client import ClientHandler
from sexton.protocol.agent import FromAgent
from sexton.protocol.client import FromClient
from sexton.wire import frames
from sexton.wire.connection import Handlers, MessageStream
from sexton.wire.loop import Callback, Timer
from sexton.wire.stream import ByteStream, peer_is_us, serve

if TYPE_CHECKING:
    import ssl

# Of strangers who have not yet proven anything.
_HANDSHAKE_S = 10.0
_MAX_STRANGERS = 1024
_BACKLOG = 4096


class Server:
    def __init__(self, controller: Controller, lease_s: float) -> None:
        self._controller = controller
        self._loop = controller.loop
        self._lease_s = lease_s
        self._strangers: dict[MessageStream, None] = {}

    def open_local(self, path: str) -> None:
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(os.fsencode(path))
        listener.listen(_BACKLOG)
        serve(self._loop, listener, lambda s: self.admit(s) if peer_is_us(s) else s.close())

    def open_remote(self, host: str, port: int, tls: "ssl.SSLContext") -> int:
        """Returns the port. Raises OSError."""
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
        serve(self._loop, listener, partial(self._challenge, tls))
        bound: int = listener.getsockname()[1]
        return bound

    def admit(self, sock: socket.socket, ended: Callback = lambda: None) -> MessageStream:
        opened_at = self._loop.time()

        def greeted(connection: MessageStream, role: str) -> Handlers:
            if role == "agent":
                agent = AgentHandler(self._controller, connection, None, opened_at)
                return FromAgent, agent.receive, agent.drop
            client = ClientHandler(self._controller, connection)

            def drop() -> None:
                client.drop()
                ended()

            return FromClient, client.receive, drop

        return MessageStream(
            partial(ByteStream, self._loop, sock), "controller", greeted, lambda _: ended()
        )

    def _challenge(self, tls: "ssl.SSLContext", sock: socket.socket) -> None:
        from sexton.wire.tls import TlsStream

        opened_at = self._loop.time()

        def greeted(connection: MessageStream, role: str) -> Handlers:
            if role != "agent":
                raise frames.BadFrame("only agents may come over the network")
            del self._strangers[connection]
            agent = AgentHandler(self._controller, connection, self._lease_s, opened_at)
            return FromAgent, agent.receive, agent.drop

        def failed(error: Exception | None) -> None:
            self._turn_away(connection)
            if isinstance(error, frames.BadFrame):
                self._controller.log(f"closed an agent's connection: {error}")

        if len(self._strangers) >= _MAX_STRANGERS:
            self._turn_away(next(iter(self._strangers)))
        stream = partial(TlsStream, self._loop, sock, tls)
        connection = MessageStream(stream, "controller", greeted, failed)
        self._strangers[connection] = None
        Timer(self._loop).set(_HANDSHAKE_S, lambda: self._turn_away(connection))

    def _turn_away(self, connection: MessageStream) -> None:
        if connection in self._strangers:
            del self._strangers[connection]
            connection.close()
