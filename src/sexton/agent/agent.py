"""The agent: gives each lane a slot, keeps idle slots for reuse, and winds the node up.

It never blocks on a child and runs no user code.
"""

import math
import signal
from collections.abc import Callable, Hashable

from sexton.agent.command_slot import CommandSlot
from sexton.agent.forks import Family
from sexton.agent.keeper import Site
from sexton.agent.slot import Slot
from sexton.agent.worker_slot import WorkerSlot
from sexton.contain.sweep import STUCK_AFTER_S
from sexton.contain.trees import containment
from sexton.model.jobs import UNIT, Command, Context
from sexton.model.messages import Assign, Define, FromAgent, StopAttempt, ToAgent
from sexton.wire.loop import Loop, Timer


class Agent:
    def __init__(
        self,
        loop: Loop,
        name: str,
        cpus: int,
        instance: str,
        blobs: str,
        report: Callable[[FromAgent], None],
    ) -> None:
        subreaper = containment() == "subreaper"
        family = Family(loop, instance, blobs, subreaper)
        self.site = Site(loop, family, name, instance, blobs, subreaper)
        self.failed_starts: dict[Hashable, int] = {}
        self._report = report
        self._most_workers = math.ceil(cpus / UNIT)
        self._contexts: dict[int, Context] = {}
        self._slots: set[Slot] = set()
        self._lanes: dict[int, Slot] = {}
        self._idle: dict[Slot, None] = {}  # the longest idle first
        self._closing: Callable[[bool], None] | None = None
        self._force = False

    def report(self, message: FromAgent) -> None:
        self._report(message)

    def receive(self, message: ToAgent) -> None:
        if type(message) is Assign:
            slot = self._lanes.get(message.lane) or self._take_slot(message)
            slot.give(message, self._contexts[message.context])
        elif isinstance(message, Define):
            if message.forget_others:
                self._contexts.clear()
            self._contexts[message.context.id] = message.context
        elif isinstance(message, StopAttempt) and message.lane in self._lanes:
            self._stop(self._lanes[message.lane], message)

    def _stop(self, slot: Slot, order: StopAttempt) -> None:
        for assign in slot.attempts:
            if assign.attempt == order.attempt:
                graces = {"withdraw": None, "cancel": assign.options.grace_s, "kill": 0.0}
                slot.stop(order.attempt, graces[order.verb])
                return

    def _take_slot(self, assign: Assign) -> Slot:
        options = assign.options
        is_command = isinstance(assign.task, Command)
        key = None if is_command else (assign.context, options.cpus, options.env)
        for slot in reversed(self._idle):
            if slot.key == key:
                del self._idle[slot]
                break
        else:
            if not is_command:
                self._make_room()
            slot = CommandSlot(self) if is_command else WorkerSlot(self, key)
            self._slots.add(slot)
        slot.lane = assign.lane
        self._lanes[assign.lane] = slot
        return slot

    def _make_room(self) -> None:
        """Idle workers of another environment give way, so that their number stays bounded."""
        spare = [slot for slot in self._idle if slot.key is not None]
        busy = sum(slot.key is not None for slot in self._lanes.values())
        for slot in spare[: max(0, len(spare) + busy + 1 - self._most_workers)]:
            slot.retire(force=False)

    def review(self, slot: Slot) -> None:
        if not slot.attempts and slot.lane is not None:
            del self._lanes[slot.lane]
            slot.lane = None
        if slot.retiring:
            self._idle.pop(slot, None)
        elif not slot.attempts:
            self._idle[slot] = None
        if slot.closed:
            self._slots.discard(slot)
        if self._closing:
            self.site.loop.soon(self._wind_up)

    def close(self, force: bool, then: Callable[[bool], None]) -> None:
        """Call it once every attempt has been told to stop. `then` learns whether all is gone."""
        self._closing = then
        self._force |= force
        for slot in list(self._slots):
            if not slot.attempts and (force or not slot.retiring):
                slot.retire(self._force)
        self.site.loop.soon(self._wind_up)

    def _wind_up(self) -> None:
        for slot in list(self._idle):
            slot.retire(self._force)
        if not self._closing or not all(slot.stuck for slot in self._slots):
            return
        then, self._closing = self._closing, None
        clean = not self._slots
        for slot in list(self._slots):
            slot.close()
        family = self.site.family
        family.dismiss()

        def check() -> None:
            if not family.server_pids:
                then(clean)

        def give_up() -> None:
            family.signal_servers(signal.SIGKILL)
            then(False)

        family.on_death[check] = None
        Timer(self.site.loop).set(STUCK_AFTER_S, give_up)
        check()
