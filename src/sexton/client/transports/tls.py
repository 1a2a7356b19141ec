"""The way to a service on another machine: its port, with the key in a `client.json`."""

import math
import os
import socket
import ssl
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import suppress

from sexton.client.transports import base
from sexton.store.remote_store import RemoteClientStore
from sexton.store.state_dir import NoService, OutOfReach, StateError
from sexton.wire import tls, tls_socket
from sexton.wire.stream import TlsRejected

_MAX_PAUSE_S = 1.0
# A controller that is restarted is back sooner than this, and nothing need be said.
_WARN_AFTER_S = 5.0


def _is_loopback(host: str) -> bool:
    return host in ("localhost", "::1") or host.startswith("127.")


def _vagueness(error: Exception) -> tuple[bool, bool]:
    """A refusal says most, and a name that is not known here says least."""
    return not isinstance(error, ConnectionRefusedError), isinstance(error, socket.gaierror)


def _cause(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "no answer"
    return str(getattr(error, "strerror", None) or error)


class TlsDialer:
    def __init__(self, path: str) -> None:
        """Raises ValueError for a bad access file."""
        self.path = path
        self._access, self._context = self._read()
        self.service = self._access.service
        self._host = ""  # that last answered
        self._absent_since: float | None = None
        self._has_warned = False

    def _read(self) -> tuple[tls.ClientAccess, ssl.SSLContext]:
        access = tls.read_client_access(self.path)
        keys = access.client, access.controller_certificate
        try:
            return access, tls.context(*keys, server=False, private_directory=tempfile.gettempdir())
        except (OSError, ValueError) as error:
            remedy = "copy client.json from the state directory again"
            raise ValueError(f"the keys in {self.path} are damaged ({error}); {remedy}") from None

    def _reread(self) -> None:
        """The next controller may listen elsewhere. Raises StateError."""
        with suppress(ValueError):
            newer = tls.read_client_access(self.path)
            if newer.service != self.service:
                raise StateError(f"{self.path} is now that of another service; connect anew")
            if newer != self._access:
                self._access, self._context = self._read()

    @property
    def name(self) -> str:
        host = self._access.hosts[0]
        return f"{f'[{host}]' if ':' in host else host}:{self._access.port}"

    def dial(self) -> socket.socket:
        """Raises OutOfReach, or StateError if another service answers."""
        self._reread()
        hosts = sorted(self._access.hosts, key=lambda host: host != self._host)
        found = tls_socket.connect(hosts, self._access.port, self._context)
        if isinstance(found, tuple):
            self._host, sock = found
            self.on_heard()
            return sock
        # Of several hosts, a loopback address is this machine's, which may have its own service.
        likely = [hosts[0], *(host for host in hosts if not (self._host or _is_loopback(host)))]
        for host in likely:
            if isinstance(found[host], TlsRejected):
                raise StateError(
                    f"{self.path} is not for the service that answers at {host}:"
                    f"{self._access.port} ({found[host]}); copy that service's client.json again"
                )
        cause = _cause(min((found[host] for host in likely), key=_vagueness))
        remedy = "check that it is up with `--listen`, and that no firewall is in the way"
        if all(map(_is_loopback, hosts)):
            remedy = "check that it is up; for other machines it needs `--listen 0.0.0.0:PORT`"
        where = f"{' or '.join(hosts)}, port {self._access.port}"
        raise OutOfReach(f"cannot reach the service at {where}: {cause}; {remedy}")

    @property
    def absent_s(self) -> float:
        since = self._absent_since
        return 0 if since is None else time.monotonic() - since

    def on_heard(self) -> None:
        self._absent_since, self._has_warned = None, False

    def on_waiting(self, error: Exception) -> None:
        """Whoever means to try again calls this, so that nobody waits long in silence."""
        self._absent_since = self._absent_since or time.monotonic()
        if self.absent_s >= _WARN_AFTER_S and not self._has_warned:
            self._has_warned = True
            text = f"waiting for the service to come back: {error}"
            try:
                warnings.warn_explicit(text, RuntimeWarning, __file__, 0)  # for each absence
            except RuntimeWarning as warning:  # a filter has made it an error
                warnings.showwarning(warning, RuntimeWarning, __file__, 0)


class PatientSource:
    """The service, for a store. It is waited for so long, or until its client is done."""

    def __init__(
        self, dialer: TlsDialer, limit_s: float, is_done: Callable[[], bool] = lambda: False
    ) -> None:
        self._dialer, self._limit_s, self._is_done = dialer, limit_s, is_done

    def dial(self) -> socket.socket:
        return self._dialer.dial()

    def keeps_trying(self, error: Exception) -> bool:
        if self._is_done() or self._dialer.absent_s > self._limit_s:
            return False
        self._dialer.on_waiting(error)
        return True


class TlsTransport(base.Transport):
    has_journal = True
    store: RemoteClientStore

    def __init__(
        self, dialer: TlsDialer, sock: socket.socket, owner: int, place: base.ClientPlace
    ) -> None:
        source = PatientSource(dialer, math.inf, lambda: self.is_abandoned)
        super().__init__(owner, RemoteClientStore(source, dialer.service, owner), sock)
        self.dialer = dialer
        self.place = place
        self.absence = f"the service at {dialer.name} does not answer"
        self._why = ""  # there will be no new connection

    def reconnect(self, was_shutting_down: bool) -> bool:
        pause_s = 0.01
        while not self._abandoned.wait(pause_s):
            try:
                self._replace_socket(self.dialer.dial())
                return True
            except NoService as error:
                self.absence = str(error)
                self.dialer.on_waiting(error)
                self._why = self._why_never()
            except StateError as error:
                self._why = str(error)
            if self._why:
                self.abandon()
            pause_s = min(2 * pause_s, _MAX_PAUSE_S)
        return False

    def _why_never(self) -> str:
        try:
            if self.place.shares_state:
                os.stat(self.dialer.path)
        except FileNotFoundError:
            return f"its state directory {os.path.dirname(self.dialer.path)} was removed"
        except OSError:  # a network file system may be back soon
            pass
        return ""

    def wait_closed(self) -> str:
        return self._why
