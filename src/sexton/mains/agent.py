"""An agent with a process of its own: on its controller's machine, or joining over the network."""

import os
import shutil
import signal
import socket
from collections.abc import Callable
from functools import partial
from typing import NoReturn

import msgspec

from sexton.agent import recovery
from sexton.agent.agent import NodeAgent
from sexton.agent.reconnect import (
    ControllerWatchdog,
    GiveUp,
    Opener,
    Reconnector,
)
from sexton.agent.session import Session
from sexton.agent.spool import Spool, SpoolError
from sexton.contain import rundir
from sexton.contain.process import Process, identify
from sexton.contain.startup import say, start_clean
from sexton.engines import slurm_node
from sexton.model.nodes import NodeSetup
from sexton.model.pilots import margin_s
from sexton.store.state_dir import NoService, StateDirectory, StateError, default_home
from sexton.wire.loop import Loop, Timer
from sexton.wire.process_watch import watch
from sexton.wire.stream import ByteStream

_CONNECT_S = 5.0


class _Agent:
    def __init__(
        self,
        spool: Spool,
        service: str,
        setup: NodeSetup,
        blobs: str | None,
        captures: bool,
        pilot: int | None = None,
    ) -> None:
        """With no `blobs` to share with the controller, it is remote."""
        self.loop = Loop()
        self.status = 0
        self._spool = spool
        self._remote = blobs is None
        rundir.clear_abandoned()
        self.directory, _ = rundir.create()
        succession = recovery.SpoolRecovery(spool, service, self.directory, setup)
        if blobs is None:
            blobs = f"{spool.directory}/blobs"
            os.makedirs(blobs, 0o700, exist_ok=True)
        self.node = NodeAgent(
            self.loop, setup, succession.agent, self.directory, blobs, spool=spool,
            earlier=succession.records, remote=self._remote, captures=captures, pilot=pilot,
        )  # fmt: skip
        self.session = session = self.node.session
        session.replaces, session.on_left = succession.replaces, self._on_left
        recovery.tidy(spool.directory, set(session.held))
        session.recover(succession.survivors)
        if succession.survivors:
            self.loop.in_thread(succession.wait_for_survivors, session.recover)
        self._signalled = False
        self._kill_wait_s: float | None = None
        self.leave_on(signal.SIGTERM, signal.SIGINT)

    def leave_on(self, *signals: signal.Signals) -> None:
        self.node.interruptions.end_on(*signals)
        for signum in signals:
            self.loop.on_signal(signum, partial(self._on_signal, signum))

    def _on_signal(self, signum: signal.Signals) -> None:
        """Only Ctrl-C kills when repeated: engines send their SIGTERM more than once."""
        if signum == signal.SIGUSR2:
            self.force()
            return
        force = signum == signal.SIGINT and self._signalled
        if self._kill_wait_s is not None and not self._signalled:
            Timer(self.loop).set(self._kill_wait_s / 2, self.force)
        self._signalled = True
        self.session.leave("kill" if force else "cancel", f"its agent got {signum.name}")

    def mind_allocation(self, left_s: float | None, kill_wait_s: float | None) -> None:
        self._kill_wait_s = kill_wait_s
        if left_s is not None:
            end_in_time(self.loop, self.session, max(left_s, 0))

    def force(self) -> None:
        self.session.leave("kill", "its pilot was killed")

    def _on_left(self, clean: bool) -> None:
        self._clean = clean
        self.loop.stop()

    def run(self, reach: Callable[[], Opener], longest_pause_s: float) -> NoReturn:
        dialer = Reconnector(self.loop, self.node, reach, longest_pause_s, quiet=not self._remote)
        self.loop.run()
        dialer.finish()
        recovery.tidy(self._spool.directory, set(self.session.held))
        if self._clean:
            shutil.rmtree(self.directory, ignore_errors=True)
            if self._remote and not self.session.held:
                recovery.remove(self._spool.directory)
        os._exit(2 if dialer.gave_up else 0 if self._clean else rundir.STUCK_STATUS)


def local(path: str, name: str, setup: bytes, client: tuple[int, int] | None) -> NoReturn:
    """With no setup, it only settles what the last agent of that name left."""
    start_clean([])
    directory = StateDirectory(path)
    given: NodeSetup | None = msgspec.json.decode(setup, type=NodeSetup | None)
    try:
        spool = Spool(f"{directory.spools}/{name}", wait_s=5)
        chosen = given or (spool.earlier.setup if spool.earlier else NodeSetup())
        chosen.name = name
        agent = _Agent(spool, "local", chosen, directory.blobs, captures=client is None)
    except (SpoolError, OSError) as error:
        say(str(error))
        os._exit(2)
    agent.loop.on_signal(signal.SIGHUP, lambda: None)
    if client:
        watch(agent.loop, Process(*client), lambda: agent.session.leave("cancel", "its pool died"))
    if given is None:
        agent.session.after_joining = lambda: agent.session.leave("drain", _DIED, orderly=False)

    def reach() -> Opener:
        try:
            address = directory.address()
            if not os.path.exists(f"{spool.directory}/lock"):
                raise GiveUp(f"the state directory {path} was removed")
            if address and address.machine != rundir.machine() and agent.session.has_joined:
                raise GiveUp(f"the service has moved to {address.machine[0]}")
            return partial(ByteStream, agent.loop, directory.dial())
        except (NoService, StateError) as error:
            raise OSError(str(error)) from None

    agent.run(reach, 0.2)


