"""Keeps an agent connected to its controller, through any number of failures."""

import random
from collections.abc import Callable

from sexton.agent import recovery
from sexton.agent.agent import NodeAgent
from sexton.agent.session import Session
from sexton.contain import rundir
from sexton.contain.startup import say
from sexton.protocol.agent import Refuse, ToAgent, Welcome
from sexton.wire.connection import Handlers, MessageStream
from sexton.wire.greetings import Mismatch
from sexton.wire.loop import Callback, Loop, Timer
from sexton.wire.stream import ByteStream

Opener = Callable[[Callable[[bytearray], None], Callback], ByteStream]

_FIRST_PAUSE_S = 0.02
_GREETING_S = 10.0


class GiveUp(Exception):
    """No controller will ever take this agent."""


class Reconnector:
    def __init__(
        self,
        loop: Loop,
        node: NodeAgent,
        reach: Callable[[], Opener],
        longest_pause_s: float,
        quiet: bool,
    ) -> None:
        """`reach` may block, and raises OSError or GiveUp."""
        self._loop = loop
        self._node = node
        self._session = node.session
        self._session.on_silence = lambda: self._lose("the controller is silent")
        self._reach = reach
        self._longest_pause_s = longest_pause_s
        self._quiet = quiet
        self._pause_s = _FIRST_PAUSE_S
        self._connection: MessageStream | None = None
        self._timer = Timer(loop)
        self._said = ""
        self.gave_up = False
        self._dial()

    def _say(self, text: str) -> None:
        if text != self._said and not self._quiet:
            say(text)
        self._said = text

    def _dial(self) -> None:
        def reach() -> Opener | Exception:
            try:
                return self._reach()
            except (OSError, GiveUp) as error:
                return error

        self._loop.in_thread(reach, self._on_reached)

    def _on_reached(self, opener: Opener | Exception) -> None:
        if isinstance(opener, GiveUp):
            self._give_up(str(opener))
        elif isinstance(opener, Exception):
            self._lose(str(opener))
        else:
            self._connection = MessageStream(opener, "agent", self._on_greeted, self._on_failed)
            lease_s = self._session.lease_s or 10 * _GREETING_S
            self._timer.set(min(_GREETING_S, lease_s / 2), lambda: self._lose("no answer"))

    def _on_greeted(self, connection: MessageStream, _: str) -> Handlers:
        if self._quiet or self._session.lease_s:  # or else nothing would notice a link that died
            self._timer.clear()
        self._node.connect(connection)
        return ToAgent, self._receive, lambda: self._lose("the connection closed")

    def _on_failed(self, error: Exception | None) -> None:
        if self._session.peer:
            return  # its end is reported next
        wrong_keys = type(error).__module__ == "ssl" and "EOF" not in str(error)
        if isinstance(error, Mismatch):
            self._give_up(str(error))
        elif wrong_keys and not self._session.has_joined:
            reason = getattr(error, "reason", error)
            self._give_up(f"the access file is not for the service that answered ({reason})")
        else:
            self._lose("the connection closed")

    def _receive(self, messages: list[ToAgent]) -> None:
        if isinstance(messages[0], Refuse):
            self._on_refused(messages[0])
            return
        if self._said != "joined" and any(isinstance(each, Welcome) for each in messages):
            self._timer.clear()
            self._say(f"joined as {self._node.info.name}")
            self._said, self._pause_s = "joined", _FIRST_PAUSE_S
        self._session.receive(messages)

    def _on_refused(self, refuse: Refuse) -> None:
        holder = refuse.holder
        if holder and recovery.is_dead(holder):
            rundir.clear_abandoned()
            self._session.replaces = holder.spool
            self._lose("the last agent of this name is dead")
        elif (
            refuse.for_now
            or self._session.has_joined
            or (holder and recovery.may_predate_boot(holder))
        ):
            self._lose(refuse.why)
        else:
            self._give_up(refuse.why)

    def _close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None
        self._timer.clear()
        self._node.disconnect()

    def _lose(self, why: str) -> None:
        self._close()
        if not self._session.leaving:
            self._say(f"{why}; trying again")
        longest_s = min(self._longest_pause_s, (self._session.lease_s or 1e9) / 10)
        self._pause_s = min(self._pause_s * 2, longest_s)
        self._timer.set(self._pause_s * random.uniform(0.5, 1), self._dial)

    def _give_up(self, why: str) -> None:
        self._close()
        say(why)
        self.gave_up = True
        self._session.leave("cancel", why)

    def finish(self) -> None:
        if self._connection:
            self._connection.finish()


_LOOK_S = 0.25
_FIRST_CONTACT_S = 30.0
_LEASES = 3
_SHORTEST_ABSENCE_S = 10.0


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
