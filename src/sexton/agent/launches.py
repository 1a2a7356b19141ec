"""Passes a launcher's commands from a job's first node to its others, where its keepers run them.

    launcher ─► agent ─► controller ─► agent ─► the job's server on that node ─► MPI's daemon

A request is repeated until its command has ended, and the far side starts each only once. So it
survives a restart of the controller, and may arrive before the job has begun there.
"""

import os
import socket
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count

from msgspec import Struct

from sexton.agent.mpi.variables import SOCKET
from sexton.agent.session import Session
from sexton.agent.slots.base import Slot
from sexton.agent.slots.pool import SlotPool
from sexton.contain import channel
from sexton.contain.directories import make_directory
from sexton.contain.process import table
from sexton.protocol.agent import Assign, Launch, LaunchEnded
from sexton.wire.loop import Timer
from sexton.wire.stream import ByteStream, UnixListener, peer_is_us, peer_pid

_FIRST_GAP_S, _MAX_GAP_S = 0.25, 15.0
_MAX_REQUEST_BYTES = 8 << 20


class _LaterNode(Struct):
    """What a later node has of one attempt."""

    stream: ByteStream | None = None
    cwd: bytes = b""
    paths: dict[bytes, bytes] = {}
    waiting: list[Launch] = []  # for the server to connect
    statuses: dict[int, int | None] = {}  # of all that it was sent; None until they end
    links: set[bytes] = set()


def accept(
    slots: SlotPool,
    sock: socket.socket,
    on_frame: Callable[[ByteStream, int | None, channel.Frame], None],
    on_end: Callable[[ByteStream], None],
) -> None:
    """For a program of `mpi/client.py`. `on_frame` also gets its pid, if that is known."""
    if not peer_is_us(sock):
        sock.close()
        return

    def received(buffer: bytearray) -> None:
        try:
            if len(buffer) > _MAX_REQUEST_BYTES:
                raise ValueError
            for frame in channel.unpack(buffer):
                on_frame(stream, pid, frame)
        except (ValueError, EOFError, TypeError):
            stream.close()
            on_end(stream)

    pid = peer_pid(sock)
    stream = ByteStream(slots.node.loop, sock, received, lambda: on_end(stream))


def _rank_on(host: str, hosts: tuple[str, ...]) -> int | None:
    """Open MPI leaves the domain out."""
    for names in (hosts, [each.partition(".")[0] for each in hosts]):
        if host in names[1:]:
            return names.index(host, 1)
    return None