_DIED = "its agent died; `sexton up` starts another"


def remote(access_path: str, setup: NodeSetup, spool_path: str | None) -> NoReturn:
    """Raises ValueError."""
    from sexton.wire import tls

    slurm_node.complete(setup)
    left_s = slurm_node.left_s()
    access_path = os.path.abspath(access_path)
    access = tls.read_access(access_path)
    setup.name = setup.name or rundir.node_name()
    spool_path = spool_path or f"{default_home()}/spools/{access.service}-{setup.name}"
    spool_path = os.path.abspath(spool_path)
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    start_clean([])
    for signum in (signal.SIGTTOU, signal.SIGTTIN):
        signal.signal(signum, lambda *_: None)
    try:
        agent = _Agent(Spool(spool_path, wait_s=1), access.service, setup, None, captures=True)
    except (SpoolError, OSError) as error:
        raise ValueError(str(error)) from None
    try:
        context = tls.context(
            access.agent, access.controller_certificate, server=False,
            private_directory=agent.directory,
        )  # fmt: skip
    except (OSError, ValueError) as error:
        shutil.rmtree(agent.directory)
        raise ValueError(f"the keys in {access_path} are damaged: {error}") from None
    if under_nohup:
        agent.loop.on_signal(signal.SIGHUP, lambda: None)
    else:
        agent.leave_on(signal.SIGHUP)
    agent.mind_allocation(left_s, slurm_node.kill_wait_s())
    hosts = access.hosts

    def reach() -> Opener:
        """The file is read again, as the next controller may listen elsewhere."""
        nonlocal access, hosts
        try:
            newer = tls.read_access(access_path)
            if newer.service == access.service and newer != access:
                access, hosts = newer, newer.hosts
        except ValueError:
            pass
        return partial(tls.TlsStream, agent.loop, _connect(hosts, access.port), context)

    agent.run(reach, 5.0)


def _connect(hosts: list[str], port: int) -> socket.socket:
    """The host that answers is tried first from then on."""
    causes: dict[str, Exception] = {}
    for host in list(hosts):
        try:
            sock = socket.create_connection((host, port), _CONNECT_S)
        except (OSError, UnicodeError) as error:
            causes[host] = error
        else:
            hosts.insert(0, hosts.pop(hosts.index(host)))
            return sock
    first = causes[hosts[0]]
    kind = ConnectionRefusedError if isinstance(first, ConnectionRefusedError) else OSError
    cause = getattr(first, "strerror", None) or first
    raise kind(f"cannot reach {' or '.join(hosts)}, port {port}: {cause}")


def pilot(home: str, rank: int, salvaging: bool, guard: int) -> NoReturn:
    """One node of a pilot. When `salvaging`, it only settles what the last agent left."""
    from sexton.wire import tls
    from sexton.wire.pilot_config import PilotConfig

    guardian = identify(guard)
    start_clean([])
    with open(f"{home}/ticket", "rb") as file:
        ticket = msgspec.json.decode(file.read(), type=PilotConfig)
    setup, access = ticket.setup, ticket.access
    setup.name = f"{rundir.node_name()[:80]}.p{ticket.pilot}" + (f".{rank}" if rank else "")
    slurm_node.complete(setup)
    limits = [each for each in (slurm_node.left_s(), ticket.time_s) if each is not None]
    agent = _Agent(Spool(f"{home}/spool", 1), access.service, setup, None, True, ticket.pilot)
    loop, session = agent.loop, agent.session
    agent.mind_allocation(min(limits, default=None), None)
    agent.leave_on(signal.SIGHUP, signal.SIGUSR2)
    if slurm_node.warns_with(signal.SIGUSR1):  # it leaves on any other that it withstands
        loop.on_signal(signal.SIGUSR1, agent.node.interruptions.mark_running)
    else:
        loop.on_signal(signal.SIGUSR1, lambda: None)
    # The engine takes the guard's end for the node's, so no job may go on to use its grace.
    watch(loop, guardian, lambda: session.leave("kill", "its guard died"))
    if salvaging:
        session.after_joining = lambda: session.leave("drain", "its agent died", orderly=False)
    trusted = access.controller_certificate
    context = tls.context(access.agent, trusted, server=False, private_directory=home)
    closed = False

    def reach() -> Opener:
        nonlocal closed
        try:
            sock, closed = _connect(access.hosts, access.port), False
        except OSError as error:
            closed = isinstance(error, ConnectionRefusedError)
            raise
        return partial(tls.TlsStream, loop, sock, context)

    ControllerWatchdog(loop, session, ticket.lease_s, ticket.closed_s, lambda: closed)
    agent.run(reach, 5.0)


def end_in_time(loop: Loop, session: Session, left_s: float) -> None:
    """Jobs get the first part of the margin as their grace, and their reports the rest."""
    margin = margin_s(left_s)
    session.ends_at = loop.time() + left_s - margin
    leave = partial(session.leave, why="its time limit is near", is_time_up=True)
    Timer(loop).set(left_s - margin, partial(leave, "cancel"))
    Timer(loop).set(left_s - margin / 3, partial(leave, "kill"))
