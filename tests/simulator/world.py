"""One run: work and faults for a while, then calm, in which everything must come to rest.

All chance comes from one generator, and all time from one clock, so a seed replays exactly.
"""

from collections import defaultdict
from itertools import count
from random import Random
from unittest import mock
from zlib import crc32

from sexton.core import ranges
from sexton.protocol import client as cp
from simulator import checkers, faults
from simulator.clients import Client
from simulator.clock import Clock
from simulator.machines import Machine
from simulator.service import Service

STORM_S = 40
MAX_CALM_S = 3000
DELAYS_S = 0.0001, 0.0003, 0.001, 0.004, 0.02


class World:
    def __init__(self, seed, show=None, only=None):
        """`only` names the faults, which are otherwise the seed's choice."""
        self.random = Random(seed)
        self.fraction = self.random.random
        self.clock = Clock()
        self.numbers = count(1)
        self.stormy = True
        self.seen = defaultdict(int)
        self._history = []  # when what happened, in turn
        self._show, self._only = show, only
        self.hooked = self.random.choice([0, 0.5, 1])
        self.delays_reports = seed % 4 == 3  # the rest keep the races of reports that come at once
        self.has_calls = seed % 2 == 1  # with jobs as arguments, warm workers and actors
        self.has_ranges = seed % 3 == 0  # of calls
        limits = ([0, 0, 1, 3], [0, 0, 0, 2])  # max_running and max_fails
        names = ["a", "b", "c"][: self.random.choice([0, 0, 1, 2, 3])]
        self.groups = {name: tuple(map(self.random.choice, limits)) for name in names}
        self.service = Service(self)
        self.machines = [
            Machine(self, f"n{index}", remote=index > 0 or self.chance(0.4))
            for index in range(self.random.randint(1, 4))
        ]
        self.clients = []
        self._listeners = defaultdict(list)
        for checker in checkers.make(self):
            for name in dir(checker):
                if name.startswith("on_"):
                    self._listeners[name[3:]].append(getattr(checker, name))

    @property
    def digest(self):
        return crc32(repr(self._history).encode())

    def chance(self, probability):
        return self.fraction() < probability

    def mishap(self, probability):
        return self.stormy and self.fraction() < probability

    def delay(self):
        return DELAYS_S[int(self.fraction() * 5)]

    def restart_delay(self):
        return self.random.choice([0.01, 0.2, 1, 3, 13] if self.stormy else [0.2])

    def note(self, what, detail):
        self.seen[what] += 1
        self._history += self.clock.now, what
        if self._show:
            self._show(f"{self.clock.now:9.4f} {what}: {detail}")

    def say(self, sender, receiver, messages):
        for message in messages:
            self.note(type(message).__name__, self._show and f"{sender} > {receiver} {message}")

    def check(self, what, *facts):
        for listener in self._listeners[what]:
            listener(*facts)

    def run(self):
        try:
            with mock.patch.multiple(ranges, MADE_AT_ONCE=2, ENDED_AT_ONCE=2):
                self._storm()
                self._calm()
        finally:
            self.service.close()
        return self

    def _storm(self):
        random = self.random
        self.service.start()
        for machine in self.machines:
            machine.start_agent()
        self.clients += [Client(self) for _ in range(random.randint(1, 3))]
        deeds = [Client.submit] * 4 + [Client.stop] * 2 + [Client.operate] * 2 + [Client.signal]
        deeds += [Client.retry, Client.stop_group] * bool(self.groups)
        deeds += [Client.call] * 4 * self.has_calls
        deeds += [Client.call_many] * 6 * self.has_ranges
        enabled = random.sample(faults.ALL, random.choice([1, 2, 4, 8, len(faults.ALL)]))
        share, end = random.choice([0.15, 0.3, 0.5]), self.clock.now + STORM_S
        while self.clock.now < end:
            if self.chance(share):
                fault = random.choice(self._only or enabled)
                self.note(fault.__name__, "a fault")
                fault(self)
            else:
                client = random.choice(self.clients)
                client.party.run(random.choice(deeds), client)
            self.clock.run_for(random.choice([0, 0.001, 0.005, 0.03, 0.5, 1, 3]))

    def _calm(self):
        self.note("calm", "")
        self.stormy = False
        for each in (self.service, *self.clients, *(each.agent for each in self.machines)):
            each.party.fuse, each.party.companions = None, []
        for machine in self.machines:
            machine.route.lag_s = 0
        self.clock.run_for(20)
        operator, end = Client(self), self.clock.now + MAX_CALM_S
        while unrest := checkers.unrest(self):
            assert self.clock.now < end, f"no convergence: {unrest}"
            for machine in self.machines:
                if not machine.agent.is_whole:
                    machine.agent.party.run(machine.agent.session.leave, "drain", "to grow")
                node = self.service.controller.cluster.nodes.get(machine.name)
                if node and node.drain is not None:
                    operator.party.run(operator.ask, cp.Drain(machine.name, None))
            jobs = self.service.controller.cluster.jobs.values()
            if actors := [job.id for job in jobs if job.options.is_actor]:
                operator.party.run(operator.stop_jobs, "cancel", actors)
            self.clock.run_for(3)
        operator.party.run(operator.ask, cp.Audit(fix=False))
        self.clock.run_for(2)
        assert not operator.questions and operator.answer.value == [], operator.answer
        self.check("rest")
