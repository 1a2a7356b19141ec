"""The agent's end of one keeper. If the keeper dies or hangs, the agent sweeps its tree for it."""

import os
import signal
import socket
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Protocol

from sexton.agent import environment
from sexton.agent.forkservers import ForkServers, OnMessage
from sexton.agent.mpi.variables import MpiVariables
from sexton.agent.pinning import Cores
from sexton.contain import channel, messages, rundir, scratch
from sexton.contain.containment import Containment
from sexton.contain.keeper import KeeperConfig
from sexton.contain.members import Marked
from sexton.contain.process import Process, ProcessEntry, is_alive, send, table
from sexton.contain.sweep import STUCK_AFTER_S, Sweep
from sexton.model.jobs import Context
from sexton.protocol.agent import Assign
from sexton.store.run_directory import RunDirectory
from sexton.wire.loop import Callback, Loop, Timer
from sexton.wire.stream import ByteStream

# A keeper that says nothing this long after SIGKILL was due is frozen or hung.
_STOP_TIMEOUT_S = STUCK_AFTER_S + 3


class NodeConfig(NamedTuple):
    """What all the slots of a node share."""

    loop: Loop
    servers: ForkServers
    name: str
    directory: RunDirectory
    blobs: str
    devices: tuple[str, ...]
    remote: bool  # the client's files may not be here
    live: bool  # somebody may ask for the output of a running command
    logs: str | None  # where workers keep what they print, unless it is passed through
    mpi: MpiVariables
    cores: Cores

    @property
    def run_dir(self) -> str:
        return self.directory.path

    def is_elsewhere(self, context: Context) -> bool:
        """Whether the client may be on another machine."""
        return self.remote or bool(context.host)

    def scratch(self, mark: str) -> str:
        return f"{self.run_dir}/scratch-{mark}"

    def environment(self, assign: Assign, context: Context, mark: str) -> dict[bytes, bytes]:
        """For the slot with that mark. It lacks only the variables that name the attempt."""
        env = environment.for_jobs(context, assign.options, self.name, self.is_elsewhere(context))
        self.mpi.add_to(env, assign, self.scratch(mark))
        return env


class KeeperListener(Protocol):
    node: NodeConfig
    mark: str

    def on_keeper_message(self, message: object) -> None:
        """One of `messages.FROM_KEEPER`."""

    def on_keeper_failed(self) -> None:
        """The keeper is dead or given up. `on_keeper_gone` follows."""

    def on_keeper_gone(self) -> None:
        """The keeper and its whole tree are dead."""


class KeeperSource(Protocol):
    """A fork server, or an external worker."""

    containment: type[Containment]  # by which the agent can find the keeper's tree
    process: Process | None  # the keeper, if it is a process that offered itself

    def fork(self, mark: str, grace_s: float, fds: list[int], listener: OnMessage) -> None:
        """Raises OSError. `listener` gets what the source has to say about this keeper."""

    def forget(self, mark: str) -> None: ...

    def may_hold(self, mark: str) -> bool:
        """Whether the keeper, or an orphan of it, may be among the source's children."""

    def kill(self) -> None:
        """It hangs. Its children pass to the agent."""


