"""Where a client finds its service: in a state directory, or by an access file.

A state directory may be shared with the machine on which the service runs. It is then reached
through its port, with the `client.json` in that directory.
"""

import os
import socket
from typing import TYPE_CHECKING, Self

from sexton.client.transports.base import ClientPlace
from sexton.contain import rundir
from sexton.model.nodes import ControllerSettings
from sexton.store.state_dir import Address, NoService, OutOfReach, StateDirectory, StateError

if TYPE_CHECKING:  # a local client does not pay for importing ssl
    from sexton.client.transports.tls import TlsDialer

GivenPath = str | os.PathLike[str] | None


def _new_dialer(path: str) -> "TlsDialer":
    from sexton.client.transports.tls import TlsDialer

    return TlsDialer(path)


def _absolute(path: str | os.PathLike[str]) -> str:
    return os.path.abspath(os.path.expanduser(os.fsdecode(path)))


def names_another_service(directory: StateDirectory) -> bool:
    """Whether SEXTON_ACCESS is set, and not to this directory's own file or a copy of it."""
    access, own = os.environ.get("SEXTON_ACCESS"), f"{directory.path}/client.json"
    if not access or _absolute(access) == own:
        return False
    theirs = _new_dialer(_absolute(access)).service
    return not directory.has("client.json") or _new_dialer(own).service != theirs


class Endpoint:
    def __init__(self, where: StateDirectory | str) -> None:
        """`where` may be the path of an access file. Raises ValueError if that is bad."""
        self.directory = where if isinstance(where, StateDirectory) else None
        self._by_access = _new_dialer(where) if isinstance(where, str) else None
        self.dialer = self._by_access  # of the last connection, if that was to another machine

    @classmethod
    def chosen(cls, state: GivenPath, access: GivenPath, names: str = "state and access") -> Self:
        """By the user, or else by the environment. Raises ValueError or StateError."""
        if state is not None and access is not None:
            raise ValueError(f"{names} both say where the service is; give only one of them")
        if access is not None and not os.fspath(access):
            raise ValueError("the access file's name is empty")
        if state is None and (access := access or os.environ.get("SEXTON_ACCESS")):
            return cls(_absolute(access))
        return cls(StateDirectory(state))

    @classmethod
    def of(cls, where: "Endpoint | StateDirectory") -> "Endpoint":
        return where if isinstance(where, Endpoint) else cls(where)

    @property
    def name(self) -> str:
        """Its state directory, or else its host and port."""
        if self._by_access:
            return self._by_access.name
        assert self.directory
        return self.directory.path

    @property
    def title(self) -> str:
        return f"the service {'in' if self.directory else 'at'} {self.name}"

    @property
    def on_host(self) -> str:
        """Follows its controller's pid, if that is of a machine that `name` does not give."""
        address = self.address() if self.dialer else None
        return f" on {address.machine[0]}" if address else ""

    @property
    def place(self) -> ClientPlace:
        """Of this client, as the controller that it last reached sees it."""
        if self.dialer is None:
            return ClientPlace()
        return ClientPlace(os.uname().nodename, shares_state=self.directory is not None)

    def address(self) -> Address | None:
        return self.directory.address() if self.directory else None

    def was_taken_down(self) -> bool:
        """And did not merely die. By an access file, there is no telling."""
        return self.directory is not None and self.directory.address() is None

    def may_have_remote_nodes(self) -> bool:
        return self.directory is None or self.directory.has("keys.json")

    def dial(self) -> socket.socket:
        """Raises NoService; of the kind OutOfReach, unless it is known that none runs."""
        if self._by_access:
            return self._by_access.dial()
        assert self.directory
        try:
            sock = self.directory.dial()
        except NoService:
            address = self.directory.address()
            if address is None or address.machine == rundir.machine():
                raise
            is_held = self.directory.is_held()
            if address.machine[0] == rundir.machine()[0] and not is_held:  # since a reboot
                raise
            return self._dial_elsewhere(self.directory, address, is_held)
        self.dialer = None
        return sock

    def _dial_elsewhere(
        self, directory: StateDirectory, address: Address, is_held: bool | None
    ) -> socket.socket:
        """It is tried even if the lock is free, as an answer is the better proof."""
        host, settings = address.machine[0], directory.read("service.json", ControllerSettings)
        problem = f"{self.title} runs on {host}"
        if address.client:
            problem = f"{directory.path} is in use by the pool of pid {address.client[0]} on {host}"
            problem += "; use it there"
        elif not (settings and settings.listen and directory.has("client.json")):
            problem += (
                " and does not listen for other machines; use it there, or restart it there with "
                "`sexton down; sexton up --listen 0.0.0.0:0`"
            )
        else:
            try:
                dialer = _new_dialer(f"{directory.path}/client.json")
                if self.dialer and self.dialer.service == dialer.service:
                    dialer = self.dialer  # which knows the host that answered
                sock, self.dialer = dialer.dial(), dialer
                return sock
            except (StateError, ValueError) as error:
                problem += f": {error}"
        if is_held is None:
            problem += (
                f". Locks on this file system do not reach {host}, so if it has died there, "
                f"remove {directory.path}/lock"
            )
        if is_held is False:
            raise NoService(f"{self.title} has died on {host}; restart it with `sexton up`")
        raise OutOfReach(problem)

    def runs_elsewhere(self) -> bool:
        """Whether a service on another machine answers. Raises OutOfReach if one is silent."""
        address = self.address()
        if self.directory and (address is None or address.machine == rundir.machine()):
            return False
        try:
            self.dial().close()
        except OutOfReach:
            raise
        except NoService:
            return False
        return self.dialer is not None
