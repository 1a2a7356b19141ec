"""A link's open questions and standing orders, which the next controller must hear again."""

from collections.abc import Callable
from contextlib import suppress
from itertools import count
from queue import Empty, SimpleQueue

from sexton.model.jobs import ArrayRecord
from sexton.protocol import client as cp
from sexton.wire import greetings

_LOOK_S = 0.5


class PendingRequests:
    def __init__(self) -> None:
        self._sent: dict[object, ArrayRecord] = {}
        self._askers: dict[int, SimpleQueue[cp.Response]] = {}
        self._numbers = count(1)

    def open(self, query: cp.Query) -> cp.Request:
        ask = cp.Request(next(self._numbers), query)
        self._askers[ask.id] = SimpleQueue()
        return ask

    def wait(self, ask: cp.Request, is_hopeless: Callable[[], bool]) -> cp.Response | None:
        try:
            while not is_hopeless():
                with suppress(Empty):
                    return self._askers[ask.id].get(timeout=_LOOK_S)
            return None
        finally:
            del self._askers[ask.id]
            self._sent.pop(ask.id, None)

    def answer(self, answer: cp.Response) -> None:
        if asker := self._askers.get(answer.id):
            asker.put(answer)

    def dismiss(self) -> None:
        """Each that waits gets an answer with no id."""
        for asker in list(self._askers.values()):
            asker.put(cp.Response(0, None))

    def remember(self, message: ArrayRecord) -> None:
        if isinstance(message, cp.Request) and message.id in self._askers:
            self._sent[message.id] = message
        elif isinstance(message, cp.Stop) and message.jobs is None:
            self._sent[message.stop_mode] = message
        elif isinstance(message, cp.StopPilot):
            self._sent[message.stop_mode, message.pilot] = message
        elif isinstance(message, cp.Quit):
            self._sent["quit", message.force] = message

    def recap(self) -> list[ArrayRecord]:
        for key, message in list(self._sent.items()):
            if isinstance(message, cp.Request) and isinstance(message.query, cp.NEVER_RESENT):
                self._sent.pop(key, None)
                self.answer(cp.Response(message.id, None, greetings.IN_DOUBT))
        return list(self._sent.values())
