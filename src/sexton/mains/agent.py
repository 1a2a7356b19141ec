"""An agent with a process of its own: on its controller's machine, or joining over the network."""

import os
import resource
import shutil
import signal
import socket
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import NoReturn

import msgspec

from sexton.agent import recovery
from sexton.agent.agent import NodeAgent
from sexton.agent.reconnect import ControllerWatchdog, GiveUp, Reconnector
from sexton.agent.spool import Spool, SpoolError
from sexton.contain import rundir, shortage
from sexton.contain.process import Process, identify
from sexton.contain.startup import say, start_clean
from sexton.model.nodes import NodeSetup
from sexton.model.pilots import PilotStopMode
from sexton.model.time_limits import deadlines
from sexton.store.run_directory import RunDirectory
from sexton.store.state_dir import NoService, StateDirectory, StateError, default_home
from sexton.wire.connection import StreamOpener
from sexton.wire.loop import Loop, Timer, watch_process
from sexton.wire.stream import ByteStream

_CONNECT_TIMEOUT_S = 5.0


class _AgentProcess:
    def __init__(
        self,
        spool: Spool,
        service: str,
        setup: NodeSetup,
        blobs: str | None = None,
        captures: bool = True,
        pilot: int | None = None,
    ) -> None:
        """With no `blobs` to share with the controller, it is remote."""
        self.loop = Loop()
        self._spool = spool
        self._signalled = self._clean = False
        self.kill_wait_s: float | None = None  # from an engine's SIGTERM to its SIGKILL
        rundir.clear_abandoned()
        self.run_dir, _ = rundir.create()
        directory = RunDirectory(self.loop, self.run_dir)
        earlier = recovery.SpoolRecovery(spool, service, self.run_dir, setup)
        if remote := blobs is None:
            os.makedirs(f"{spool.directory}/blobs", 0o700, exist_ok=True)
        self.node = NodeAgent(
            self.loop, setup, earlier.agent, directory, blobs or f"{spool.directory}/blobs",
            on_left=self._on_left, spool=spool, earlier=earlier.records, replaces=earlier.replaces,
            remote=remote, captures=captures, pilot=pilot,
        )  # fmt: skip
        self.session = session = self.node.session
        self._leave: Callable[[PilotStopMode, str], None] = session.leave
        self._reconnector: Reconnector | None = None
        recovery.remove_unowned(spool.directory, set(session.held))
        session.recover(earlier.survivors)
        if earlier.survivors:
            earlier.watch_survivors(self.loop, partial(session.recover, ()))
        if remote:  # its spool may lie in /tmp too, as a pilot's does
            directory.on_check.append(partial(spool.restore, session.all_records))
        self.leave_on(signal.SIGTERM, signal.SIGINT)

    def leave_on(self, *signals: signal.Signals) -> None:
        self.node.interruptions.end_on(*signals)
        for signum in signals:
            self.loop.on_signal(signum, partial(self._on_signal, signum))

    def _on_signal(self, signum: signal.Signals) -> None:
        """Only Ctrl-C kills when repeated: engines send their SIGTERM more than once."""
        kill = partial(self._leave, "kill", "its pilot was killed")
        if signum == signal.SIGUSR2:
            kill()
            return
        force = signum == signal.SIGINT and self._signalled
        if self.kill_wait_s is not None and not self._signalled:
            Timer(self.loop).set(self.kill_wait_s / 2, kill)
        self._signalled = True
        self._leave("kill" if force else "cancel", f"its agent got {signum.name}")

    def join_allocation(
        self, name: str, limits_s: Iterable[float | None], margin_s: float | None = None
    ) -> None:
        """From now on, a signal is taken to be its engine's. Its pilot's agents share `name`."""
        self._leave = self.session.preempt
        self.node.interruptions.reason = "preempted"
        if known := [limit_s for limit_s in limits_s if limit_s is not None]:
            self.session.leave_by(deadlines(max(min(known), 0), margin_s))
        if "SLURM_JOB_ID" in os.environ and (slurm_name := os.environ.get("SLURMD_NODENAME")):
            self.node.confine_srun(f"sexton-{name}", slurm_name)
            self.loop.on_signal(signal.SIGTSTP, self._suspend)

    def heed_warnings(self) -> None:
        """SIGUSR2 comes just before a kill. SIGUSR1 is a warning, or comes before a suspension."""
        from sexton.engines import enclosing

        self.leave_on(signal.SIGUSR2)
        if enclosing.warns_with(signal.SIGUSR1):
            self.loop.on_signal(signal.SIGUSR1, self.node.mark_running)
        else:
            self.loop.on_signal(signal.SIGUSR1, lambda: None)

    def _suspend(self) -> None:
        """Slurm is stopping every process of the allocation, and counts that time against none."""
        self.loop.suspend()
        if self._reconnector:
            self._reconnector.rejoin("it was suspended")

    def _on_left(self, clean: bool) -> None:
        self._clean = clean
        self.loop.stop()

    def run(self, reconnector: Reconnector) -> NoReturn:
        self._reconnector = reconnector
        self.loop.run()
        reconnector.finish()
        recovery.remove_unowned(self._spool.directory, set(self.session.held))
        if self._clean:
            shutil.rmtree(self.run_dir, ignore_errors=True)
            if self.node.config.remote and not self.session.held:
                recovery.remove(self._spool.directory)
        os._exit(2 if reconnector.gave_up else 0 if self._clean else rundir.STUCK_STATUS)


