"""Asks agents what only they know. An answer that comes too late is dropped."""

import os
from collections.abc import Generator
from typing import TYPE_CHECKING, Generic, TypeVar

from sexton.controller.controller import Controller
from sexton.protocol.agent import NodeRequest

if TYPE_CHECKING:
    from sexton.controller.handlers.agent import AgentHandler

A = TypeVar("A")


class AgentRpc(Generic[A]):
    def __init__(self, controller: Controller, kind: type[A]) -> None:
        # Never used twice, even by another controller, or a late answer would pass for a new one.
        self.number = int.from_bytes(os.urandom(7))
        self._controller = controller
        self._kind = kind
        self._asked: dict[AgentHandler, None] = {}
        self._answers: dict[str, A] = {}
        controller.rpcs[self.number] = self

    def ask(self, agent: "AgentHandler", question: NodeRequest) -> None:
        """The question carries `number`."""
        self._asked[agent] = None
        agent.order(question)
        self._controller.loop.soon(self._controller.settle)

    def hear(self, agent: "AgentHandler", answer: object) -> None:
        if agent in self._asked and isinstance(answer, self._kind):
            self._answers[agent.name] = answer
            self._controller.wake()

    def answers(self, timeout_s: float) -> Generator[bool, None, dict[str, A]]:
        """By node, in the order of asking. One that does not answer in time is left out."""
        agents, answers = self._asked, self._answers
        yield from self._controller.until(
            lambda: all(each.name in answers or each.closed for each in agents), timeout_s
        )
        return {each.name: answers[each.name] for each in agents if each.name in answers}
