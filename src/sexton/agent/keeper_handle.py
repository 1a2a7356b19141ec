"""The agent's end of one keeper. Whatever happens to the keeper, its tree is accounted for."""

import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Protocol

from sexton.agent.forkservers import ForkServers
from sexton.contain import channel, rundir, scratch
from sexton.contain.containment import Marked, descendants
from sexton.contain.keeper import Ended, KeeperConfig
from sexton.contain.process import Process, ProcessEntry, is_alive, send, table
from sexton.contain.sweep import STUCK_AFTER_S, Sent, Sweep
from sexton.wire.loop import Callback, Loop, Timer
from sexton.wire.stream import ByteStream

# A keeper that says nothing this long after SIGKILL was due is frozen or wedged.
_SILENT_S = STUCK_AFTER_S + 3


class NodeConfig(NamedTuple):
    """Where keepers are started."""

    loop: Loop
    family: ForkServers
    node: str
    instance: str
    blobs: str
    subreaper: bool
    devices: tuple[str, ...]
    remote: bool  # the client's files may not be here
    live: bool  # somebody may ask for the output of a running command
    logs: str | None  # where workers keep what they print, unless it is passed through


class Listener(Protocol):
    mark: str

    def on_hello(self) -> None: ...

    def on_sweeping(self) -> None: ...

    def on_stuck(self, pids: list[int]) -> None: ...

    def on_sent(self, signum: int, pids: list[int]) -> None: ...

    def on_caught(self, stops: bool) -> None:
        """The keeper got a signal from outside. An external worker's keeper `stops` its worker."""

    def on_measured(self, attempt: int, size: int) -> None: ...

    def on_ended(self, ended: Ended) -> None: ...

    def on_dying(self) -> None:
        """The keeper is dead or given up. `on_lost` follows."""

    def on_lost(self) -> None:
        """The keeper and its whole tree are gone."""


class Source(Protocol):
    """Where a keeper comes from."""

    keepers: int
    process: Process | None  # the keeper, if it is a process that offered itself

    def fork(self, mark: str, grace_s: float, fds: list[int]) -> None: ...


class KeeperHandle:
    def __init__(
        self,
        site: NodeConfig,
        listener: Listener,
        server: Source,
        grace_s: float,
        fds: list[int],
        external: bool = False,
    ) -> None:
        """The keeper gets copies of the descriptors."""
        self._site = site
        self._listener = listener
        self._server = server
        mark = listener.mark
        self._post = KeeperConfig(site.instance, site.blobs, mark, site.subreaper and not external)
        self._process: Process | None = None
        self._backstop = Timer(site.loop)
        self._given_up = False
        self.stuck = False
        ours, theirs = socket.socketpair()
        with theirs:
            server.fork(mark, grace_s, [theirs.fileno(), *fds])
        server.keepers += 1
        self.stream = ByteStream(site.loop, ours, self._on_frames, self.give_up)

    def stop(self, ticket: int, grace_s: float) -> None:
        if self._given_up:
            return
        self.stream.write(channel.pack(("stop", ticket, grace_s)))
        self._thaw()
        if not self.stuck and (grace_s == 0 or not self._backstop.is_set):
            self._backstop.set(grace_s + _SILENT_S, self.give_up)

    @property
    def has_started(self) -> bool:
        return self._process is not None

    def members(self) -> list[ProcessEntry]:
        """Its tree as seen from outside, to be shown. It may read the whole process table."""
        if self._process is None or not is_alive(self._process):
            return []
        if self._post.subreaper:
            return list(descendants(self._process.pid))
        marked = Marked(self._post.marking, [self._process.pid], self._process.start)
        marked.known = {entry.process for entry in descendants(self._process.pid)}
        return marked()

    def tell(self, *frame: object) -> None:
        if not self._given_up:
            self.stream.write(channel.pack(frame))

    def _thaw(self) -> None:
        if self._process:
            send(self._process, signal.SIGCONT)  # its own job may have stopped it

    def _on_frames(self, buffer: bytearray) -> None:
        for kind, *fields in channel.unpack(buffer):
            if self.stream.closed:
                return
            if kind == "hello":
                self._process = self._server.process or Process(*fields)
                self._site.family.keeper_pids.add(self._process.pid)
                self._listener.on_hello()
            elif kind == "sweeping":
                self._listener.on_sweeping()
            elif kind == "sent":
                self._listener.on_sent(*fields[1:])
            elif kind == "caught":
                self._listener.on_caught(*fields)
            elif kind == "measured":
                self._listener.on_measured(*fields)
            elif kind == "stuck":
                self._on_stuck(fields[1])
            else:
                self.stuck = False
                self._backstop.clear()
                self._listener.on_ended(Ended(*fields))

    def _on_stuck(self, pids: list[int]) -> None:
        self.stuck = True
        self._backstop.clear()
        self._listener.on_stuck(pids)

    def give_up(self) -> None:
        """Kills the keeper, if it still lives, and sweeps its tree in its place."""
        if self._given_up:
            return
        self._given_up = True
        self._listener.on_dying()
        self.stream.close()
        self._backstop.clear()
        if self._process is None:
            self._listener.on_lost()
            return
        site = self._site
        site.family.keeper_pids.discard(self._process.pid)
        reports = self._listener.on_sent, self._on_stuck, self._on_swept
        OrphanSweep(site.loop, site.family, self._post, self._process, *reports)

    def _on_swept(self) -> None:
        self.stuck = False
        self._site.loop.in_thread(partial(scratch.remove, self._post.scratch), lambda _: None)
        self._listener.on_lost()

    def close(self) -> None:
        """Lets the keeper go. The record of a stuck tree stays, for the next start."""
        self._given_up = True
        self._server.keepers -= 1
        self._backstop.clear()
        self.stream.close()
        self._thaw()
        if self._process:
            self._site.family.keeper_pids.discard(self._process.pid)
        if not self.stuck:
            with suppress(FileNotFoundError):
                os.unlink(rundir.record_path(self._post.instance, self._post.mark))


