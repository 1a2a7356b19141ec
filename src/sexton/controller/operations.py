"""Work that takes long or waits. It is done in steps, so that heartbeats and kills go on."""

import os
from collections.abc import Callable, Generator
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

from sexton.controller.outbox import AgentPeer
from sexton.protocol.agent import NodeRequest
from sexton.wire.loop import Callback, Loop, Timer

A = TypeVar("A")

# Each step sees all committed. It yields True to go on in the next turn of the loop, or False to
# sleep until something has happened.
Operation = Generator[bool, None, Any]


class Operations:
    def __init__(self, loop: Loop, commit: Callable[[], bool], flush_soon: Callback) -> None:
        self._loop = loop
        self._commit = commit
        self._flush_soon = flush_soon
        self._timer = Timer(loop)
        self._goes_on = False
        self.running: dict[Operation, None] = {}
        self.has_steps = False  # one of them goes on in the next turn, whatever happens
        self.rpcs = WeakValueDictionary[int, "AgentRpc[Any]"]()  # each goes with its operation

    def start(self, operation: Operation) -> None:
        self.running[operation] = None
        self._step(operation)

    def drop(self, operation: Operation) -> None:
        self.running.pop(operation, None)

    def wake(self) -> None:
        """Something has happened that an operation may be waiting for."""
        self._timer.set(0, self._step_all)

    def until(self, condition: Callable[[], bool], timeout_s: float) -> Operation:
        deadline = self._loop.time() + timeout_s
        Timer(self._loop).set(timeout_s, self._step_all)
        while not condition() and self._loop.time() < deadline:
            yield False

    def _step_all(self) -> None:
        self._goes_on = False
        for operation in list(self.running):
            if operation in self.running and self._commit():
                self._step(operation)
        self.has_steps = self._goes_on

    def _step(self, operation: Operation) -> None:
        try:
            if next(operation):
                self.has_steps = self._goes_on = True
                self.wake()
        except StopIteration:
            self.drop(operation)
            self._flush_soon()


class AgentRpc(Generic[A]):
    """Asks agents what only they know. An answer that comes too late is dropped."""

    def __init__(self, operations: Operations, answer_type: type[A]) -> None:
        # Never used twice, even by another controller, or a late answer would pass for a new one.
        self.id = int.from_bytes(os.urandom(7))
        self._operations = operations
        self._answer_type = answer_type
        self._asked: dict[AgentPeer, None] = {}
        self._answers: dict[str, A] = {}
        operations.rpcs[self.id] = self

    def ask(self, agent: AgentPeer, request: NodeRequest) -> None:
        """The request carries `id`."""
        self._asked[agent] = None
        agent.send(request)

    def on_answer(self, agent: AgentPeer, answer: object) -> None:
        if agent in self._asked and isinstance(answer, self._answer_type):
            self._answers[agent.name] = answer
            self._operations.wake()

    def answers(self, timeout_s: float) -> Generator[bool, None, dict[str, A]]:
        """By node, in the order of asking. One that does not answer in time is left out."""
        agents, answers = self._asked, self._answers
        awaited = list(agents)

        def have_answered() -> bool:
            while awaited and (awaited[-1].name in answers or awaited[-1].closed):
                awaited.pop()
            return not awaited

        yield from self._operations.until(have_answered, timeout_s)
        return {each.name: answers[each.name] for each in agents if each.name in answers}
