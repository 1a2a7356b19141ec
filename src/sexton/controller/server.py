"""Where connections come in: a Unix socket for this user, and on request a TCP port with TLS."""

import errno
import math
import resource
import socket
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from sexton.contain import shortage
from sexton.contain.startup import say
from sexton.controller.handlers.agent import AgentHandler
from sexton.controller.handlers.client import ClientHandler
from sexton.controller.handlers.remote import FileHandler, RemoteClientHandler
from sexton.controller.requests.context import RequestContext
from sexton.protocol import files
from sexton.protocol.agent import FromAgent, Refuse
from sexton.protocol.client import FromClient, Response
from sexton.wire import frames
from sexton.wire.connection import Handlers, MessageStream
from sexton.wire.loop import Callback, Timer
from sexton.wire.stream import ByteStream, UnixListener, has_hung_up, peer_is_us, serve

if TYPE_CHECKING:
    import ssl

# For connections that have not yet shown a certificate. They get a quarter of the descriptors.
_HANDSHAKE_TIMEOUT_S = 10.0
_MAX_UNAUTHENTICATED = 1024
# A handshake takes milliseconds, so in a longer line each caller would give up before its turn.
# The kernels of those that find it full try again by themselves.
_REMOTE_BACKLOG = 512
# The kernel keeps a caller until its first bytes are there, for so long. Otherwise many could be
# accepted in no time, and their handshakes would then fill one long turn.
_FIRST_BYTES_S = 3
# With no descriptor left, clients take turns of at least this length. Each connects again.
_TURN_S = 0.5
_SHOWN_S = 5.0
_NO_ROOM = "new connections wait"
# A remote client that has confirmed no heartbeat for this long is gone. It may connect again.
_UNCONFIRMED_MS = 60_000


def _check_role(connection: MessageStream, claimed: str, proven: str | None) -> None:
    """What a peer may do follows from its certificate alone. Raises BadFrame."""
    if proven == ("client" if claimed == files.ROLE else claimed):
        return
    if claimed == "agent":
        why = "its key is not the one for agents; use access.json"
        connection.send([Refuse(f"the service refuses this agent, as {why}")])
    else:
        why = "its key is not the one for clients; use client.json"
        connection.send([Response(0, None, f"the service refuses this client, as {why}")])
    raise frames.BadFrame(why)


