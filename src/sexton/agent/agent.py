"""Puts an agent together, and answers the controller's requests that are not about attempts.

An attempt goes down through Session, AttemptRunner, ScratchRunner and SlotPool. Reports come back
the same way, but pass through Interruptions as they leave the SlotPool.
"""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec import structs

from sexton.agent import diagnostics, forkservers, interruptions, keeper_handle, scratch, server
from sexton.agent.attempts import AttemptRunner
from sexton.agent.launches import Launches
from sexton.agent.mpi.files import LauncherFiles
from sexton.agent.mpi.variables import MpiVariables
from sexton.agent.pinning import Cores
from sexton.agent.session import Session
from sexton.agent.slots.pool import SlotPool
from sexton.agent.spool import Spool, SpoolRecord
from sexton.contain import capacity, rundir
from sexton.contain.containment import MARK_PREFIX, containment
from sexton.contain.process import Process, identify, send
from sexton.model.jobs import UNIT, Context, Outcome, Value
from sexton.model.nodes import AgentId, NodeInfo, NodeSetup
from sexton.protocol import agent as ap
from sexton.store.run_directory import RunDirectory
from sexton.store.transfer import Fetcher, NodeCache, read_piece, read_values, start_of_last
from sexton.wire.connection import Peer
from sexton.wire.loop import Callback, Loop

_MAX_BACKLOG_BYTES = 256 << 20


def this_agent(spool: str) -> AgentId:
    host, boot, namespace = rundir.machine()
    return AgentId(spool, *identify(os.getpid()), (host, boot, namespace))


def _devices(given: tuple[str, ...] | int | None) -> tuple[str, ...]:
    if isinstance(given, tuple):
        return given
    found = () if given == 0 else capacity.gpus()
    if given is None or given <= len(found):
        return found[:given]
    return tuple(map(str, range(given)))