class KeeperHandle:
    def __init__(
        self, listener: KeeperListener, source: KeeperSource, grace_s: float, fds: list[int]
    ) -> None:
        """The keeper gets copies of the descriptors."""
        self._node = node = listener.node
        self._listener = listener
        self._source = source
        self._config = KeeperConfig(node.run_dir, node.blobs, listener.mark, source.containment)
        self.process: Process | None = None  # known once it has said hello
        self._timeout = Timer(node.loop)
        self._given_up = self.stuck = False
        self._step: Callback | None = None  # of the sweep in its place
        self._adopted: Marked | None = None
        self._adopting: deque[Callable[[bool], None]] = deque()
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                source.fork(listener.mark, grace_s, [theirs.fileno(), *fds], self._on_from_source)
            except OSError:
                ours.close()
                raise
        self.stream = ByteStream(node.loop, ours, self._on_frames, self._on_closed)

    def send(self, message: NamedTuple) -> None:
        if not self._given_up:
            self.stream.write(channel.pack(messages.encode(message)))

    def stop(self, attempt: int, grace_s: float) -> None:
        if self._given_up:
            return
        self.send(messages.StopTree(attempt, grace_s))
        self._wake()
        if not self.stuck and (grace_s == 0 or not self._timeout.is_set):
            self._timeout.set(grace_s + _STOP_TIMEOUT_S, self.give_up)

    def adopt(self, attempt: int, process: Process, then: Callable[[bool], None]) -> None:
        """`then` learns whether the keeper will end that process with the rest."""
        if self._given_up:
            then(False)
            return
        self._adopted = self._adopted or Marked(self._config.marking)
        self._adopted.known.add(process)
        self._adopting.append(then)
        self.send(messages.Adopt(attempt, *process))

    def _refuse_adoptions(self) -> None:
        while self._adopting:
            self._adopting.popleft()(False)

    def members(self) -> list[ProcessEntry]:
        """To be shown. It may read the whole process table."""
        if self.process is None or not is_alive(self.process):
            return []
        return self._config.tree_of(self.process).snapshot()

    def _wake(self) -> None:
        if self.process:
            send(self.process, signal.SIGCONT)  # its own job may have stopped it

    def _on_frames(self, buffer: bytearray) -> None:
        for frame in channel.unpack(buffer):
            if not self.stream.closed:
                self._on_message(messages.decode(frame, messages.FROM_KEEPER))

    def _on_message(self, message: object) -> None:
        match message:
            case messages.KeeperHello(pid, start):
                self.process = self._source.process or Process(pid, start)
                self._node.servers.keeper_pids.add(self.process.pid)
            case messages.AdoptionAnswered(is_adopted) if self._adopting:
                self._adopting.popleft()(is_adopted)
            case messages.TreeEnded() | messages.TreeStuck():
                self.stuck = type(message) is messages.TreeStuck
                self._timeout.clear()
                if not (self.stuck or self._adopting):
                    self._adopted = None
        self._listener.on_keeper_message(message)

    def _on_from_source(self, message: object) -> None:
        if type(message) is not messages.KeeperSwept:
            if type(message) is messages.TreeStuck:
                stuck = filter(None, map(table.read, message.pids))
                self.write_record(*(entry.process for entry in stuck))
            self.stream.drain()  # what the keeper said came first
            self._on_message(message)
        elif self._step:
            self._step()

    def _on_closed(self) -> None:
        """If it never started, its source is about to say why."""
        self.give_up(awaits_source=True)

    def give_up(self, *, awaits_source: bool = False) -> None:
        """Kills the keeper, if it still lives, and sees to it that its tree is swept."""
        if self._given_up:
            return
        self._given_up = True
        self._refuse_adoptions()
        self._listener.on_keeper_failed()
        self.stream.close()
        self._timeout.clear()
        if self.process or awaits_source:
            self._timeout.set(_STOP_TIMEOUT_S, self._source.kill)
            self._sweep_orphans()
        else:
            self._listener.on_keeper_gone()

    def _sweep_orphans(self) -> None:
        """Its fork server does the same. What that does not hold has passed to us."""
        loop, servers, config = self._node.loop, self._node.servers, self._config
        keeper, recorded, timer = self.process, rundir.read_record(config.record), Timer(loop)
        tree = keeper and config.tree_of(keeper)
        adopted: Callable[[], list[ProcessEntry]] = self._adopted or list
        servers.keeper_pids.discard(keeper.pid if keeper else 0)
        # Slots know which attempt is running, so these messages need not name it.
        sweep = Sweep(
            lambda: [*tree.orphans(recorded, servers.spared()), *adopted()] if tree else [],
            0,
            lambda signum, pids: self._on_message(messages.SignalSent(0, signum, pids)),
        )

        def is_empty() -> bool:
            # A keeper's channel closes before its children have passed on; it dies after.
            if keeper and is_alive(keeper):
                return False
            servers.reap()
            if self._source.may_hold(config.mark) or adopted():
                return False
            return not (tree and tree.has_orphans(recorded, servers.spared()))

        def step() -> None:
            if step not in servers.on_sigchld:
                return
            if is_empty():
                del servers.on_sigchld[step]
                self.stuck = False
                if keeper:
                    loop.in_thread(partial(scratch.remove, config.scratch), lambda _: None)
                self._listener.on_keeper_gone()
                return
            is_newly_stuck = sweep.step()
            timer.set(sweep.due - time.monotonic(), step)
            if is_newly_stuck:
                self.write_record(*sweep.stuck)
                self._on_message(messages.TreeStuck(0, [pid for pid, _ in sweep.stuck]))

        timer.set(0, step)
        self._step, servers.on_sigchld[step] = step, None

    def write_record(self, *stuck: Process) -> None:
        """In the keeper's place."""
        if self.process:
            rundir.write_record(self._config.record, [self.process, *stuck])

    def close(self) -> None:
        """Lets the keeper exit. The record of a stuck tree stays, for the next start."""
        self._given_up = True
        self._refuse_adoptions()
        self._source.forget(self._config.mark)
        self._timeout.clear()
        self.stream.close()
        self._wake()
        if self.process:
            self._node.servers.keeper_pids.discard(self.process.pid)
        if not self.stuck:
            with suppress(FileNotFoundError):
                os.unlink(self._config.record)
