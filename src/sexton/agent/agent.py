"""Puts an agent together: its session, its stages and its slots, and the files between them."""

import os
import signal
import sys
from functools import partial

from sexton.agent import diagnostics, interruptions
from sexton.agent.attempts import AttemptRunner
from sexton.agent.diagnostics import look
from sexton.agent.forkservers import ForkServers
from sexton.agent.keeper_handle import NodeConfig
from sexton.agent.scratch import Scratches
from sexton.agent.server import AgentSocket
from sexton.agent.session import Session
from sexton.agent.slots.pool import SlotPool
from sexton.agent.spool import Record, Spool
from sexton.contain import capacity, rundir
from sexton.contain.containment import MARK_PREFIX, containment
from sexton.contain.process import Process, identify, send
from sexton.model.jobs import UNIT, Context
from sexton.model.nodes import AgentId, NodeInfo, NodeSetup
from sexton.protocol import agent as ap
from sexton.store.node_cache import NodeCache
from sexton.store.transfer import Fetcher, read_piece, read_values
from sexton.wire.connection import Peer
from sexton.wire.loop import Loop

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
        directory: str,
        blobs: str,
        *,
        spool: Spool | None = None,
        earlier: list[Record] | None = None,
        remote: bool = False,
        captures: bool = False,
        pilot: int | None = None,
    ) -> None:
        """`captures`: what functions print is kept with their results, and not passed through."""
        self._loop = loop
        kind = containment()
        devices = _devices(setup.gpus)
        self.info = NodeInfo(
            setup.name or rundir.node_name(),
            agent,
            capacity.cpus() * UNIT if setup.cpus is None else setup.cpus,
            len(devices),
            {"memory": setup.memory or capacity.memory(), **dict(setup.resources)},
            "{}.{}".format(*sys.version_info),
            kind,
            bool(setup.prolog or setup.housekeeping),
            pilot,
        )
        subreaper = kind == "subreaper"
        family = ForkServers(loop, directory, blobs, subreaper)
        logs = (spool.directory if spool else directory) if captures else None
        self._site = NodeConfig(
            loop, family, self.info.name, directory, blobs, subreaper, devices, remote,
            bool(spool), logs,
        )  # fmt: skip
        self.spare, self.adopt = family.spare, family.adopt
        self._slots = SlotPool(self._site, self.info.cpus, self._relay)
        self._fetcher = Fetcher(loop, blobs)
        env = {k: v for k, v in os.environb.items() if not k.startswith(MARK_PREFIX.encode())}
        hook_context = Context(0, setup.cwd, env, b"", [], [], [])
        cache = NodeCache(self._fetcher, blobs) if remote else None
        self._stages = AttemptRunner(Scratches(self._slots), cache, setup, hook_context)
        self.session = Session(loop, self.info, spool, self._stages, earlier or [])
        self.session.on_other = self._on_other
        self.session.on_forget = self._slots.discard
        shares = interruptions.REMOTE if remote else interruptions.LOCAL
        if self.info.hooks:
            shares = shares._replace(command=shares.alone, call=shares.alone)
        self.interruptions = interruptions.Interruptions(
            loop, self._stages.running, self._slots.report, self.session.say, shares
        )
        if "SLURM_JOB_ID" in os.environ:
            self.interruptions.expect_slurm()
        self._slots.report, self._slots.warn = self.interruptions.report, self.interruptions.warn
        self._slots.progress = self._on_progress
        self._progress: dict[int, ap.Progress] = {}
        self._door = AgentSocket(self._slots, self.session, self._stages.running)

    def _relay(self, message: ap.Relayed) -> None:
        """Output that is passed over here still comes when its job ends."""
        peer = self.session.peer
        if peer and peer.backlog < _MAX_BACKLOG_BYTES:
            self.session.say(message)

    def _on_progress(self, progress: ap.Progress) -> None:
        """The last of each is kept, for the next controller."""
        if progress.attempt not in self._progress:
            self._progress = {k: v for k, v in self._progress.items() if self._stages.running(k)}
        self._progress[progress.attempt] = progress
        self.session.say(progress)

    def connect(self, peer: Peer) -> None:
        self.session.connect(peer)
        self._fetcher.connect(peer)
        for progress in self._progress.values():
            self.session.say(progress)

    def disconnect(self) -> None:
        self.session.disconnect()
        self._fetcher.connect(None)
        self._door.disconnect()

    def _on_other(self, message: ap.ToAgent) -> None:
        if isinstance(message, ap.FileChunk):
            self._fetcher.receive(message)
        elif isinstance(message, ap.ReadFile):
            self.session.say(read_piece(self._site.blobs, message))
        elif isinstance(message, ap.TailOutput):
            self.session.say(ap.OutputTail(message.query_id, self._peek(message)))
        elif isinstance(message, ap.Tunnel):
            self._door.receive(message)
        elif isinstance(message, ap.WarmWorkers) and not self.session.leaving:
            self._slots.warm(message.context)
        elif isinstance(message, ap.RetireWorkers):
            self._slots.retire(message.pool, message.busy_too)
        elif isinstance(message, ap.SetCpus):
            self.info.cpus = message.cpus
            self._slots.resize(message.cpus)
            self.session.say(ap.Resized(message.cpus))
        elif isinstance(message, ap.QueryWorkers):
            views = sorted(slot.view() for slot in self._slots.workers())
            self.session.say(ap.WorkerList(message.query_id, [each for each in views if each[1]]))
        elif isinstance(message, ap.QueryProcesses):
            assign = self._stages.running(message.attempt)
            keeper = self._slots.keeper_of(assign) if assign else None
            self._loop.in_thread(partial(look, message.query_id, keeper), self.session.say)
        elif isinstance(message, ap.ScanProcesses):
            scan = partial(diagnostics.scan, self._site.instance)
            self._loop.in_thread(scan, partial(self._count, message.query_id))
        elif isinstance(message, ap.KillStrays):
            for process in message.processes:
                send(Process(*process), signal.SIGKILL)

    def _peek(self, peek: ap.TailOutput) -> bytes:
        held = self.session.held.get(peek.attempt)
        if held and held.finished:
            values = held.finished.outcome.output(peek.stream)
            return read_values(self._site.blobs, values, peek.offset)
        assign = self._stages.running(peek.attempt)
        if path := assign and self._slots.output_path(assign, peek.stream):
            return read_piece(
                os.path.dirname(path), ap.ReadFile(os.path.basename(path), peek.offset)
            ).data
        return b""

    def _count(self, question: int, found: list[diagnostics.Marked]) -> None:
        held = self.session.held
        busy = {slot.mark for slot in self._slots.all if slot.may_have_processes}
        jobs = {each.job for each in held.values() if not each.is_over}
        strays = diagnostics.strays(found, busy, self._site.family.spared(), jobs)
        self.session.say(ap.ScanResult(question, list(held), strays))
