"""Drives the engines from the pilots' states: submits, polls, cancels and kills.

It acts only on what is committed. For each engine there is one poll for all its pilots, and one
cancel or kill for all that need it. Polls are frequent after a change, and then ever rarer.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from sexton.controller.controller import Chore, Controller
from sexton.controller.pilots.engine_host import EngineHost
from sexton.controller.pilots.files import Harbour
from sexton.core import pilots
from sexton.core.events import PilotHandedOver, PilotRefused, PilotSeen, Scale
from sexton.model.pilots import Allocation, Call, Pilot, Reply, Sighting
from sexton.model.units import printable
from sexton.wire.loop import Timer

_SCALE_S = 0.5
# A submit that was under way when its controller died may take this long to show.
_IN_DOUBT_S = 20.0
# An allocation whose agents have all ended is given this long to end by itself.
_LINGER_S = 2.0
# A cancel or a kill that has had no effect in this time is said again.
_REPEAT_S = 20.0
_CENSUS_S = 20.0


class _Engine:
    def __init__(self, timer: Timer) -> None:
        self.timer = timer
        self.fastest_s, self.slowest_s = 0.5, 30.0
        self.changed_at = self.polled_at = -math.inf
        self.polling = False
        self.situation: object = None


class _Note:
    """What is known of a pilot only while this controller lives."""

    def __init__(self, now: float) -> None:
        self.since = now
        self.submitting = self.running = False
        self.unmanned_at: float | None = None
        self.gone_at: float | None = None
        self.told: tuple[str, float] = ("", -math.inf)


class Fleet:
    def __init__(
        self, controller: Controller, harbour: Harbour, on_child: Callable[[int], None]
    ) -> None:
        self._controller = controller
        self._world = controller.world
        self._loop = controller.loop
        self.harbour = harbour
        self._host = EngineHost(self._loop, on_child)
        self._engines: dict[str, _Engine] = {}
        self._notes: dict[int, _Note] = {}
        self._timer, self._scaler = Timer(self._loop), Timer(self._loop)
        self._epoch = -1
        for pilot in self._world.live_pilots.values():
            try:
                if pilot.door:
                    harbour.open(*pilot.door)
            except OSError as error:
                controller.log(f"the agents of pilot {pilot.id} cannot come back: {error}")
        controller.observers.append(self._observe)
        self._loop.soon(self._review)

    def on_committed(self, changed: list[Pilot]) -> None:
        for pilot in changed:
            if pilot.id not in self._world.live_pilots:
                self._notes.pop(pilot.id, None)
                self.harbour.retire(pilot.id, keep_log=pilot.id in self._world.pilots)
        self._timer.set(0, self._review)

    def _observe(self) -> None:
        """After every batch, so it must be cheap."""
        if self._epoch != self._world.comings_and_goings:
            self._epoch = self._world.comings_and_goings
            self._timer.set(0, self._review)

    def _scale(self) -> None:
        if not self._controller.trouble:
            self._controller.apply(Scale())
        self._timer.set(0, self._review)

    def _review(self) -> None:
        controller, now = self._controller, self._loop.time()
        live = list(self._world.live_pilots.values())
        if any(pilot.request.auto for pilot in live) and not self._scaler.is_set:
            self._scaler.set(_SCALE_S, self._scale)
        manned: dict[int | None, list[str]] = {}
        for node in self._world.nodes.values():
            if node.presence in ("connected", "away"):
                manned.setdefault(node.offer.pilot, []).append(node.presence)
        by_engine: dict[str, list[Pilot]] = {}
        for pilot in live:
            if not pilot.request.auto:
                self._notes.setdefault(pilot.id, _Note(now))
                if not pilot.handed_over and not controller.trouble:
                    self._submit(pilot)
                by_engine.setdefault(pilot.request.engine, []).append(pilot)
        for name, those in by_engine.items():
            engine = self._engines.setdefault(name, _Engine(Timer(self._loop)))
            self._stop(those, manned)
            situation = [(p.id, p.verb, p.engine_id, manned.get(p.id)) for p in those]
            if situation != engine.situation:
                engine.situation, engine.changed_at = situation, now
            self._plan_poll(name, engine)

    def _allocation(self, pilot: Pilot) -> Allocation:
        note = self._notes.get(pilot.id)
        running = bool(pilot.joined or (note and note.running))
        name, directory = f"{self.harbour.prefix}{pilot.id}", self.harbour.directory(pilot.id)
        return Allocation(
            name, directory, pilot.request, pilot.engine_id, running, pilot.joined > 0
        )

    def _call(self, verb: Any, those: list[Pilot], then: Callable[[Reply | None], None]) -> None:
        self._host.call(
            Call(0, verb, self.harbour.prefix, list(map(self._allocation, those))), then
        )

    def _submit(self, pilot: Pilot) -> None:
        controller = self._controller
        try:
            door = self.harbour.open("127.0.0.1" if pilot.request.engine == "local" else "0.0.0.0")
            self.harbour.prepare(pilot, door)
        except OSError as error:
            controller.apply(PilotRefused(pilot.id, printable(f"cannot prepare it: {error}")))
            return
        controller.apply(PilotHandedOver(pilot.id, door))
        if controller.commit():
            self._notes[pilot.id].submitting = True
            self._call("submit", [pilot], partial(self._on_submitted, pilot))
        else:
            controller.apply(PilotRefused(pilot.id, controller.stall))

    def _on_submitted(self, pilot: Pilot, reply: Reply | None) -> None:
        if note := self._notes.get(pilot.id):
            note.submitting, note.since = False, self._loop.time()
        if reply:
            self._learn_pace(pilot.request.engine, reply)
        if reply and reply.error:
            self._controller.apply(PilotRefused(pilot.id, printable(reply.error)))
        elif reply and reply.engine_id:
            self._controller.apply(PilotSeen(pilot.id, Sighting(reply.engine_id, "pending")))
        self._timer.set(0, self._review)

    def _learn_pace(self, name: str, reply: Reply) -> None:
        self._engines[name].fastest_s = reply.fastest_s
        self._engines[name].slowest_s = reply.slowest_s

    def _stop(self, those: list[Pilot], manned: dict[int | None, list[str]]) -> None:
        """An agent that still answers is left to end by itself, as a cancel is never a kill."""
        now = self._loop.time()
        due: dict[str, list[Pilot]] = {}
        # Those that are still being submitted are waited for, so that one call does for all.
        waiting = any(p.verb and self._notes[p.id].submitting for p in those)
        for pilot in those:
            note = self._notes[pilot.id]
            unmanned = pilot.id not in manned and (
                pilot.verb or pilot.joined >= pilot.request.nodes
            )
            note.unmanned_at = (note.unmanned_at or now) if unmanned else None
            lingered = note.unmanned_at and now >= note.unmanned_at + _LINGER_S * bool(pilot.joined)
            verb = "kill" if pilot.verb == "kill" else "cancel" if lingered else None
            if waiting and verb == "cancel":
                continue
            if (
                verb
                and pilot.engine_id
                and (verb != note.told[0] or now > note.told[1] + _REPEAT_S)
            ):
                note.told = verb, now
                due.setdefault(verb, []).append(pilot)
        for verb, chosen in due.items():
            self._call(verb, chosen, partial(self._on_told, chosen[0].request.engine))

    def _on_told(self, name: str, reply: Reply | None) -> None:
        if reply and reply.error:
            self._controller.log(printable(reply.error))
        self._engines[name].changed_at = self._loop.time()
        self._timer.set(0, self._review)

    def _plan_poll(self, name: str, engine: _Engine) -> None:
        if not engine.polling:
            quiet_s = max(0, engine.polled_at - engine.changed_at)
            gap_s = min(max(quiet_s / 2, engine.fastest_s), engine.slowest_s)
            due = max(engine.polled_at + gap_s, engine.changed_at + engine.fastest_s / 4)
            engine.timer.set(max(0, due - self._loop.time()), partial(self._poll, name, engine))

    def _poll(self, name: str, engine: _Engine) -> None:
        those = [
            pilot
            for pilot in self._world.live_pilots.values()
            if pilot.request.engine == name and pilot.handed_over
            if pilot.id in self._notes and not self._notes[pilot.id].submitting
        ]
        if those:
            engine.polling = True
            self._call("poll", those, partial(self._on_polled, name, those))

    def _on_polled(self, name: str, those: list[Pilot], reply: Reply | None) -> None:
        engine, now = self._engines[name], self._loop.time()
        engine.polling, engine.polled_at = False, now
        self._timer.set(0, self._review)
        if reply is None:
            return
        self._learn_pace(name, reply)
        for pilot in those:
            note = self._notes.get(pilot.id)
            sighting = reply.sightings.get(f"{self.harbour.prefix}{pilot.id}")
            if note is None:
                continue
            if reply.error:  # which says nothing of the allocation
                sighting = Sighting("", "pending", f"{name} cannot be asked: {reply.error}")
            elif sighting is None and (pilot.engine_id or now > note.since + _IN_DOUBT_S):
                sighting = Sighting("", "gone", f"{name} does not list it")
            if sighting and not self._has_more_to_say(pilot, sighting, note):
                note.running |= sighting.state == "running"
                if lacking := self._lacks_a_node(pilot, sighting):
                    sighting.state, sighting.words = "hopeless", "one of its nodes did not start"
                if (sighting.state == "gone" or lacking) and not pilot.verb:
                    words = self.harbour.last_words(pilot)
                    sighting.words += f": {words}" if words else ""
                sighting.words = printable(sighting.words)
                self._controller.apply(PilotSeen(pilot.id, sighting))

    def _lacks_a_node(self, pilot: Pilot, sighting: Sighting) -> bool:
        """More of its nodes have ended than have joined and gone."""
        if not sighting.ended or pilot.joined >= pilot.request.nodes:
            return False
        nodes = pilots.nodes_of(self._world, pilot)
        return sighting.ended > sum(node.presence != "connected" for node in nodes)

    def _has_more_to_say(self, pilot: Pilot, sighting: Sighting, note: _Note) -> bool:
        """An agent that is still connected may have reports under way, or be sweeping."""
        nodes = pilots.nodes_of(self._world, pilot) if sighting.state == "gone" else []
        if not any(node.presence == "connected" for node in nodes):
            return False
        note.gone_at = note.gone_at or self._loop.time()
        return self._loop.time() < note.gone_at + _LINGER_S

    def census(self, fix: bool) -> Chore:
        """For the audit: allocations that an engine has, and for which no pilot is live."""
        world, replies = self._world, dict[str, Reply | None]()
        known: dict[str, list[Pilot]] = {}
        for pilot in world.pilots.values():
            if pilot.handed_over:
                known.setdefault(pilot.request.engine, []).append(pilot)
        live = {f"{self.harbour.prefix}{each}" for each in world.live_pilots}
        newest = pilots.next_id(world)

        def on_reply(name: str, reply: Reply | None) -> None:
            replies[name] = reply
            self._controller.wake()

        for name, those in known.items():
            self._call("poll", those[::-1], partial(on_reply, name))
        yield from self._controller.until(lambda: len(replies) == len(known), _CENSUS_S)
        findings = []
        for name, those in known.items():
            reply = replies.get(name)
            if reply is None or reply.error:
                why = reply.error if reply else "no answer"
                findings.append(
                    ("unreachable", name, f"the engine could not be asked: {why}", False)
                )
                continue
            live |= {f"{self.harbour.prefix}{each}" for each in world.pilots if each >= newest}
            for tag, sighting in reply.sightings.items():
                if sighting.state == "gone" or tag in live:
                    continue
                text = f"{name} has the allocation {sighting.engine_id} ({tag}), of no live pilot"
                findings.append(("stray_allocation", name, text, fix))
                if fix:
                    directory = self.harbour.directory(tag.removeprefix(self.harbour.prefix))
                    running = sighting.state == "running"
                    stray = Allocation(
                        tag, directory, those[-1].request, sighting.engine_id, running
                    )
                    self._host.call(Call(0, "kill", self.harbour.prefix, [stray]), lambda _: None)
        return findings

    def close(self) -> None:
        self._host.close()
        self.harbour.close()