class NodeAgent:
    def __init__(
        self,
        loop: Loop,
        setup: NodeSetup,
        agent: AgentId,
        directory: RunDirectory,
        blobs: str,
        *,
        on_left: Callable[[bool], None],
        spool: Spool | None = None,
        earlier: list[SpoolRecord] | None = None,
        replaces: str | None = None,
        remote: bool = False,
        captures: bool = False,
        pilot: int | None = None,
    ) -> None:
        """`captures`: what functions print is kept with their results, and not passed through."""
        self.on_left = on_left
        devices, run_dir = _devices(setup.gpus), directory.path
        self._containment = containment(setup.containment)
        cores = Cores()
        self.info = info = NodeInfo(
            setup.name or rundir.node_name(),
            agent,
            capacity.cpus() * UNIT if setup.cpus is None else setup.cpus,
            len(devices),
            {"memory": setup.memory or capacity.memory(), **dict(setup.resources)},
            "{}.{}".format(*sys.version_info),
            self._containment.name,
            bool(setup.prolog or setup.housekeeping),
            pilot,
            cores.count,
            cores.threads,
        )
        servers = forkservers.ForkServers(loop, run_dir, blobs, self._containment)
        self.spare, self.adopt = servers.spare, servers.adopt
        logs = (spool.directory if spool else run_dir) if captures else None
        mpi = MpiVariables(LauncherFiles(directory), run_dir)
        self.config = keeper_handle.NodeConfig(
            loop,
            servers,
            info.name,
            directory,
            blobs,
            devices,
            remote,
            bool(spool),
            logs,
            mpi,
            cores,
        )
        self._progress: dict[int, ap.Progress] = {}
        self._fetcher = Fetcher(loop, blobs)
        self._cache = cache = NodeCache(self._fetcher, blobs) if remote else None
        env = {k: v for k, v in os.environb.items() if not k.startswith(MARK_PREFIX.encode())}
        hook_context = Context(0, setup.cwd, env, b"", [], [], [])

        self._slots = SlotPool(self.config, info.cpus, self)
        runner = scratch.ScratchRunner(self._slots, lambda report: self._attempts.on_report(report))
        make_attempts = partial(AttemptRunner, runner, cache, setup, hook_context)
        self.session: Session = Session(
            loop, info, spool, earlier or [], replaces, make_attempts, self
        )
        self._attempts: AttemptRunner = self.session.attempts
        self._socket = server.AgentSocket(self._slots, self.session)

        self._launches = Launches(self._slots, self.session)
        shares = interruptions.REMOTE if remote else interruptions.LOCAL
        if info.hooks:
            shares = shares._replace(command=shares.alone, call=shares.alone)
        send, close_lane = self.session.send, self.session.close_lane
        self.interruptions = interruptions.Interruptions(
            loop, self._attempts.running, runner.on_report, send, close_lane, shares
        )
        self.on_report, self.on_split = self.interruptions.report, self.session.on_split
        self.on_keeper_signalled = self.interruptions.warn
        if "SLURM_JOB_ID" in os.environ:
            self.interruptions.expect_slurm()

    def confine_srun(self, name: str, slurm_name: str) -> None:
        """For a node of a Slurm allocation, before it connects. Its pilot's agents share `name`."""
        from sexton.agent.steps import StepTasks

        if StepTasks(self._slots, self.session, self._containment).listen(name, slurm_name):
            self.config.mpi.slurm, self.info.slurm_name = (slurm_name, name), slurm_name

    def mark_running(self) -> None:
        """The jobs that run were signalled that time is short."""
        for slot in list(self._slots.all):
            slot.report_start()
        self.interruptions.mark_running()

    def connect(self, peer: Peer, on_silence: Callback | None = None) -> None:
        self.session.connect(peer, on_silence)
        self._fetcher.connect(peer)
        for progress in self._progress.values():
            self.session.send(progress)

    def disconnect(self) -> None:
        self.session.disconnect()
        self._fetcher.connect(None)
        self._socket.disconnect()

    def on_fetched(self, outcome: Outcome) -> None:
        if self._cache and type(outcome.value) is tuple and outcome.reason is None:
            self._cache.keep(outcome.value)
            outcome = structs.replace(outcome, value=None)
        self._slots.discard(outcome)

    def on_relay(self, message: ap.Relayed) -> None:
        """Output that is dropped here still comes when its job ends."""
        peer = self.session.peer
        if peer and peer.backlog < _MAX_BACKLOG_BYTES:
            self.session.send(message)

    def on_not_serving(self, attempt: int) -> None:
        self.session.send(ap.NotServing(attempt))

    def on_shortage(self, why: str) -> None:
        self.session.set_shortage(why)

    def on_progress(self, progress: ap.Progress) -> None:
        """The last of each attempt is kept, for the next controller."""
        if progress.attempt not in self._progress:
            self._progress = {k: v for k, v in self._progress.items() if self._attempts.running(k)}
        self._progress[progress.attempt] = progress
        self.session.send(progress)

    def on_request(self, message: ap.ToAgent) -> None:
        reply, in_thread = self.session.send, self.config.loop.in_thread
        match message:
            case ap.FileChunk():
                self._fetcher.receive(message)
            case ap.ReadFile():
                reply(read_piece(self.config.blobs, message))
            case ap.TailOutput():
                reply(self._read_output(message))
            case ap.Tunnel():
                self._socket.receive(message)
            case ap.Launch():
                self._launches.on_launch(message)
            case ap.LaunchEnded():
                self._launches.on_ended(message)
            case ap.WarmWorkers(context) if not self.session.leaving:
                self._slots.warm(context)
            case ap.RetireWorkers(pool, busy_too):
                self._slots.retire(pool, busy_too)
            case ap.SetCpus(cpus):
                self.info.cpus = cpus
                self._slots.resize(cpus)
                reply(ap.Resized(cpus))
            case ap.QueryWorkers(query_id):
                views = sorted(slot.view() for slot in self._slots.workers() if slot.pid)
                reply(ap.WorkerList(query_id, views))
            case ap.QueryProcesses(query_id, attempt):
                slot = self._slots.running(self._attempts.running(attempt))
                keeper = slot.keeper if slot else None
                in_thread(partial(diagnostics.list_processes, query_id, keeper), reply)
            case ap.ScanProcesses(query_id):
                scan = partial(diagnostics.scan, self.config.run_dir, self._containment)
                in_thread(scan, partial(self._on_scanned, query_id))
            case ap.KillStrays(processes):
                for process in processes:
                    send(Process(*process), signal.SIGKILL)

    def _read_output(self, query: ap.TailOutput) -> ap.OutputTail:
        held, directory = self.session.held.get(query.attempt), self.config.blobs
        slot = self._slots.running(self._attempts.running(query.attempt))
        values: list[Value] = []
        if held and held.finished:
            values = held.finished.outcome.output(query.stream)
        elif path := slot and slot.output_path(query.stream):
            directory, name = os.path.split(path)
            with suppress(OSError):
                values = [(name, os.path.getsize(path))]
        offset = max(query.offset, query.last and start_of_last(values, query.last))
        data = read_values(directory, values, offset)
        return ap.OutputTail(query.query_id, data, offset - query.offset)

    def _on_scanned(self, query_id: int, found: list[diagnostics.MarkedProcess]) -> None:
        held = self.session.held
        busy = {slot.mark for slot in self._slots.all if slot.has_worker or slot.attempts}
        every_id = self.session.every_id
        live = ((first, each.job) for first, each in held.items() if not each.is_over)
        jobs = {job + each - first for first, job in live for each in every_id([first])}
        strays = diagnostics.strays(found, busy, self.config.servers.spared(), jobs)
        self.session.send(ap.ScanResult(query_id, every_id(held), strays))