class OrphanSweep:
    def __init__(
        self,
        loop: Loop,
        family: ForkServers,
        post: KeeperConfig,
        keeper: Process,
        sent: Sent,
        stuck: Callable[[list[int]], None],
        empty: Callback,
    ) -> None:
        self._family = family
        self._keeper = keeper
        self._record = rundir.record_path(post.instance, post.mark)
        self._marked = None
        if not post.subreaper:
            self._marked = Marked(post.marking, since=keeper.start)
            self._marked.known = {keeper, *rundir.read_record(self._record)}
        self._on_stuck = stuck
        self._on_empty = empty
        self._stuck: list[Process] = []
        self._sweep = Sweep(self._members, 0, time.monotonic(), sent)
        self._timer = Timer(loop)
        self._timer.set(0, self._step)
        family.on_death[self._step] = None

    def _members(self) -> list[ProcessEntry]:
        if self._marked:
            return self._marked()
        # Orphans do not say whose they were. If two keepers die, each waits for the trees of both.
        members = list(descendants(os.getpid(), self._family.spared()))
        keeper = table.read(self._keeper.pid)
        if keeper and keeper.process == self._keeper and not keeper.dead:
            members += [keeper, *descendants(self._keeper.pid)]
        return members

    def _is_empty(self) -> bool:
        # A keeper's channel closes before its children have passed to us; its death comes after.
        if is_alive(self._keeper):
            return False
        self._family.reap()
        if self._marked:
            return not self._marked()
        # Only we reap our children, so for once this list is exact.
        return self._family.spared().issuperset(table.children(os.getpid()))

    def _step(self) -> None:
        if self._is_empty():
            self._timer.clear()
            del self._family.on_death[self._step]
            self._on_empty()
            return
        self._sweep.step(time.monotonic())
        self._timer.set(self._sweep.due - time.monotonic(), self._step)
        if self._sweep.stuck and self._sweep.stuck != self._stuck:
            self._stuck = self._sweep.stuck
            with suppress(OSError), open(self._record, "wb") as record:
                rundir.write_record(record.fileno(), [self._keeper, *self._stuck])
            self._on_stuck([process.pid for process in self._stuck])
