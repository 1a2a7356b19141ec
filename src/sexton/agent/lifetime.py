"""When an agent in an allocation leaves of its own accord."""

from collections.abc import Callable
from functools import partial

from sexton.agent.session import Session
from sexton.contain.startup import say
from sexton.model.pilots import margin_s
from sexton.wire.loop import Loop, Timer

_LOOK_S = 0.25
_FIRST_CONTACT_S = 30.0
_LEASES = 3
_SHORTEST_ABSENCE_S = 10.0


def end_in_time(loop: Loop, session: Session, left_s: float) -> None:
    """Jobs get the first part of the margin as their grace, and their reports the rest."""
    margin = margin_s(left_s)
    session.ends_at = loop.time() + left_s - margin
    leave = partial(session.leave, why="its time limit is near", is_time_up=True)
    Timer(loop).set(left_s - margin, partial(leave, "cancel"))
    Timer(loop).set(left_s - margin / 3, partial(leave, "kill"))


class ControllerWatchdog:
    """A pilot whose controller is gone for good must not burn its hours.

    It counts looks rather than time, and so not the time in which it was itself frozen.
    """

    def __init__(
        self,
        loop: Loop,
        session: Session,
        lease_s: float,
        closed_s: float | None,
        port_is_closed: Callable[[], bool],
    ) -> None:
        self._session = session
        self._absence_s = max(_LEASES * lease_s, _SHORTEST_ABSENCE_S)
        self._closed_s = closed_s
        self._port_is_closed = port_is_closed
        self._alone_s = 0.0
        self._timer = Timer(loop)
        self._look()

    def _look(self) -> None:
        session = self._session
        self._alone_s = 0 if session.peer else self._alone_s + _LOOK_S
        limit_s = self._absence_s if session.has_joined else _FIRST_CONTACT_S
        if self._closed_s is not None and self._port_is_closed():
            limit_s = min(limit_s, self._closed_s)
        if self._alone_s <= limit_s:
            self._timer.set(1 if session.peer else _LOOK_S, self._look)
            return
        say(f"leaving, as the controller has been out of reach for {self._alone_s:.0f} s")
        session.lease_s = None  # so that it does not wait for the controller to take its reports
        session.leave("cancel", "its controller is gone")
