"""What every transport offers a connection."""

import fcntl
import os
import socket
import threading
from _blake2 import blake2b
from contextlib import suppress
from typing import NamedTuple

from msgspec import structs

from sexton.contain.directories import inode_of
from sexton.model.jobs import Context
from sexton.store.client_store import ClientStore


class ClientPlace(NamedTuple):
    """Where a client is, if not on its controller's machine."""

    host: str = ""
    shares_state: bool = True

    def added_to(self, context: Context) -> Context:
        """So that nodes do not count on the client's interpreter and directory."""
        if not self.host:
            return context
        inode = inode_of(context.cwd) if self.shares_state else 0
        salt = int.from_bytes(blake2b(ascii((self.host, inode)).encode(), digest_size=7).digest())
        return structs.replace(context, id=context.id ^ salt, host=self.host, cwd_inode=inode)


class Transport:
    """A socket to a controller, and the store that goes with it."""

    has_journal = False  # its controller remembers jobs that have ended
    is_private = False  # its controller ends with this client
    place = ClientPlace()
    absence = "the service is not running; restart it with `sexton up`"  # while it reconnects

    def __init__(self, owner: int, store: ClientStore, sock: socket.socket) -> None:
        self.owner = owner
        self.store = store
        self.socket = sock
        self._abandoned = threading.Event()

    @property
    def is_abandoned(self) -> bool:
        return self._abandoned.is_set()

    def reconnect(self, was_shutting_down: bool) -> bool:
        """Blocks until `socket` is a new connection. Returns False if there will be none."""
        return False

    def abandon(self) -> None:
        """Ends the connection for good, and by force. Any thread may call it."""
        self._abandoned.set()
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def wait_closed(self) -> str:
        """Makes sure that what is ours is gone. Returns how it ended, if not as it should."""
        raise NotImplementedError

    def close_fds(self) -> None:
        """Also in a forked child, where it must leave the parent's connection working."""
        self.socket.close()

    def _replace_socket(self, sock: socket.socket) -> None:
        self.socket = sock
        if self._abandoned.is_set():  # meanwhile, so it was the old socket that was shut down
            self.abandon()


def new_owner() -> int:
    return int.from_bytes(os.urandom(7))


def above_stdio(fd: int) -> int:
    """If the client closed its stdin or stdout, a new descriptor lands in their place."""
    moved = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 3)
    os.close(fd)
    return moved


def blocking_socket(original: socket.socket) -> socket.socket:
    if original.family != socket.AF_UNIX:  # a TLS socket is made that way
        return original
    sock = socket.socket(fileno=above_stdio(original.detach()))
    sock.setblocking(True)  # whatever `setdefaulttimeout` says
    return sock


def send_all(sock: socket.socket, data: bytes) -> None:
    with suppress(OSError):  # whoever reads from it sees the end too
        sock.sendall(data, getattr(socket, "MSG_NOSIGNAL", 0))  # SIGPIPE may not be ignored
