"""Drives the engines from the pilots' states: submits, polls, cancels and kills.

It acts only on what is committed. For each engine there is one poll for all its pilots, and one
cancel or kill for all that need it. Polls are frequent after a change, and then ever rarer.

A submit that fails for a reason that may pass is repeated, with growing gaps. If the engine may
have taken it all the same, that waits until a poll shows that it has not.
"""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from sexton.contain.startup import say
from sexton.controller.controller import Controller
from sexton.controller.operations import Operation
from sexton.controller.pilots import strays
from sexton.controller.pilots.engine_host import EngineHost, OnReply
from sexton.controller.pilots.files import PilotFiles
from sexton.core import pilots
from sexton.core.events import PilotPolled, PilotRefused, PilotSubmitted, Scale
from sexton.core.state import Unsaved
from sexton.model.pilots import Allocation, AllocationStatus, PilotRecord
from sexton.model.units import printable
from sexton.protocol.engine import EngineCall, EngineReply
from sexton.wire.loop import Timer

_SCALE_S = 0.5
# A submit that got no answer, or whose controller died, may take this long to show.
_IN_DOUBT_S = 20.0
# An allocation whose agents have all ended is given this long to end by itself.
_LINGER_S = 2.0
# A cancel or a kill that has had no effect in this time is sent again.
_REPEAT_S = 20.0
_FIRST_RETRY_S = 1.0
_MAX_RETRY_S = 60.0


class _Poller:
    def __init__(self, timer: Timer) -> None:
        self.timer = timer
        self.fastest_s, self.slowest_s = 0.5, 30.0
        self.changed_at = self.polled_at = -math.inf
        self.polling = False
        self.last_seen: object = None


class _Tracking:
    """What is known of a pilot only while this controller lives."""

    def __init__(self, now: float) -> None:
        self.since = now
        self.submitting = self.running = self.is_silent = False
        self.doubt = ""  # the error of a submit that the engine may have taken
        self.retry_at = -math.inf
        self.agentless_at: float | None = None
        self.gone_at: float | None = None
        self.last_stop: tuple[str, float] = ("", -math.inf)


