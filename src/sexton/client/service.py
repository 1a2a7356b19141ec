"""Brings a service up and down."""

import math
import os
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NoReturn

import msgspec

from sexton.client.blocking import BlockingClient, OtherProtocol
from sexton.client.transports import base, launch, service
from sexton.client.transports.endpoint import Endpoint
from sexton.contain import rundir, shortage
from sexton.contain.process import Process, identify, is_alive, send
from sexton.model.nodes import ControllerSettings
from sexton.protocol.client import Down, EnsureAgent
from sexton.store.state_dir import InUse, NoService, OutOfReach, StateDirectory, StateError
from sexton.wire import frames, greetings

_TRIES = 5
_MAX_LOG = 10 << 20
# A controller that has not ended this long after it was to kill its jobs is frozen.
_FROZEN_S = 30.0
# No protocol may change these messages. They are spelt out here, apart from the structs, so that a
# change to those fails a test.
_HELLO, _REQUEST, _DOWN, _SHUTTING_DOWN = 5, 7, 12, 17


def last_settings(directory: StateDirectory) -> ControllerSettings | None:
    """Of a service that runs, or that died without a `down`."""
    return directory.read("service.json", ControllerSettings)


def _start(
    directory: StateDirectory, settings: ControllerSettings, *, closing: float = 0
) -> Process:
    with suppress(OSError):
        if os.path.getsize(directory.log) > _MAX_LOG:
            os.replace(directory.log, f"{directory.log}.1")
    log = os.open(directory.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    try:
        with shortage.naming_the_limit("the controller cannot start"):
            process = service.start_controller(directory, settings, (log, log), closing=closing)
        process.returncode = 0  # it is not ours to wait for
        return identify(process.pid)
    finally:
        os.close(log)


def _connect_or_start(
    directory: StateDirectory, settings: ControllerSettings, *, closing: float = 0
) -> BlockingClient:
    """Of two that start a controller at once, one loses and finds the other's."""
    for _ in range(_TRIES):
        try:
            return BlockingClient(directory)
        except OutOfReach:
            raise
        except NoService:
            pass
        try:
            started = _start(directory, settings, closing=closing)
        except InUse:
            with suppress(NoService):
                return BlockingClient(directory)
            raise
        if closing and directory.address() is None:
            _wait_for_exit([started], time.monotonic() + _FROZEN_S)
            break
    raise NoService(f"the controller does not start: {directory.log_tail()}")


def _refuse_private(directory: StateDirectory) -> None:
    address = directory.address()
    here = address and address.machine == rundir.machine()
    if address and here and address.client and is_alive(Process(*address.client)):
        user = f"the pool of pid {address.client[0]}"
        raise StateError(f"the state directory {directory.path} is in use by {user}")


def up(directory: StateDirectory, settings: ControllerSettings) -> dict[str, Any]:
    """Starts what is missing, and returns the service's status."""
    launch.check_containment(settings.setup)
    directory.prepare()
    _refuse_private(directory)
    for tries_left in reversed(range(_TRIES)):
        client = _connect_or_start(directory, settings)
        try:
            status: dict[str, Any] | None = client.ask(EnsureAgent(settings.setup), once=True)
        except StateError:
            if not tries_left or _is_running(directory):
                raise
            continue
        if status:
            return status
        _wait_until_down(client)  # it was going down
    raise StateError("the service keeps going down")


def _is_running(directory: StateDirectory) -> bool:
    with suppress(NoService):
        Endpoint(directory).dial().close()
        return True
    return False


def up_in_foreground(
    directory: StateDirectory, settings: ControllerSettings, as_json: bool
) -> NoReturn:
    launch.check_containment(settings.setup)
    directory.prepare()
    if Endpoint(directory).runs_elsewhere() and (address := directory.address()):
        user = f"a service on {address.machine[0]}"
        raise InUse(f"the state directory {directory.path} is in use by {user}")
    argv = service.controller_argv(directory.path, settings, None, closing=0, as_json=as_json)
    sys.stdout.flush()
    os.execv(argv[0], argv)


def _wait_until_down(client: BlockingClient) -> None:
    address = client.endpoint.address()
    client.wait_for_end()
    if address and address.machine == rundir.machine() and client.unfinished is not None:
        _wait_for_exit([Process(address.pid, address.start)], math.inf)


def down(endpoint: Endpoint, timeout_s: float) -> str:
    """Returns what may still be running."""
    if endpoint.directory is None or endpoint.runs_elsewhere():
        return _down_elsewhere(endpoint, timeout_s)
    return _down_here(endpoint.directory, timeout_s)


def _down_elsewhere(endpoint: Endpoint, timeout_s: float) -> str:
    """No process there can be seen or signalled, so only the controller's own word counts."""
    client = BlockingClient(endpoint, timeout_s + 2 * _FROZEN_S)
    try:
        while client.unfinished is None:  # asking again finds the controller after a break
            client.ask(Down(timeout_s))
            client.wait_for_end()
    except (TimeoutError, NoService) as error:
        if client.unfinished is None and not endpoint.was_taken_down():
            cause = error if isinstance(error, NoService) else "run `sexton down` on its machine"
            raise StateError(f"{endpoint.title} has not said that it is down: {cause}") from None
    finally:
        client.close()
    deadline = time.monotonic() + _FROZEN_S
    while (directory := endpoint.directory) and time.monotonic() < deadline:
        if directory.address() or not directory.is_held():  # with an address, it is the next one
            break
        time.sleep(0.02)
    return client.unfinished or ""


def _down_here(directory: StateDirectory, timeout_s: float) -> str:
    """A controller that died is restarted, to end the rest."""
    _refuse_private(directory)
    deadline = time.monotonic() + timeout_s
    client, was_up = None, directory.address() is not None
    for _ in range(_TRIES):
        _end_if_out_of_reach(directory, deadline)
        try:
            settings = last_settings(directory)
        except StateError:
            if not directory.has("service.json"):
                raise
            settings = ControllerSettings()  # damaged, and an end needs none of them
        try:
            closing = max(1, deadline - time.monotonic())
            if settings:
                client = _connect_or_start(directory, settings, closing=closing)
            else:
                client = BlockingClient(directory)
        except NoService:
            if (settings or client or was_up) and directory.address() is None:
                return ""
            raise
        except InUse:
            raise
        except StateError:
            _end_agents(directory, deadline)
            raise
        except OSError as error:
            if not (shortage.is_shortage(error) and _end_agents(directory, deadline)):
                raise
            continue  # their end has made room
        address = directory.address()
        here = address and address.machine == rundir.machine()
        controller = [Process(address.pid, address.start)] if address and here else []
        client.deadline = max(deadline, time.monotonic()) + _FROZEN_S
        _send(controller, signal.SIGCONT)
        try:
            unfinished = _ask_down(client, directory, controller, deadline)
        except TimeoutError:
            unfinished = client.unfinished
            _send(controller, signal.SIGKILL)
            _wait_for_exit(controller, time.monotonic() + _FROZEN_S)
        if unfinished is not None:
            _wait_for_exit(controller, time.monotonic() + _FROZEN_S)
            _wait_for_lock(directory)
            return unfinished
    raise StateError(f"the controller keeps dying: {directory.log_tail()}")


def _end_if_out_of_reach(directory: StateDirectory, deadline: float) -> None:
    """Its socket is gone, and it cannot make another, or is of a version that does not."""
    address = directory.address()
    if address and address.runs_here() and not os.path.exists(address.socket):
        controller = [Process(address.pid, address.start)]
        _send(controller, signal.SIGCONT)
        if not _is_running(directory):
            _end_by_signals(controller, deadline)


def _ask_down(
    client: BlockingClient, directory: StateDirectory, controller: list[Process], deadline: float
) -> str | None:
    """Returns what may still be running, or None if the controller ended without saying."""
    try:
        client.ask(Down(max(0, deadline - time.monotonic())), once=True)
        _wait_until_down(client)
    except OtherProtocol as other:
        client.close()
        left_s = max(0, deadline - time.monotonic())
        unfinished = _ask_down_in(other.protocol, directory, left_s)
        if unfinished is None:  # if it lives, it did not understand
            _end_by_signals(controller, deadline)
        return unfinished
    except StateError:
        pass
    return client.unfinished


def _ask_down_in(protocol: int, directory: StateDirectory, timeout_s: float) -> str | None:
    """As `_ask_down`, for a controller of another protocol. Raises TimeoutError if frozen."""
    deadline = time.monotonic() + timeout_s + _FROZEN_S
    hello = [_HELLO, base.new_owner(), 0, None]
    body = msgspec.msgpack.encode([hello, [_REQUEST, 1, [_DOWN, float(timeout_s)]]])
    greeting = f"sexton {protocol} {greetings.VERSION} client\n".encode()
    unfinished = None
    with suppress(NoService, ConnectionError, frames.BadFrame), directory.dial() as sock:
        base.send_all(sock, greeting + len(body).to_bytes(4) + body)
        for message in _messages(sock, deadline):
            match message:
                case [tag, str(text), *_] if tag == _SHUTTING_DOWN:
                    unfinished = text
    return unfinished


def _messages(sock: socket.socket, deadline: float) -> Iterator[Any]:
    decoder, buffer, greeted = frames.Decoder[Any](Any), bytearray(), False
    while True:
        sock.settimeout(max(0.2, deadline - time.monotonic()))
        if not (data := sock.recv(1 << 16)):
            return
        buffer += data
        if not greeted and (end := buffer.find(b"\n")) >= 0:
            del buffer[: end + 1]
            greeted = True
        if greeted:
            yield from decoder.take(buffer)


def _end_by_signals(processes: list[Process], deadline: float) -> None:
    """To a controller or an agent, SIGTERM means cancel, and SIGINT after it means kill."""
    _send(processes, signal.SIGTERM)
    _wait_for_exit(processes, max(deadline, time.monotonic() + 0.1))
    for signum in (signal.SIGINT, signal.SIGKILL):
        _send(processes, signum)
        _wait_for_exit(processes, time.monotonic() + _FROZEN_S)


def _send(processes: list[Process], signum: int) -> None:
    for process in processes:
        send(process, signum)


def _wait_for_exit(processes: list[Process], deadline: float) -> None:
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.002)


def _end_agents(directory: StateDirectory, deadline: float) -> bool:
    """No controller can start, but what runs on this machine can be ended without one.

    Returns whether there was any agent.
    """
    names = directory.local_names()
    agents = list(filter(None, map(directory.local_agent, names)))
    _send(agents, signal.SIGCONT)
    _end_by_signals(agents, deadline)
    for name in names:
        for path in directory.run_dirs(name):
            rundir.clear_own(path)
    return bool(agents)


def _wait_for_lock(directory: StateDirectory) -> None:
    while (address := directory.address()) and address.runs_here():
        time.sleep(0.002)
