"""Keeps an agent connected to its controller, through any number of failures."""

import random
from collections.abc import Callable

from sexton.agent import recovery
from sexton.agent.agent import NodeAgent
from sexton.contain import rundir
from sexton.contain.startup import say
from sexton.protocol.agent import Refuse, ToAgent, Welcome
from sexton.wire import greetings, stream
from sexton.wire.connection import Handlers, MessageStream, StreamOpener
from sexton.wire.loop import Timer

_FIRST_PAUSE_S = 0.02
_MAX_LOCAL_PAUSE_S = 0.2
_MAX_REMOTE_PAUSE_S = 5.0
_GREETING_S = 10.0
# A pilot leaves when it has had no controller for this long: at first, and once it has joined.
_FIRST_CONTACT_S = 30.0
_ABSENT_LEASES = 3
_MIN_ABSENCE_S = 10.0
_CHECK_S = 0.25


class GiveUp(Exception):
    """No controller will ever take this agent."""


class Reconnector:
    def __init__(
        self, node: NodeAgent, connect: Callable[[], StreamOpener], leave_why: str | None = None
    ) -> None:
        """`connect` may block, and raises OSError or GiveUp.

        With `leave_why`, the agent joins only to report what the last one left, and then leaves.
        """
        self._node = node
        self.loop, self.session, self._remote = node.config.loop, node.session, node.config.remote
        self._connect = connect
        self._leave_why = leave_why
        self._pause_s = _FIRST_PAUSE_S
        self._connection: MessageStream | None = None
        self._timer = Timer(self.loop)
        self._last_logged = ""
        self._is_welcomed = self.gave_up = self.port_is_closed = False
        self._try()

    def _log(self, text: str) -> None:
        """A line is not repeated, and a local agent stays quiet."""
        if text != self._last_logged and self._remote:
            say(text)
        self._last_logged = text

    def _try(self) -> None:
        def connect() -> StreamOpener | Exception:
            try:
                return self._connect()
            except (OSError, GiveUp) as error:
                return error

        self.loop.in_thread(connect, self._on_connected)

    def _on_connected(self, opener: StreamOpener | Exception) -> None:
        self.port_is_closed = isinstance(opener, ConnectionRefusedError)
        if isinstance(opener, GiveUp):
            self._give_up(str(opener))
        elif isinstance(opener, Exception):
            self._retry(str(opener))
        else:
            self._connection = MessageStream(opener, "agent", self._on_greeted, self._on_failed)
            lease_s = self.session.lease_s or 10 * _GREETING_S
            self._timer.set(min(_GREETING_S, lease_s / 2), lambda: self._retry("no answer"))

    def _on_greeted(self, connection: MessageStream, _: str) -> Handlers:
        # Until a remote agent knows its lease, only this timer would notice a dead connection.
        if not self._remote or self.session.lease_s:
            self._timer.clear()
        self._node.connect(connection, lambda: self._retry("the controller is silent"))
        return ToAgent, self._receive, lambda: self._retry("the connection closed")

    def _on_failed(self, error: Exception | None) -> None:
        if self.session.peer:
            return  # its end is reported next
        if isinstance(error, greetings.Mismatch):
            self._give_up(str(error))
        elif isinstance(error, stream.TlsRejected) and not self.session.has_joined:
            self._give_up(f"the access file is not for the service that answered ({error})")
        else:
            self._retry("the connection closed")

    def _receive(self, messages: list[ToAgent]) -> None:
        if isinstance(messages[0], Refuse):
            self._on_refused(messages[0])
            return
        if not self._is_welcomed and any(isinstance(each, Welcome) for each in messages):
            self._timer.clear()
            self._log(f"joined as {self._node.info.name}")
            self._is_welcomed, self._pause_s = True, _FIRST_PAUSE_S
        self.session.receive(messages)
        if self._leave_why and self.session.has_joined and not self.session.leaving:
            self.session.leave("drain", self._leave_why, orderly=False)

    def _on_refused(self, refuse: Refuse) -> None:
        holder, may_clear = refuse.holder, refuse.for_now or self.session.has_joined
        if holder and recovery.is_dead(holder):
            rundir.clear_abandoned()
            self.session.replaces = holder.spool
            self._retry("the last agent of this name is dead")
        elif may_clear or (holder and recovery.may_predate_boot(holder)):
            self._retry(refuse.why)
        else:
            self._give_up(refuse.why)

    def _close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection, self._is_welcomed = None, False
        self._timer.clear()
        self._node.disconnect()

    def _retry(self, why: str) -> None:
        self._close()
        if not self.session.leaving:
            self._log(f"{why}; trying again")
        max_s = _MAX_REMOTE_PAUSE_S if self._remote else _MAX_LOCAL_PAUSE_S
        self._pause_s = min(self._pause_s * 2, max_s, (self.session.lease_s or 1e9) / 10)
        self._timer.set(self._pause_s * random.uniform(0.5, 1), self._try)

    def rejoin(self, why: str) -> None:
        """So that the controller hears anew what a join tells it."""
        if self.session.peer:
            self._retry(why)

    def _give_up(self, why: str) -> None:
        self._close()
        say(why)
        self.gave_up = True
        self.session.leave("cancel", why)

    def finish(self) -> None:
        if self._connection:
            self._connection.finish()


class ControllerWatchdog:
    """Ends a pilot whose controller is gone for good, so that it does not waste its hours.

    It counts checks rather than time, and so not the time in which it was itself frozen.
    """

    def __init__(self, reconnector: Reconnector, lease_s: float, closed_s: float | None) -> None:
        """`closed_s` is a shorter limit, which holds while the controller's port is closed."""
        self._reconnector = reconnector
        self._absence_s = max(_ABSENT_LEASES * lease_s, _MIN_ABSENCE_S)
        self._closed_s = closed_s
        self._alone_s = 0.0
        self._timer = Timer(reconnector.loop)
        self._check()

    def _check(self) -> None:
        session = self._reconnector.session
        self._alone_s = 0 if session.peer else self._alone_s + _CHECK_S
        limit_s = self._absence_s if session.has_joined else _FIRST_CONTACT_S
        if self._closed_s is not None and self._reconnector.port_is_closed:
            limit_s = min(limit_s, self._closed_s)
        if self._alone_s <= limit_s:
            self._timer.set(1 if session.peer else _CHECK_S, self._check)
            return
        hint = (
            "" if session.has_joined else "; open a route, or give an ssh pilot the option tunnel"
        )
        say(f"leaving, as the controller has been out of reach for {self._alone_s:.0f} s{hint}")
        session.lease_s = None  # so that it does not wait for the controller to take its reports
        session.leave("cancel", "its controller is gone")
