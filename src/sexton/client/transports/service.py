"""What a link connects to in a state directory: a service, or a private pool that is restarted."""

import os
import signal
import socket
import subprocess
import threading
import time
from collections import deque
from contextlib import suppress

import msgspec

from sexton.client.transports import private as stack
from sexton.contain import rundir, spawn
from sexton.contain.process import Process, is_alive, send
from sexton.model.nodes import ControllerSettings
from sexton.model.units import show_returncode
from sexton.store.state_dir import IN_USE, InUse, NoService, StateDirectory, StateError

_MAX_PAUSE_S = 0.25
# A controller that dies this often will not get better.
_MAX_DEATHS = 20
_DEATHS_S = 10.0


def controller_argv(
    directory: StateDirectory,
    settings: ControllerSettings,
    verdict: int | None,
    closing: float = 0,
    as_json: bool = False,
) -> list[str]:
    encoded = msgspec.json.encode(settings)
    return spawn.argv(spawn.CONTROLLER, directory.path, encoded, verdict, closing, as_json)


def start_controller(
    directory: StateDirectory,
    settings: ControllerSettings,
    output: tuple[int, int] | None,
    *,
    closing: float = 0,
) -> subprocess.Popen[bytes]:
    """Returns once it listens, or has died without a word. Raises StateError.

    With `closing`, it is started only to go down, and may take that many seconds.
    """
    ours, theirs = map(stack.above_stdio, os.pipe())
    with open(ours, "rb") as verdict:
        try:
            call = controller_argv(directory, settings, theirs, closing)
            process = stack.start(call, [theirs], output)
        finally:
            os.close(theirs)
        complaint = verdict.read().decode()
    if complaint:
        raise (InUse if process.wait() == IN_USE else StateError)(complaint)
    return process


class ServiceTransport:
    durable = True
    private = False

    def __init__(self, directory: StateDirectory) -> None:
        self.owner = stack.new_owner()
        self._connect(directory)

    def _connect(self, directory: StateDirectory) -> None:
        self.directory = directory
        self.blobs, self.incoming = directory.blobs, directory.incoming
        self._abandoned = threading.Event()
        self._why = ""
        self.socket = stack.blocking_socket(directory.dial().detach())
        # While it is open, its number cannot pass to a new directory of the same name.
        self._anchor = stack.above_stdio(os.open(self.blobs, os.O_RDONLY))

    def _dial(self) -> bool:
        with suppress(StateError):
            self.socket = stack.blocking_socket(self.directory.dial().detach())
            if self._abandoned.is_set():
                self.abandon()
            return True
        return False

    def _is_there(self) -> bool:
        with suppress(OSError):
            if os.path.samestat(os.stat(self.blobs), os.fstat(self._anchor)):
                return True
        self._why = f"its state directory {self.directory.path} was removed"
        return False

    def reconnect(self, was_dismissed: bool) -> bool:
        pause_s = 0.01
        while not self._abandoned.wait(pause_s) and self._is_there():
            if self._dial():
                return True
            pause_s = min(2 * pause_s, _MAX_PAUSE_S)
        return False

    def abandon(self) -> None:
        self._abandoned.set()
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def bury(self) -> str:
        return self._why

    def disown(self) -> None:
        self.socket.close()
        os.close(self._anchor)


class JournaledTransport(ServiceTransport):
    private = True

    def __init__(
        self,
        directory: StateDirectory,
        settings: ControllerSettings,
        output: tuple[int, int] | None = None,
    ) -> None:
        self.owner = stack.make_private(settings)
        self._settings = settings
        self._deaths: deque[float] = deque(maxlen=_MAX_DEATHS)
        directory.prepare()
        self._process = start_controller(directory, settings, output)
        try:
            self._connect(directory)
        except NoService:
            self._process.kill()
            how = show_returncode(self._process.wait())
            raise StateError(f"the pool's controller ended as it started, with {how}") from None
        self._output = output and (os.dup(output[0]), os.dup(output[1]))

    def reconnect(self, was_dismissed: bool) -> bool:
        while not (was_dismissed or self._abandoned.wait(0.002)) and self._is_there():
            returncode = self._process.poll()
            if returncode is None:
                if self._dial():
                    return True
                continue
            self._deaths.append(time.monotonic())
            if len(self._deaths) == _MAX_DEATHS and self._deaths[0] + _DEATHS_S > self._deaths[-1]:
                self._why = f"its controller keeps ending, with {show_returncode(returncode)}"
                return False
            try:
                self._process = start_controller(self.directory, self._settings, self._output)
            except (StateError, OSError) as error:
                self._why = str(error)
                return False
        return False

    def abandon(self) -> None:
        super().abandon()
        self._process.kill()

    def bury(self) -> str:
        if self._why:
            self._process.kill()
        returncode = self._process.wait()
        address = self.directory.address()
        if address and address.client == self._settings.client:
            setup = self._settings.setup
            name = (setup and setup.name) or rundir.node_name()
            self._end(self.directory.local_agent(name))
            for path in [*self.directory.instances(name), os.path.dirname(address.socket)]:
                rundir.clear_own(path)
        crashed = f"its controller ended, with {show_returncode(returncode)}"
        return self._why or (crashed if returncode else "")

    @staticmethod
    def _end(agent: Process | None) -> None:
        deadline = time.monotonic() + 2
        while agent and is_alive(agent) and time.monotonic() < deadline:
            send(agent, signal.SIGKILL)
            time.sleep(0.002)

    def disown(self) -> None:
        super().disown()
        for fd in self._output or ():
            os.close(fd)