def local(
    path: str, name: str, setup: bytes, client: tuple[int, int] | None, open_files: int = 0
) -> NoReturn:
    """With no setup, it only cleans up after the last agent of that name.

    `open_files` is the limit that the controller was started with, which jobs are to get.
    """
    if open_files:
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(open_files, most), most))
    start_clean([])
    directory = StateDirectory(path)
    given: NodeSetup | None = msgspec.json.decode(setup, type=NodeSetup | None)
    try:
        spool = Spool(f"{directory.spools}/{name}", wait_s=5)
        chosen = given or (spool.earlier.setup if spool.earlier else NodeSetup())
        chosen.name = name
        agent = _AgentProcess(spool, "local", chosen, directory.blobs, captures=client is None)
    except (SpoolError, OSError) as error:
        say(str(error))
        os._exit(2)
    agent.loop.on_signal(signal.SIGHUP, lambda: None)
    if client:
        watch_process(
            agent.loop, Process(*client), lambda: agent.session.leave("cancel", "its pool died")
        )

    def connect() -> StreamOpener:
        try:
            address = directory.address()
            if not os.path.exists(f"{spool.directory}/lock"):
                raise GiveUp(f"the state directory {path} was removed")
            if address and address.machine != rundir.machine() and agent.session.has_joined:
                raise GiveUp(f"the service has moved to {address.machine[0]}")
            return partial(ByteStream, agent.loop, shortage.retry(directory.dial))
        except (NoService, StateError) as error:
            raise OSError(str(error)) from None

    leave_why = "its agent died; `sexton up` starts another" if given is None else None
    agent.run(Reconnector(agent.node, connect, leave_why))


def remote(access_path: str, setup: NodeSetup, spool_path: str | None) -> NoReturn:
    """Raises ValueError."""
    from sexton.engines import enclosing
    from sexton.wire import tls

    enclosing.complete(setup)
    left_s = enclosing.left_s()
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
        agent = _AgentProcess(Spool(spool_path, wait_s=1), access.service, setup)
    except (SpoolError, OSError) as error:
        raise ValueError(str(error)) from None
    try:
        trusted = access.controller_certificate
        context = tls.context(access.agent, trusted, server=False, private_directory=agent.run_dir)
    except (OSError, ValueError) as error:
        shutil.rmtree(agent.run_dir)
        raise ValueError(f"the keys in {access_path} are damaged: {error}") from None
    if under_nohup:
        agent.loop.on_signal(signal.SIGHUP, lambda: None)
    else:
        agent.leave_on(signal.SIGHUP)
    agent.kill_wait_s = enclosing.kill_wait_s()
    if left_s is not None or agent.kill_wait_s is not None:
        agent.join_allocation(access.service, [left_s])
        agent.heed_warnings()

    def connect() -> StreamOpener:
        """The file is read again, as the next controller may listen elsewhere."""
        nonlocal access
        with suppress(ValueError):
            newer = tls.read_access(access_path)
            if newer.service == access.service and newer != access:
                access = newer
        return partial(tls.TlsStream, agent.loop, _connect(access.hosts, access.port), context)

    agent.run(Reconnector(agent.node, connect))


def _connect(hosts: list[str], port: int) -> socket.socket:
    """The host that answers is tried first from then on."""
    causes: dict[str, Exception] = {}
    for host in list(hosts):
        try:
            sock = shortage.retry(socket.create_connection, (host, port), _CONNECT_TIMEOUT_S)
        except (OSError, UnicodeError) as error:
            causes[host] = error
        else:
            hosts.insert(0, hosts.pop(hosts.index(host)))
            return sock
    first = causes[hosts[0]]
    kind = ConnectionRefusedError if isinstance(first, ConnectionRefusedError) else OSError
    cause = getattr(first, "strerror", None) or first
    raise kind(f"cannot reach {' or '.join(hosts)}, port {port}: {cause}")


def pilot(home: str, rank: int, cleans_up: bool, guard_pid: int) -> NoReturn:
    """One node of a pilot. If it `cleans_up`, it only does that after the last agent."""
    from sexton.engines import enclosing
    from sexton.wire import tls
    from sexton.wire.ticket import PilotConfig

    guard = identify(guard_pid)
    start_clean([])
    with open(f"{home}/ticket", "rb") as file:
        config = msgspec.json.decode(file.read(), type=PilotConfig)
    setup, access = config.setup, config.access
    setup.name = f"{rundir.node_name()[:80]}.p{config.pilot}" + (f".{rank}" if rank else "")
    enclosing.complete(setup)
    left_s = enclosing.left_s()
    agent = _AgentProcess(Spool(f"{home}/spool", 1), access.service, setup, pilot=config.pilot)
    agent.join_allocation(
        f"{access.service}-{config.pilot}", [left_s, config.time_s], config.margin_s
    )
    agent.leave_on(signal.SIGHUP)
    agent.heed_warnings()
    # The engine takes the guard's end for the node's, so no job may go on to use its grace.
    watch_process(agent.loop, guard, lambda: agent.session.leave("kill", "its guard died"))
    trusted = access.controller_certificate
    context = tls.context(access.agent, trusted, server=False, private_directory=home)

    def connect() -> StreamOpener:
        return partial(tls.TlsStream, agent.loop, _connect(access.hosts, access.port), context)

    reconnector = Reconnector(agent.node, connect, "its agent died" if cleans_up else None)
    ControllerWatchdog(reconnector, config.lease_s, config.closed_s)
    agent.run(reconnector)
