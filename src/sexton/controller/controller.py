"""Feeds the core with what clients and agents say, and carries out its effects.

All the events of one turn of the loop are applied first. Then free resources are placed, and only
then do the effects leave, in one write for each connection.
"""

import os
import socket
from collections.abc import Callable
from contextlib import suppress

from sexton import core
from sexton.core.events import (
    Discard,
    Effect,
    Event,
    NodeJoined,
    Notice,
    Order,
    Place,
    StopRequested,
    Submitted,
)
from sexton.model.jobs import Context, Outcome
from sexton.model.messages import (
    Define,
    Final,
    FromClient,
    Quit,
    Stop,
    Submit,
    ToAgent,
    ToClient,
    Use,
    Verb,
)
from sexton.wire import frames
from sexton.wire.loop import Loop, Timer
from sexton.wire.stream import Stream

_MOST_CONTEXTS = 64
# A client with more jobs than this in the queue hears of them at most once in each pause.
_SATURATED = 32
_PAUSE_S = 0.005


class _Client:
    def __init__(self, loop: Loop, stream: Stream) -> None:
        self.stream = stream
        self.context: Context | None = None
        self.outbox: list[ToClient] = []
        self._pause = Timer(loop)

    def flush(self, saturated: bool = False) -> None:
        """Waking a client costs as much as a short job, so a saturated one is woken less often."""
        if self.outbox and not (saturated and self._pause.is_set):
            self.stream.write(frames.encode(self.outbox))
            self.outbox.clear()
            if saturated:
                self._pause.set(_PAUSE_S, lambda: self.flush(saturated=True))


class _Node:
    def __init__(self, send: Callable[[ToAgent], None]) -> None:
        self.send = send
        self._defined: set[int] = set()

    def define(self, context: Context) -> None:
        if context.id not in self._defined:
            full = len(self._defined) >= _MOST_CONTEXTS
            if full:
                self._defined.clear()
            self._defined.add(context.id)
            self.send(Define(context, full))


class Controller:
    def __init__(self, loop: Loop, blobs: str, on_quit: Callable[[bool], None]) -> None:
        self._loop = loop
        self._blobs = blobs
        self._on_quit = on_quit
        self.refusing = False  # it is winding up, and its client will learn so from that
        self._world = core.World()
        self._effects: list[Effect] = []
        self._decoder = frames.Decoder[FromClient](FromClient)
        self._clients: dict[int, _Client] = {}
        self._nodes: dict[str, _Node] = {}

    def apply(self, event: Event) -> None:
        self._effects += core.apply(self._world, event)
        self._loop.soon(self.settle)

    def add_node(self, name: str, cpus: int, send: Callable[[ToAgent], None]) -> None:
        self._nodes[name] = _Node(send)
        self.apply(NodeJoined(name, cpus))

    def add_client(self, sock: socket.socket, on_leave: Callable[[], None]) -> Stream:
        owner = len(self._clients) + 1
        stream = Stream(self._loop, sock, lambda buffer: self._hear(owner, buffer), on_leave)
        self._clients[owner] = _Client(self._loop, stream)
        return stream

    def stop_all(self, verb: Verb) -> None:
        self.apply(StopRequested(verb, list(self._world.jobs)))

    def _hear(self, owner: int, buffer: bytearray) -> None:
        client = self._clients[owner]
        submits: list[Submit] = []
        for message in [*self._decoder.take(buffer), None]:
            if type(message) is Submit:
                submits.append(message)
                continue
            if submits and not self.refusing:
                assert client.context
                self.apply(Submitted(owner, client.context, submits))
            submits = []
            if isinstance(message, Use):
                client.context = message.context
            elif isinstance(message, Stop):
                jobs = message.jobs
                if jobs is None:
                    jobs = [job.id for job in self._world.jobs.values() if job.owner == owner]
                self.apply(StopRequested(message.verb, jobs))
            elif isinstance(message, Quit):
                self._on_quit(message.force)

    def settle(self) -> None:
        effects = self._effects + core.apply(self._world, Place())
        self._effects = []
        for effect in effects:
            if type(effect) is Notice:
                client = self._clients[effect.owner]
                if not client.stream.closed:
                    client.outbox.append(effect.message)
                elif isinstance(effect.message, Final):
                    self._discard(effect.message.outcome)
            elif type(effect) is Order:
                node = self._nodes[effect.node]
                if effect.context:
                    node.define(effect.context)
                node.send(effect.message)
            elif type(effect) is Discard:
                self._discard(effect.outcome)
        for owner, client in self._clients.items():
            client.flush(saturated=len(self._world.queues.get(owner, ())) > _SATURATED)

    def _discard(self, outcome: Outcome) -> None:
        for name in outcome.files():
            with suppress(FileNotFoundError):
                os.unlink(f"{self._blobs}/{name}")
