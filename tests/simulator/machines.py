"""A machine, and the agents that run on it one after another.

Session, AttemptRunner and Interruptions are real. This file does for them what `mains.agent`,
`agent.agent`, `agent.recovery` and `agent.reconnect` do.
"""

from functools import partial

from sexton.agent import interruptions
from sexton.agent.attempts import AttemptRunner
from sexton.agent.session import Session
from sexton.agent.spool import SpoolAdd
from sexton.model.jobs import UNIT, Context
from sexton.model.nodes import AgentId, NodeInfo, NodeSetup
from sexton.protocol import agent as ap
from sexton.wire.loop import Timer
from simulator import network
from simulator.clock import Hardware, Party
from simulator.disk import Spool, Transfers
from simulator.processes import FENCE_CHECK_S
from simulator.ranges import RangeSlots, single_reports, singles
from simulator.reservations import ReservingRunner

CONTEXT = Context(1, b"/", {}, b"python", [], [], [])


def _ids(record):
    attempts = record.attempts if type(record) is SpoolAdd else ()
    return [each + at for each, _ in attempts for at in range(record.counts.get(each, 1))]


class Machine:
    def __init__(self, world, name, remote):
        self.world, self.name, self.remote = world, name, remote
        self.cpus = world.random.choice([2, 2, 4]) * UNIT
        self.gpus = world.random.choice([0, 1, 2])
        self.counts = {"memory": 1000, "licence": world.random.choice([0, 1, 2]) * UNIT}
        self.hooks = [world.chance(world.hooked / 2), world.chance(world.hooked)]
        self.route = network.Route()
        self.hardware = Hardware(world.clock)
        self.short_until = 0.0  # no process can be started
        self.host, self.boot = name, 0
        self.trees = []
        self.assigned = {}
        self.spool = self.replaces = self.agent = None

    @property
    def is_short(self):
        return self.world.clock.now < self.short_until

    def start_agent(self):
        if not (self.agent and self.agent.party.alive):
            self.world.note("agent starts", self.name)
            for tree in self.trees[:]:
                tree.stop(0)
                if not tree.is_stuck:
                    tree.vanish()
            self.spool = self.spool or Spool(self.world, f"spool{next(self.world.numbers)}")
            self.agent = Running(self)

    def lose_spool(self):
        self.agent.party.kill()
        self.spool = self.replaces = None
        self.world.check("forgot", self.assigned)

    def cut_spool(self, *, is_noticed):
        """The real spool notices that it lacks an attempt, unless its lock file was cut too."""
        lost = self.spool.cut() if self.spool else []
        kept = {each for record in self.spool.read() for each in _ids(record)} if lost else ()
        added = [each for record in lost for each in _ids(record) if each not in kept]
        self.world.check("forgot", added)
        self.world.check("cut", list(single_reports(lost)))
        if added and is_noticed:
            self._rename_spool()
        elif added:
            self.world.note("a cut goes unnoticed", added)
            self.world.check("hid", added)

    def _rename_spool(self):
        self.replaces = self.replaces or self.spool.name
        self.spool.name = f"spool{next(self.world.numbers)}"

    def suspend(self, span_s):
        self.hardware.suspend(span_s, self.agent.party)
        self.hardware.later(FENCE_CHECK_S + 0.001, self.world.check, "awake", self)

    def reboot(self):
        """The spool is not synced, so it keeps only some of what was written."""
        self.agent.party.kill()
        for tree in self.trees[:]:
            tree.vanish()
        self.boot += 1
        self.world.check("forgot", self.assigned)
        if self.spool:
            self.spool.cut()
            self._rename_spool()


class Running:
    """One agent process."""

    def __init__(self, machine):
        self.machine, self.world = machine, (world := machine.world)
        self.party = party = Party(world, machine.name, self._on_death, machine.hardware)
        slots = RangeSlots(party, lambda report: self._on_report(report))
        self.runner = slots.runner = ReservingRunner(machine, party, slots.on_report)
        prolog, housekeeping = machine.hooks
        setup = NodeSetup(
            prolog=(b"prolog",) * prolog,
            housekeeping=(b"housekeeping",) * housekeeping,
            hook_timeout_s=6,
        )
        files = Transfers(party, may_fail=True) if machine.remote else None
        make_attempts = partial(AttemptRunner, slots, files, setup, CONTEXT)
        place = machine.host, str(machine.boot), ""
        me = AgentId(machine.spool.name, next(world.numbers), 1, place)
        cpus = UNIT if world.mishap(0.1) else machine.cpus
        self.is_whole = cpus == machine.cpus
        offer = NodeInfo(machine.name, me, cpus, machine.gpus, machine.counts)
        offer.cores, offer.threads = machine.cpus // UNIT // 2, 2
        offer.hooks = prolog or housekeeping
        machine.spool.party = party
        replaces, machine.replaces = machine.replaces, None
        self.session = session = Session(
            party, offer, machine.spool, machine.spool.read(), replaces, make_attempts, self
        )
        attempts = session.attempts
        self.runner.session, self.runner.stages = session, attempts
        self._on_report = attempts.on_report
        if world.delays_reports:
            shares = interruptions.REMOTE if machine.remote else interruptions.LOCAL
            self._on_report = interruptions.Interruptions(
                party,
                attempts.running,
                attempts.on_report,
                session.send,
                session.close_lane,
                shares,
            ).report
        self.end = None
        self._timer = Timer(party)
        self._survivors = machine.trees[:] if session.held else []
        party.run(session.recover, tuple(tree.pid for tree in self._survivors))
        if self._survivors:
            party.later(1, self._wait_for_survivors)
        party.run(self._lose)

    def _wait_for_survivors(self):
        if any(tree.alive for tree in self._survivors):
            self.party.later(1, self._wait_for_survivors)
        else:
            self.session.recover(())

    def _on_death(self):
        self.world.note("agent ends", self.machine.name)
        for keeper in self.runner.keepers.values():
            self.machine.hardware.later(0.0001, keeper.orphan)
        self.machine.hardware.later(self.world.restart_delay(), self.machine.start_agent)

    def _dial(self):
        self.end = self.world.service.admit_agent(self.party, self.machine)
        if self.end:
            self.end.receive, self.end.ended = self._receive, self._lose
            self.session.connect(self.end, self._lose)
        else:
            self._lose()

    def _lose(self):
        if self.end:
            self.end.close()
        self.end = None
        self.session.disconnect()
        self._timer.set(self.world.random.uniform(0.01, 0.9), self._dial)

    def _receive(self, messages):
        if isinstance(messages[0], ap.Refuse):
            self.world.note("refused", self.machine.name)
            if messages[0].holder.machine[0] == self.machine.host:  # so it can be proven dead
                self.session.replaces = messages[0].holder.spool
            self._lose()
        else:
            assigns = (a for each in messages if type(each) is ap.Assign for a in singles(each))
            self.machine.assigned |= {each.attempt: each for each in assigns}
            self.session.receive(messages)

    def on_request(self, message):
        def count(_):
            self.session.send(
                ap.ScanResult(message.query_id, self.session.every_id(self.session.held), [])
            )

        if isinstance(message, ap.ScanProcesses):
            self.party.in_thread(list, count)

    def on_fetched(self, outcome):
        pass

    def on_left(self, clean):
        self.party.kill()

    def repeat_reports(self):
        for held in self.session.held.values():
            for report in held.reports:
                self.session.send(report)
