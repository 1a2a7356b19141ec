"""The page's way to the controller: connections that are kept, and made anew when it is back."""

import threading
import time
from contextlib import suppress
from typing import Any

from sexton.client.blocking import BlockingClient
from sexton.client.transports.endpoint import Endpoint
from sexton.protocol import client as cp
from sexton.store.state_dir import NoService, OutOfReach, StateDirectory, StateError
from sexton.web import drawing
from sexton.web.records import Records
from sexton.web.timeline import Timeline

# Longer than the controller waits for an agent to list processes.
_RESPONSE_TIMEOUT_S = 6.0
_STOP_TIMEOUT_S = 0.5
_KEPT_BANDS = 10_000
_DRAWN_BANDS = 800


class NoResponse(NoService):
    pass


class PageSource:
    """Raises NoService if the controller is away, and StateError if it refuses. Thread-safe."""

    def __init__(self, where: Endpoint | StateDirectory) -> None:
        self.endpoint = Endpoint.of(where)
        self._records = Records(self.endpoint)
        self._breaks = 0  # of connections, after each of which it may be another controller
        self._idle: list[tuple[object, BlockingClient]] = []  # each with its controller's address
        self._drawing = threading.Lock()
        self._timeline = Timeline(_KEPT_BANDS)
        self._drawn_for: object = None  # which controller
        self._drawn: tuple[object, str] = None, ""

    def ask(self, query: cp.Query, timeout_s: float = _RESPONSE_TIMEOUT_S) -> Any:
        address, began = self.endpoint.address(), time.monotonic()
        try:
            client = self._take(address)
        except OutOfReach:  # our own hold on the directory looks like a service on another machine
            if why := self._records.why_held(began):
                raise NoService(why) from None
            raise
        client.deadline = time.monotonic() + timeout_s
        try:
            answer = client.ask(query, once=True)
        except TimeoutError:
            client.close()
            self._breaks += timeout_s >= _RESPONSE_TIMEOUT_S
            raise NoResponse(f"{self.endpoint.title} does not answer") from None
        except StateError:
            client.close()
            self.endpoint.dial().close()  # says so if it has died
            raise
        self._idle.append((address, client))
        return answer

    def read(self, query: cp.Query) -> Any:
        """If no service runs, the journal answers."""
        try:
            return self.ask(query)
        except NoService as error:
            if isinstance(error, NoResponse | OutOfReach) or not self.endpoint.directory:
                raise
            why = str(error)
        return self._records.ask(query, why)

    def _take(self, address: object) -> BlockingClient:
        with suppress(IndexError):
            while True:
                made_for, client = self._idle.pop()
                if made_for == address and not client.has_ended():
                    return client
                self._breaks += 1
                client.close()
        return BlockingClient(self.endpoint)

    def request_stop(self, query: cp.AwaitJobs | cp.AwaitPilots) -> None:
        """The controller carries it out whether or not we stay for the end."""
        self.ask(cp.Status())
        with suppress(NoResponse):
            self.ask(query, _STOP_TIMEOUT_S)

    def _controller(self) -> object:
        if self.endpoint.directory:
            return self.endpoint.address() or self._records.last_commit()
        self.ask(cp.Status())  # which notices a break
        return self._breaks

    def timeline(self, span_s: float | None = None) -> str:
        """It asks only for what is new, and draws only if something has moved."""
        with self._drawing:
            timeline, address = self._timeline, self._controller()
            if address != self._drawn_for:
                timeline.clear()
                self._drawn_for = address
            timeline.add(self.read(cp.ListTimelineEvents(timeline.upto, recent=True)))
            since = span_s and round(time.time() - span_s)
            basis = (address, timeline.upto, timeline.end, span_s, since)
            if basis != self._drawn[0]:
                self._drawn = basis, drawing.draw(timeline, _DRAWN_BANDS, span_s, time.time())
            return self._drawn[1]
