"""Simulated time, and the event loop of a process that can be frozen or killed at any step."""

from functools import partial
from heapq import heapify, heappop, heappush
from itertools import count


class Killed(BaseException):
    """Unwinds a party from the step at which it dies."""


class Clock:
    def __init__(self):
        self.now = 1000.0
        self.events = []  # a heap of: time, order, who calls it if anybody, callback, arguments
        self.order = count()

    def at(self, when, callback, *arguments):
        heappush(self.events, (max(when, self.now), next(self.order), None, callback, arguments))

    def after(self, delay_s, callback, *arguments):
        heappush(self.events, (self.now + delay_s, next(self.order), None, callback, arguments))

    def run_for(self, span_s):
        end, events = self.now + span_s, self.events
        for _ in range(500_000):
            if not events or events[0][0] > end:
                self.now = end
                return
            self.now, _, party, callback, arguments = heappop(events)
            if party:
                party.call(callback, arguments)
            else:
                callback(*arguments)
        raise AssertionError("something spins")


class Hardware:
    """The timers of one machine, which stand still while it is suspended."""

    def __init__(self, clock):
        self.clock = clock
        self.slept_s = 0.0
        self.wakes_at = 0.0

    @property
    def is_suspended(self):
        return self.clock.now < self.wakes_at

    def later(self, delay_s, callback, *arguments):
        clock = self.clock
        due = max(clock.now, self.wakes_at) + delay_s
        heappush(clock.events, (due, next(clock.order), self, callback, arguments))

    def call(self, callback, arguments):
        callback(*arguments)

    def suspend(self, span_s, party):
        events = self.clock.events
        for index, (when, order, caller, *rest) in enumerate(events):
            if caller is self or caller is party:
                events[index] = when + span_s, order, caller, *rest
        heapify(events)
        self.slept_s += span_s
        self.wakes_at = self.clock.now + span_s
        party.freeze(0)


class Party:
    """Stands in for `wire.loop.Loop`."""

    def __init__(self, world, name, on_death, hardware=None):
        self.world = world
        self.clock = world.clock
        self.hardware = hardware or Hardware(world.clock)
        self.name = name
        self.alive = True
        self.frozen = False
        self.fuse = None  # it dies after so many more steps
        self.companions = []  # kills that come at the very moment of its death
        self.ends = []
        self.caught = set()
        self._on_death = on_death
        self._soon = {}
        self._missed = []
        self._turn_is_ending = False

    def time(self):
        return self.clock.now - self.hardware.slept_s

    def boot_time(self):
        return self.clock.now

    def soon(self, callback):
        self._soon[callback] = None

    def cancel_soon(self, callback):
        self._soon.pop(callback, None)

    def wake_at(self, when, timer):
        # A little late, as on a real clock, or a timer set for at once would stop time.
        clock = self.clock
        due = max(when + self.hardware.slept_s + 1e-5, clock.now)
        heappush(clock.events, (due, next(clock.order), self, timer.wake, (when,)))

    def in_thread(self, work, then):
        self.later(self.world.delay(), lambda: then(work()))

    def later(self, delay_s, callback, *arguments):
        clock = self.clock
        heappush(clock.events, (clock.now + delay_s, next(clock.order), self, callback, arguments))

    def run(self, callback, *arguments):
        self.call(callback, arguments)

    def call(self, callback, arguments):
        """What arrives within a moment shares a turn, and so a batch."""
        if not self.alive:
            return
        if self.frozen:
            self._missed.append(partial(callback, *arguments))
            return
        try:
            callback(*arguments)
        except Killed:
            self.kill()
        if self._soon and not self._turn_is_ending:
            self._turn_is_ending = True
            self.later(0.0005 if self.world.fraction() < 1 / 3 else 0, self._end_turn)

    def _end_turn(self):
        soon = self._soon
        while soon and self.alive:
            callback = next(iter(soon))
            del soon[callback]
            callback()
        self._turn_is_ending = False

    def step(self, what):
        """Called on both sides of whatever the rest of the world can see."""
        if self.fuse is not None:
            self.fuse -= 1
            if self.fuse < 0:
                self.world.note(f"killed {what}", self.name)
                raise Killed

    def freeze(self, span_s):
        if not self.frozen:
            self.frozen = True
            self.hardware.later(span_s, self.thaw)

    def thaw(self):
        self.frozen, missed, self._missed = False, self._missed, []
        for callback in missed:
            self.run(callback)

    def kill(self):
        if self.alive:
            self.alive = False
            for end in self.ends[:]:
                end.close()
            self._on_death()
            for kill in self.companions:
                kill()