class Launches:
    def __init__(self, slots: SlotPool, session: Session) -> None:
        self._slots = slots
        self._session = session
        self._node = node = slots.node
        self._numbers = count(1)
        self._asked: dict[int, tuple[Launch, ByteStream]] = {}  # by its launchers here
        self._servers: dict[int, _LaterNode] = {}  # by attempt
        self._links = Counter[bytes]()
        take = partial(accept, slots, on_frame=self._on_frame, on_end=self._on_end)
        self._listener = UnixListener(f"{node.run_dir}/{SOCKET}", node.loop, take, lambda _: None)
        self._listen()
        node.directory.on_check.append(self._listen)

    def _listen(self) -> None:
        with suppress(OSError):  # some file systems take no sockets, and most jobs need none
            self._listener.ensure()

    def _job_of(self, pid: int | None) -> tuple[Slot, Assign] | None:
        """Only a job's own processes may speak for it."""
        keepers = {
            s.keeper.process.pid: s for s in self._slots.all if s.keeper and s.keeper.process
        }
        while pid and pid not in keepers:
            entry = table.read(pid)
            pid = entry and entry.parent
        slot = keepers.get(pid or 0)
        assign = slot.attempts[0] if slot and slot.attempts else None
        return (slot, assign) if slot and assign and assign.options.starts_once else None

    def _on_frame(self, stream: ByteStream, pid: int | None, frame: channel.Frame) -> None:
        match frame, self._job_of(pid):
            case ("launch", str(host), bytes(command), bytes(cwd), dict(env)), (slot, assign):
                self._ask(stream, slot, assign, host, command, cwd, env)
            case ("serve", bytes(cwd)), (slot, assign) if assign.rank:
                server = self._servers.setdefault(assign.attempt, _LaterNode())
                server.stream, server.cwd, server.paths = stream, cwd, self._paths(slot)
                self._start_waiting(server)
            case ("ended", int(number), int(status)), (_, assign) if (
                assign.attempt in self._servers
            ):
                self._servers[assign.attempt].statuses[number] = status
                self._session.send(LaunchEnded(assign.attempt, number, status))
            case _:
                stream.write(channel.pack((0, "only a job that starts once may use its launcher")))

    def _paths(self, slot: Slot) -> dict[bytes, bytes]:
        """Open MPI puts these into its command. They travel as marks, as each node has its own."""
        files, scratch = self._node.mpi.files.root, self._node.scratch(slot.mark)
        return {b"\0files": os.fsencode(files), b"\0scratch": os.fsencode(scratch)}

    def _ask(
        self,
        stream: ByteStream,
        slot: Slot,
        assign: Assign,
        host: str,
        command: bytes,
        cwd: bytes,
        env: dict[bytes, bytes],
    ) -> None:
        rank = _rank_on(host, assign.hosts)
        if rank is None or assign.rank:
            others = ", ".join(assign.hosts[1:11])
            refusal = (
                f"job {assign.job} may launch only from its first node to {others}, not {host}"
            )
            stream.write(channel.pack((0, refusal)))
            return
        names = (name for name in env.keys() | slot.env.keys() if not name.startswith(b"SEXTON_"))
        changes = {name: env.get(name) for name in names if env.get(name) != slot.env.get(name)}
        for mark, path in self._paths(slot).items():
            command = command.replace(path, mark)
        request = Launch(assign.attempt, rank, next(self._numbers), command, cwd, changes)
        run_dir = os.fsencode(f"{self._node.run_dir}/")
        if cwd.startswith(run_dir):
            request.home = run_dir + cwd.removeprefix(run_dir).partition(b"/")[0]
        self._asked[request.id] = request, stream
        self._repeat(request.id, _FIRST_GAP_S)

    def _repeat(self, number: int, gap_s: float) -> None:
        if number in self._asked:
            self._session.send(self._asked[number][0])
            again = partial(self._repeat, number, min(2 * gap_s, _MAX_GAP_S))
            Timer(self._node.loop).set(gap_s, again)

    def on_ended(self, ended: LaunchEnded) -> None:
        if asked := self._asked.pop(ended.id, None):
            asked[1].write(channel.pack((ended.status, "")))

    def on_launch(self, request: Launch) -> None:
        for attempt in [each for each in self._servers if each not in self._session.held]:
            self._drop(attempt)
        held = self._session.held.get(request.attempt)
        if held is None or held.finished:
            return
        server = self._servers.setdefault(request.attempt, _LaterNode())
        if request.id not in server.statuses:
            server.statuses[request.id] = None
            server.waiting.append(request)
            self._start_waiting(server)
        elif (status := server.statuses[request.id]) is not None:
            self._session.send(LaunchEnded(request.attempt, request.id, status))

    def _start_waiting(self, server: _LaterNode) -> None:
        while server.stream and server.waiting:
            request = server.waiting.pop(0)
            for mark, path in server.paths.items():
                request.command = request.command.replace(mark, path)
            if request.home and request.home not in server.links:
                self._link(request.home, server)
            server.stream.write(
                channel.pack((request.id, request.command, request.cwd, request.env))
            )

    def _link(self, home: bytes, server: _LaterNode) -> None:
        """MPI starts every rank in the first node's directory, so that must lead to ours."""
        with suppress(OSError):
            if not self._links[home]:
                make_directory(os.fsdecode(os.path.dirname(home)))
                os.symlink(server.cwd, home)
            self._links[home] += 1
            server.links.add(home)

    def _on_end(self, stream: ByteStream) -> None:
        self._asked = {
            number: each for number, each in self._asked.items() if each[1] is not stream
        }
        for attempt in [n for n, server in self._servers.items() if server.stream is stream]:
            self._drop(attempt)

    def _drop(self, attempt: int) -> None:
        for home in self._servers.pop(attempt).links:
            self._links[home] -= 1
            if not self._links[home]:
                del self._links[home]
                with suppress(OSError):
                    os.unlink(home)
                    os.rmdir(os.path.dirname(home))