class Server:
    def __init__(self, ctx: RequestContext, lease_s: float, max_backlog: float = math.inf) -> None:
        """`max_backlog` is for clients that will connect again if they are cut off."""
        self._ctx = ctx
        self._loop = ctx.controller.loop
        self._max_backlog = max_backlog
        self._lease_s = lease_s
        # These are in the order of their coming, each with its time.
        self._unauthenticated: dict[MessageStream, float] = {}
        self._silent: dict[MessageStream, float] = {}  # local ones that have not greeted
        self._clients: dict[ClientHandler, float] = {}
        self._handshake_timer, self._shortage_timer = Timer(self._loop), Timer(self._loop)

    def open_local(self, path: str) -> UnixListener:
        def take(sock: socket.socket) -> None:
            if peer_is_us(sock):
                self.accept(sock)
            else:
                sock.close()

        listener = UnixListener(path, self._loop, take, self._on_short)
        listener.ensure()
        return listener

    def open_remote(
        self, host: str, port: int, tls: "ssl.SSLContext", roles: Mapping[bytes, str] | None = None
    ) -> int:
        """Returns the port, or raises OSError. Without `roles` by certificate, it is for agents."""
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        create = partial(socket.create_server, (host, port), family=family, backlog=_REMOTE_BACKLOG)
        listener = shortage.retry(create)
        with suppress(AttributeError, OSError):  # only Linux has it
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, _FIRST_BYTES_S)
        serve(self._loop, listener, partial(self._accept_remote, tls, roles), self._on_short)
        bound: int = listener.getsockname()[1]
        return bound

    def _on_short(self, error: OSError) -> None:
        """Makes room, so that `status` and `down` get in however many others are waiting."""
        shortages = self._ctx.controller.shortages
        shortages[_NO_ROOM] = shortage.describe(error)
        self._shortage_timer.set(_SHOWN_S, partial(shortages.pop, _NO_ROOM))
        if error.errno != errno.EMFILE or self._ctx.lifecycle.closing:
            return
        latest = self._loop.time() - _TURN_S
        for waiting in (self._unauthenticated, self._silent):
            if waiting and waiting[oldest := next(iter(waiting))] < latest:
                del waiting[oldest]
                oldest.close()
                return
        owner, with_jobs = self._ctx.lifecycle.owner, self._ctx.cluster.owners
        due = (each for each, since in self._clients.items() if since < latest)
        others = (each for each in due if each.owner != owner and not each.closed)
        if client := min(others, key=lambda each: each.owner in with_jobs, default=None):
            del self._clients[client]
            client.drop()

    def accept(self, sock: socket.socket, on_end: Callback | None = None) -> MessageStream:
        opened_at = self._loop.time()

        def ended(error: Exception | None) -> None:
            self._silent.pop(connection, None)
            if on_end:
                on_end()

        def greeted(connection: MessageStream, role: str) -> Handlers:
            self._silent.pop(connection, None)
            if role == "agent":
                agent = AgentHandler(self._ctx, connection, None, opened_at)
                return FromAgent, agent.receive, agent.drop
            client = ClientHandler(self._ctx, connection, self._max_backlog)
            return self._add_client(client, opened_at, on_end)

        stream = partial(ByteStream, self._loop, sock)
        connection = MessageStream(stream, "controller", greeted, ended)
        if on_end is None:  # or it is a private pool's only one
            self._silent[connection] = opened_at
        return connection

    def _add_client(
        self, client: ClientHandler, opened_at: float, on_end: Callback | None = None
    ) -> Handlers:
        if len(self._clients) > 2 * len(self._ctx.controller.outbox.clients):
            self._clients = {each: at for each, at in self._clients.items() if not each.closed}
        self._clients[client] = opened_at

        def drop() -> None:
            self._clients.pop(client, None)
            client.drop()
            if on_end:
                on_end()

        return FromClient, client.receive, drop

    def _accept_remote(
        self, tls: "ssl.SSLContext", roles: Mapping[bytes, str] | None, sock: socket.socket
    ) -> None:
        from sexton.wire.tls import TlsStream

        if has_hung_up(sock):  # it has waited too long, and a handshake would be wasted
            sock.close()
            return
        opened_at = self._loop.time()

        def greeted(connection: MessageStream, role: str) -> Handlers:
            assert isinstance(connection.stream, TlsStream)
            certificate = connection.stream.peer_certificate() or b""
            _check_role(connection, role, roles.get(certificate) if roles else "agent")
            del self._unauthenticated[connection]
            if role == "agent":
                agent = AgentHandler(self._ctx, connection, self._lease_s, opened_at)
                return FromAgent, agent.receive, agent.drop
            with suppress(AttributeError, OSError):  # elsewhere than on Linux, it takes longer
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNCONFIRMED_MS)
            if role == files.ROLE:
                handler = FileHandler(self._loop, self._ctx.controller.store, connection)
                return files.ToFileStore, handler.receive, handler.drop
            client = RemoteClientHandler(self._ctx, connection, self._max_backlog)
            return self._add_client(client, opened_at)

        def failed(error: Exception | None) -> None:
            self._reject(connection)
            if isinstance(error, frames.BadFrame):
                say(f"closed a connection from the network: {error}")

        open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if len(self._unauthenticated) > min(_MAX_UNAUTHENTICATED - 1, open_files // 4):
            self._reject(next(iter(self._unauthenticated)))
        stream = partial(TlsStream, self._loop, sock, tls)
        connection = MessageStream(stream, "controller", greeted, failed)
        self._unauthenticated[connection] = opened_at
        if not self._handshake_timer.is_set:
            self._reject_late()
        connection.stream.read_now()  # so that the handshake counts as time spent on accepting

    def _reject_late(self) -> None:
        for connection, opened_at in list(self._unauthenticated.items()):
            if (left_s := opened_at + _HANDSHAKE_TIMEOUT_S - self._loop.time()) > 0:
                self._handshake_timer.set(left_s, self._reject_late)
                return
            self._reject(connection)

    def _reject(self, connection: MessageStream) -> None:
        if connection in self._unauthenticated:
            del self._unauthenticated[connection]
            connection.close()
