"""The way to a controller in a state directory: a service's, or that of a private pool."""

import os
import signal
import socket
import subprocess
import time
from collections import deque
from contextlib import suppress

import msgspec

from sexton.client.transports import base, launch
from sexton.client.transports.endpoint import Endpoint
from sexton.contain import rundir, shortage, spawn
from sexton.contain.process import is_alive, send
from sexton.model.nodes import ControllerSettings
from sexton.model.units import show_returncode
from sexton.store.client_store import ClientStore
from sexton.store.state_dir import IN_USE, InUse, NoService, StateDirectory, StateError

_MAX_PAUSE_S = 0.25
# A controller that dies this often will not get better.
_MAX_DEATHS = 20
_DEATHS_S = 10.0


def controller_argv(
    path: str, settings: ControllerSettings, error_fd: int | None, closing: float, as_json: bool
) -> list[str]:
    encoded = msgspec.json.encode(settings)
    return spawn.argv(spawn.CONTROLLER, path, encoded, error_fd, closing, as_json)


def start_controller(
    directory: StateDirectory,
    settings: ControllerSettings,
    output: launch.Output,
    closing: float = 0,
) -> subprocess.Popen[bytes]:
    """Returns once it listens, or has died without giving a reason. Raises StateError.

    With `closing`, it is started only to go down, and may take that many seconds.
    """
    ours, theirs = map(base.above_stdio, os.pipe())
    with open(ours, "rb") as pipe:
        try:
            argv = controller_argv(directory.path, settings, theirs, closing, as_json=False)
            process = launch.start(argv, [theirs], output)
        finally:
            os.close(theirs)
        error = pipe.read().decode()
    if error:
        raise (InUse if process.wait() == IN_USE else StateError)(error)
    return process


class ServiceTransport(base.Transport):
    has_journal = True

    def __init__(self, directory: StateDirectory, sock: socket.socket, owner: int) -> None:
        store = ClientStore(directory.blobs, directory.incoming)
        super().__init__(owner, store, base.blocking_socket(sock))
        self._directory = directory
        self._why = ""  # there will be no new connection
        # While it is open, its inode number cannot pass to a new journal of the same name.
        flags = getattr(os, "O_PATH", os.O_RDONLY)
        self._journal_fd = base.above_stdio(os.open(directory.journal, flags))

    def _dial(self) -> bool:
        """A service may be restarted on another machine that shares its directory."""
        with suppress(StateError, OSError):
            source = self._directory if self.is_private else Endpoint(self._directory)
            self._replace_socket(base.blocking_socket(source.dial()))
            return True
        return False

    def _directory_exists(self) -> bool:
        with suppress(OSError):
            if os.path.samestat(os.stat(self._directory.journal), os.fstat(self._journal_fd)):
                return True
        self._why = f"its state directory {self._directory.path} was removed"
        return False

    def reconnect(self, was_shutting_down: bool) -> bool:
        pause_s = 0.01
        while not self._abandoned.wait(pause_s) and self._directory_exists():
            if self._dial():
                return True
            pause_s = min(2 * pause_s, _MAX_PAUSE_S)
        return False

    def wait_closed(self) -> str:
        return self._why

    def close_fds(self) -> None:
        super().close_fds()
        os.close(self._journal_fd)


class JournaledTransport(ServiceTransport):
    """A private pool with a state directory. It starts another controller when one dies."""

    is_private = True

    def __init__(
        self, directory: StateDirectory, settings: ControllerSettings, output: launch.Output
    ) -> None:
        owner = launch.make_private(settings)
        self._settings = settings
        self._deaths: deque[float] = deque(maxlen=_MAX_DEATHS)
        directory.prepare()
        self._process = start_controller(directory, settings, output)
        try:
            super().__init__(directory, directory.dial(), owner)
        except NoService:
            self._process.kill()
            how = show_returncode(self._process.wait())
            raise StateError(f"the pool's controller ended as it started, with {how}") from None
        self._output = output and (os.dup(output[0]), os.dup(output[1]))

    def reconnect(self, was_shutting_down: bool) -> bool:
        while not (was_shutting_down or self._abandoned.wait(0.002)) and self._directory_exists():
            returncode = self._process.poll()
            if returncode is None:
                if self._dial():
                    return True
                continue
            self._deaths.append(time.monotonic())
            if len(self._deaths) == _MAX_DEATHS and self._deaths[0] + _DEATHS_S > self._deaths[-1]:
                self._why = f"its controller keeps ending, with {show_returncode(returncode)}"
                return False
            if not self._restart():
                return False
        return False

    def _restart(self) -> bool:
        """Its jobs run on meanwhile, so it waits out a shortage."""
        for gap_s in shortage.gaps():
            try:
                self._process = start_controller(self._directory, self._settings, self._output)
                return True
            except (StateError, OSError) as error:
                if not shortage.is_shortage(error) or self._abandoned.wait(gap_s):
                    self._why = str(error)
                    break
        return False

    def abandon(self) -> None:
        super().abandon()
        self._process.kill()

    def wait_closed(self) -> str:
        if self._why:
            self._process.kill()
        returncode = self._process.wait()
        address = self._directory.address()
        if address and address.client == self._settings.client:
            setup = self._settings.setup
            name = (setup and setup.name) or rundir.node_name()
            agent, deadline = self._directory.local_agent(name), time.monotonic() + 2
            while agent and is_alive(agent) and time.monotonic() < deadline:
                send(agent, signal.SIGKILL)
                time.sleep(0.002)
            for path in [*self._directory.run_dirs(name), os.path.dirname(address.socket)]:
                rundir.clear_own(path)
        crashed = f"its controller ended, with {show_returncode(returncode)}"
        return self._why or (crashed if returncode else "")

    def close_fds(self) -> None:
        super().close_fds()
        for fd in self._output or ():
            os.close(fd)