class PilotManager:
    def __init__(
        self, controller: Controller, files: PilotFiles, on_child: Callable[[int], None]
    ) -> None:
        self._controller = controller
        self._cluster = controller.cluster
        self._loop, self._apply = controller.loop, controller.apply
        self.files = files
        self._host = EngineHost(self._loop, on_child, controller.shortages)
        self._engines: dict[str, _Poller] = {}
        self._tracking: dict[int, _Tracking] = {}
        self._timer, self._scaler = Timer(self._loop), Timer(self._loop)
        self._retrier = Timer(self._loop)
        self._last_said = ""
        for pilot in self._cluster.live_pilots.values():
            try:
                if pilot.address:
                    files.open(*pilot.address)
            except OSError as error:
                say(f"the agents of pilot {pilot.id} cannot come back: {error}")
        controller.commit_listeners.append(self._on_commit)
        self._loop.soon(self._review)

    def _on_commit(self, committed: Unsaved) -> None:
        for pilot in committed.pilots.values():
            if pilot.id not in self._cluster.live_pilots:
                self._tracking.pop(pilot.id, None)
                self.files.remove(pilot.id, keep_log=pilot.id in self._cluster.pilots)
        if committed.pilots or committed.nodes:
            self._timer.set(0, self._review)

    def _scale(self) -> None:
        if not self._controller.journal_error:
            self._apply(Scale())
        self._timer.set(0, self._review)

    def _review(self) -> None:
        controller, now = self._controller, self._loop.time()
        live = list(self._cluster.live_pilots.values())
        if any(pilot.request.auto for pilot in live) and not self._scaler.is_set:
            self._scaler.set(_SCALE_S, self._scale)
        with_agents: dict[int | None, list[str]] = {}
        for node in self._cluster.nodes.values():
            if node.is_present:
                with_agents.setdefault(node.info.pilot, []).append(node.presence)
        by_engine: dict[str, list[PilotRecord]] = {}
        retry_at = math.inf
        for pilot in live:
            if not pilot.request.auto:
                tracking = self._tracking.setdefault(pilot.id, _Tracking(now))
                if not pilot.submitted and now < tracking.retry_at:
                    retry_at = min(retry_at, tracking.retry_at)
                elif not pilot.submitted and not controller.journal_error:
                    self._submit(pilot)
                by_engine.setdefault(pilot.request.engine, []).append(pilot)
        if retry_at < math.inf:
            self._retrier.set(retry_at - now, self._review)
        for name, chosen in by_engine.items():
            engine = self._engines.setdefault(name, _Poller(Timer(self._loop)))
            self._stop(chosen, with_agents)
            last_seen = [
                (p.id, p.stop_mode, p.engine_id, p.suspended, with_agents.get(p.id)) for p in chosen
            ]
            if last_seen != engine.last_seen:
                engine.last_seen, engine.changed_at = last_seen, now
            self._plan_poll(name, engine)

    def _allocation(self, pilot: PilotRecord) -> Allocation:
        tracking = self._tracking.get(pilot.id)
        running = bool(pilot.joined or (tracking and tracking.running)) and not pilot.suspended
        is_live = pilot.id in self._cluster.live_pilots
        is_silent = bool(tracking and tracking.is_silent)
        name, directory = f"{self.files.prefix}{pilot.id}", self.files.directory(pilot.id)
        return Allocation(
            name, directory, pilot.request, pilot.engine_id, running, pilot.joined > 0,
            is_live, is_silent,
        )  # fmt: skip

    def _call(self, action: Any, allocations: Iterable[Allocation], then: OnReply) -> None:
        self._host.call(EngineCall(0, action, self.files.prefix, list(allocations)), then)

    def _submit(self, pilot: PilotRecord) -> None:
        controller = self._controller
        try:
            is_local = pilot.request.engine == "local" or pilot.request.tunnel
            address = self.files.open("127.0.0.1" if is_local else "0.0.0.0")
            self.files.prepare(pilot, address)
        except OSError as error:
            controller.apply(PilotRefused(pilot.id, printable(f"cannot prepare it: {error}")))
            return
        controller.apply(PilotSubmitted(pilot.id, address))
        if controller.commit():
            self._tracking[pilot.id].submitting = True
            self._call("submit", [self._allocation(pilot)], partial(self._on_submitted, pilot))
        else:
            controller.apply(PilotRefused(pilot.id, controller.commit_error))

    def _on_submitted(self, pilot: PilotRecord, reply: EngineReply | None) -> None:
        if tracking := self._tracking.get(pilot.id):
            tracking.submitting, tracking.since = False, self._loop.time()
        if reply:
            self._learn_intervals(pilot.request.engine, reply)
        if reply and reply.in_doubt and tracking:
            tracking.doubt = printable(reply.error)
            self._engines[pilot.request.engine].changed_at = tracking.since
            self._say_once(pilot, tracking.doubt)
            words = f"it may have been submitted: {tracking.doubt}"
            self._apply(PilotPolled(pilot.id, AllocationStatus("", "unknown", words)))
        elif reply and reply.temporary and tracking:
            self._retry(pilot, tracking, printable(reply.error))
        elif reply and reply.error:
            self._apply(PilotRefused(pilot.id, printable(reply.error)))
        elif reply and reply.engine_id:
            self._apply(PilotPolled(pilot.id, AllocationStatus(reply.engine_id, "pending")))
        self._timer.set(0, self._review)

    def _retry(self, pilot: PilotRecord, tracking: _Tracking, why: str) -> None:
        gap_s = min(_FIRST_RETRY_S * 2 ** min(pilot.refusals, 10), _MAX_RETRY_S)
        tracking.doubt, tracking.retry_at = "", self._loop.time() + gap_s
        self._say_once(pilot, why)
        self._apply(PilotRefused(pilot.id, why, temporary=True))

    def _say_once(self, pilot: PilotRecord, why: str) -> None:
        """A run has no `pilot list`, and would wait without a word."""
        if why != self._last_said and not pilot.stop_mode:
            self._last_said = why
            say(f"pilot {pilot.id} will be tried again: {why}")

    def _learn_intervals(self, name: str, reply: EngineReply) -> None:
        self._engines[name].fastest_s = reply.fastest_s
        self._engines[name].slowest_s = reply.slowest_s

    def _stop(self, chosen: list[PilotRecord], with_agents: dict[int | None, list[str]]) -> None:
        """An agent that still answers is left to end by itself, as a cancel is never a kill."""
        now = self._loop.time()
        due: dict[str, list[PilotRecord]] = {}
        # Those that are still being submitted are waited for, so that one call does for all.
        waiting = any(p.stop_mode and self._tracking[p.id].submitting for p in chosen)
        for pilot in chosen:
            tracking = self._tracking[pilot.id]
            agentless = pilot.id not in with_agents and not pilots.nodes_to_come(pilot)
            tracking.agentless_at = (tracking.agentless_at or now) if agentless else None
            linger_s = _LINGER_S if pilot.joined else 0
            lingered = tracking.agentless_at and now >= tracking.agentless_at + linger_s
            stop_mode = "kill" if pilot.stop_mode == "kill" else "cancel" if lingered else None
            if waiting and stop_mode == "cancel":
                continue
            sent, sent_at = tracking.last_stop
            if stop_mode and pilot.engine_id and (stop_mode != sent or now > sent_at + _REPEAT_S):
                tracking.last_stop = stop_mode, now
                due.setdefault(stop_mode, []).append(pilot)
        for stop_mode, some in due.items():
            then = partial(self._on_stop_sent, some[0].request.engine)
            self._call(stop_mode, map(self._allocation, some), then)

    def _on_stop_sent(self, name: str, reply: EngineReply | None) -> None:
        if reply and reply.error:
            say(printable(reply.error))
        self._engines[name].changed_at = self._loop.time()
        self._timer.set(0, self._review)

    def _plan_poll(self, name: str, engine: _Poller) -> None:
        if engine.polling:
            return
        now, quiet_s = self._loop.time(), max(0, engine.polled_at - engine.changed_at)
        gap_s = min(max(quiet_s / 2, engine.fastest_s), engine.slowest_s)
        silences = pilots.silences(self._cluster, name).values()
        silent_in_s, allowed_s = min(silences, default=(math.inf, math.inf))
        if silent_in_s <= 0:  # its pilot may be suspended, which we must know within its lease
            gap_s = min(gap_s, max(allowed_s / 2, engine.fastest_s))
        due = max(engine.polled_at + gap_s, engine.changed_at + engine.fastest_s / 4)
        doubts_end = (t.since + _IN_DOUBT_S + 0.1 for t in self._tracking.values() if t.doubt)
        due = min([due, *(at for at in doubts_end if at > engine.polled_at)])
        if 0 < silent_in_s < due - now:  # by then it has most likely been heard
            engine.timer.set(silent_in_s + 0.1, partial(self._plan_poll, name, engine))
        else:
            engine.timer.set(max(0, due - now), partial(self._poll, name, engine))

    def _poll(self, name: str, engine: _Poller) -> None:
        chosen = [
            pilot
            for pilot in self._cluster.live_pilots.values()
            if pilot.request.engine == name and pilot.submitted
            if pilot.id in self._tracking and not self._tracking[pilot.id].submitting
        ]
        if chosen:
            engine.polling, silences = True, pilots.silences(self._cluster, name)
            for pilot in chosen:
                is_overdue = pilot.id in silences and silences[pilot.id].in_s <= 0
                self._tracking[pilot.id].is_silent = pilot.suspended or is_overdue
            then = partial(self._on_polled, name, chosen, self._loop.time())
            self._call("poll", map(self._allocation, chosen), then)

    def _on_polled(
        self, name: str, chosen: list[PilotRecord], asked_at: float, reply: EngineReply | None
    ) -> None:
        engine, now = self._engines[name], self._loop.time()
        engine.polling, engine.polled_at = False, now
        self._timer.set(0, self._review)
        if reply is None:
            return
        self._learn_intervals(name, reply)
        for pilot in chosen:
            tracking = self._tracking.get(pilot.id)
            polled = reply.statuses.get(f"{self.files.prefix}{pilot.id}")
            if tracking is None:
                continue
            if reply.error or (polled and polled.state == "unknown"):
                why = polled.words if polled else reply.error
                polled = AllocationStatus("", "unknown", f"{name} cannot be asked: {why}")
            elif polled is None and (pilot.engine_id or asked_at > tracking.since + _IN_DOUBT_S):
                has_run = pilot.engine_id or pilot.joined or self.files.log(pilot.id, 1) is not None
                if tracking.doubt and not has_run:
                    self._retry(pilot, tracking, tracking.doubt)
                    continue
                polled = AllocationStatus("", "gone", f"{name} does not list it")
            if polled and not self._awaits_reports(pilot, polled, tracking):
                tracking.running |= polled.state == "running"
                if lacking := self._lacks_a_node(pilot, polled):
                    polled.state, polled.words = "hopeless", "one of its nodes did not start"
                if (polled.state == "gone" or lacking) and not pilot.stop_mode:
                    words = self.files.log_tail(pilot)
                    polled.words += f": {words}" if words else ""
                polled.words = printable(polled.words)
                self._apply(PilotPolled(pilot.id, polled))

    def _lacks_a_node(self, pilot: PilotRecord, polled: AllocationStatus) -> bool:
        """More of its nodes have ended than have joined and gone."""
        if not polled.ended or pilot.joined >= pilot.request.nodes:
            return False
        joined = pilots.nodes_of(self._cluster, pilot)
        return polled.ended > sum(node.presence != "connected" for node in joined)

    def _awaits_reports(
        self, pilot: PilotRecord, polled: AllocationStatus, tracking: _Tracking
    ) -> bool:
        """An agent that is still connected may have reports under way, or be sweeping."""
        joined = pilots.nodes_of(self._cluster, pilot) if polled.state == "gone" else []
        if not any(node.presence == "connected" for node in joined):
            return False
        tracking.gone_at = tracking.gone_at or self._loop.time()
        return self._loop.time() < tracking.gone_at + _LINGER_S

    def find_strays(self, fix: bool) -> Operation:
        """For the audit: allocations that an engine has, and for which no pilot is live."""
        search = strays.StraySearch(self._controller, self.files, self._allocation, self._call)
        return search.run(fix)

    def close(self) -> None:
        self._host.close()
        self.files.close()
