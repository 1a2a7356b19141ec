"""Fake process trees and keepers. They are the ground truth: what really ran, where and when.

They live on their machine's clock, so they go on while their agent is frozen or dead.
"""

import math
from collections import deque

from sexton.agent.attempts import FIRST_HOOK
from sexton.agent.slots.base import MAX_WAIT_S
from sexton.model.jobs import Outcome
from sexton.model.tasks import Call
from sexton.protocol import agent as ap

STUCK_AFTER_S = 2.0
FENCE_CHECK_S = 0.5
_FIRST_GAP_S, _MAX_GAP_S = 0.1, 2.0  # between tries in a shortage


def words(task):
    """What tells it from all others, how long it takes, and whether it may fail."""
    return (task.arguments + task.function).split() if type(task) is Call else task.argv


class Tree:
    """All the processes of one run of a job, prolog or housekeeping."""

    def __init__(self, keeper, own, assign, kind):
        self.world = world = keeper.world
        self.keeper, self.machine = keeper, keeper.machine
        self._later = keeper.machine.hardware.later
        self.own = own  # what the keeper was given, which for a hook is not the job's assignment
        self.assign, self.kind = assign, kind
        self.pid = next(world.numbers)
        self.began = world.clock.now
        self.alive = True
        self.returncode = None
        self.signalled = self.sigkilled = False
        self.has_keeper = True
        self.stubborn = world.chance(0.3)
        self.unkillable_s = world.random.choice([3, 8, 25]) if world.mishap(0.08) else 0
        if kind == "job":
            wall_s, flaky = float(words(assign.task)[1]), words(assign.task)[2] == b"flaky"
            fails = flaky and world.chance(0.5)
            wall_s = math.inf if assign.options.is_actor and not fails else wall_s
        elif kind == "worker":
            wall_s, fails = math.inf, False
        else:
            wall_s = 30 if world.mishap(0.04) else world.random.choice([0.001, 0.1, 1.5])
            fails = world.mishap(0.04)
        self.machine.trees.append(self)
        world.note(f"{kind} starts", self)
        world.check("started", self)
        if wall_s < math.inf:
            self._later(wall_s, self._exit, int(fails), wall_s > 0.01 and world.mishap(0.15))

    def __repr__(self):
        where = f"attempt {self.assign.attempt} on {self.machine.name}"
        return f"the {self.kind} tree of job {self.assign.job}, {where}"

    @property
    def is_stuck(self):
        return self.alive and self.sigkilled and self.unkillable_s > 0

    @property
    def is_unguarded(self):
        """Only an agent can end it."""
        return not (self.has_keeper or self.keeper.has_fork_server)

    def _exit(self, returncode, leaves_others):
        if self.alive and self.returncode is None:
            self.returncode = returncode
            if leaves_others:
                self.keeper.send(ap.Stopping(self.own.attempt, None))
                self.stop(self.own.options.grace_s)
            else:
                self.vanish()

    def stop(self, grace_s):
        if self.alive and grace_s and not self.signalled:
            self._signal(15)
            self._later(grace_s, self.stop, 0)
            if not self.stubborn:
                self._later(self.world.delay(), self.vanish, -15)
        elif self.alive and not grace_s and not self.sigkilled:
            self._signal(9)
            self.sigkilled, self.returncode = True, self._code(-9)
            self._later(self.unkillable_s or 0.001, self.vanish)
            self._later(STUCK_AFTER_S, self._stick)

    def _code(self, otherwise):
        return otherwise if self.returncode is None else self.returncode

    def _signal(self, signum):
        self.signalled = True
        self.keeper.send(ap.Signalled(self.own.attempt, signum, (self.pid,)))

    def _stick(self):
        if self.alive:
            self.keeper.send(ap.Stuck(self.own.attempt, (self.pid,)))

    def vanish(self, returncode=-9):
        if self.alive:
            self.alive, self.returncode = False, self._code(returncode)
            self.machine.trees.remove(self)
            self.world.note(f"{self.kind} ends", self)
            self.world.check("ended", self)
            self.keeper.on_empty(self)


class Keeper:
    """Works through the tickets of one lane."""

    def __init__(self, runner, fenced):
        self.runner, self.world, self.machine = runner, runner.world, runner.machine
        self.fenced = fenced
        self.attempts = deque()  # as the agent knows them
        self.tickets = deque()  # those not yet claimed
        self.tree = None
        self.announced = 0
        self.deadline = math.inf
        self.dead = False
        self.has_fork_server = True
        self.cannot_start = self.machine.is_short
        self._sent = deque()

    def send(self, report):
        self._sent.append(report)
        self.runner.party.later(0.0001, self._deliver)

    def _deliver(self):
        self.runner.receive(self, self._sent.popleft())

    def fence(self, deadline):
        if self.fenced:
            self.deadline = deadline
            left_s = deadline - self.runner.party.boot_time()
            self.world.clock.after(max(0, left_s) + 1e-6, self._on_fence_due, deadline)

    def _on_fence_due(self, deadline):
        if deadline != self.deadline or self.dead or not self.attempts:
            return
        hardware = self.machine.hardware
        if hardware.is_suspended:
            self.world.note("a fence passes in a suspension", self.tree)
            hardware.later(self.world.fraction() * FENCE_CHECK_S, self._on_fence_due, deadline)
        elif self.runner.party.boot_time() < deadline:
            self.fence(deadline)
        else:
            self._check_fence()

    def _check_fence(self):
        if self.runner.party.boot_time() >= self.deadline and not self.dead and self.attempts:
            self.world.note("fenced", self.tree)
            self.orphan()

    def claim(self):
        self._check_fence()
        if self.tickets and not (self.tree or self.dead or self.cannot_start):
            self.tree = Tree(self, *self.tickets.popleft())

    def orphan(self):
        if not self.dead:
            self.dead = True
            self.world.check("disturbed", [self.runner.served(each) for each in self.attempts])
            if self.tree:
                self.tree.stop(0)
            else:
                self.send(None)

    def kill(self):
        if self.tree and not self.dead:
            self.dead, self.tree.has_keeper = True, False
            self.runner.party.later(0.001, self.tree.stop, 0)
            if self.has_fork_server:
                self.sweep_from_fork_server()
        self.orphan()

    def sweep_from_fork_server(self):
        if not self.runner.party.alive:
            self.world.note("swept without an agent", self.tree)
        self.tree.stop(0)

    def on_empty(self, tree):
        self.tree = None
        if self.dead:
            self.send(None)
            return
        attempt, code = tree.own.attempt, tree.returncode
        reason = None if not code else "exit" if code > 0 else "signal"
        outcome = Outcome(self.world.clock.now - tree.began, b"%d" % tree.pid, reason=reason)
        outcome.returncode = code
        if self.world.chance(0.15):
            outcome.stdout = (f"{attempt}.stdout", 1 << 20)
        self.send(ap.Finished(attempt, outcome))
        self.claim()


class Runner:
    """Stands in for `agent.slots.pool.SlotPool`."""

    def __init__(self, machine, party, report):
        self.machine, self.party, self.world = machine, party, machine.world
        self.report = report
        self.stages = self.session = None
        self.keepers = {}
        self._deadline = None
        self._waiting = []  # for a shortage to pass
        self._gap_s = 0.0

    def kill_fork_server(self):
        """Later keepers have a new one."""
        for keeper in self.keepers.values():
            keeper.has_fork_server = False

    def start(self, assign, context):
        if any(each.lane == assign.lane for each in self._waiting):
            self.report(ap.Returned([assign.attempt]))
        elif self._gap_s and assign.lane not in self.keepers:
            self._wait(assign)
        else:
            self._launch(assign)

    def served(self, assign):
        """The job's assignment, also for a hook."""
        hooks = self.stages._hooks
        return self.machine.assigned[hooks[assign.attempt]] if assign.attempt in hooks else assign

    def _wait(self, assign):
        self._waiting.append(assign)
        self.world.note("a rank waits" if assign.hosts else "an attempt waits", assign.attempt)
        self._note_shortage(assign)

    def _note_shortage(self, assign):
        """Housekeeping comes after the job's end."""
        if words(assign.task)[0] != b"housekeeping":
            self.world.check("met_shortage", self.served(assign), self)

    def _on_failed_start(self, keeper):
        if not self._gap_s:
            self._gap_s = _FIRST_GAP_S
            self.party.later(self._gap_s, self._try_again)
            self.session.set_shortage("the limit on processes is reached")
        if keeper.dead or not keeper.attempts:
            return
        for assign in keeper.attempts:
            self._note_shortage(assign)
        if self._must_keep(keeper.attempts[0]):
            keeper.tickets.clear()
            self._wait(keeper.attempts.pop())
        self._hand_back(keeper)

    def _must_keep(self, assign):
        """A rank that is handed back is lost, as the others may have begun."""
        return bool(assign.hosts)

    def _try_again(self):
        if self.machine.is_short:
            self._gap_s = min(2 * self._gap_s, _MAX_GAP_S)
            self.party.later(self._gap_s, self._try_again)
        else:
            self._gap_s = 0.0
            self.session.set_shortage("")
        waiting, self._waiting = self._waiting, []
        for assign in waiting:
            self._launch(assign)

    def _launch(self, assign):
        keeper = self.keepers.get(assign.lane)
        if keeper is None:
            fenced = self._deadline is not None and assign.options.may_rerun
            keeper = self.keepers[assign.lane] = self._new_keeper(assign, fenced)
            keeper.fence(self._deadline)
            if keeper.cannot_start:
                self.party.later(self.world.delay(), self._on_failed_start, keeper)
        if assign.attempt >= FIRST_HOOK:
            ticket = assign, self.served(assign), assign.task.argv[0].decode()
        else:
            ticket = assign, assign, "job"
        self.party.step("before a start")
        keeper.attempts.append(assign)
        keeper.tickets.append(ticket)
        if self.world.chance(0.5):
            keeper.claim()
        self.machine.hardware.later(self.world.delay(), keeper.claim)
        self.party.step("after a start")
        self.party.later(0.0002, self._announce, keeper)
        if len(keeper.attempts) > 1:
            self.party.later(MAX_WAIT_S, self._on_waited_long, keeper, assign)

    def _new_keeper(self, assign, fenced):
        return Keeper(self, fenced)

    def _announce(self, keeper):
        if keeper.attempts and (head := keeper.attempts[0]).attempt > keeper.announced:
            keeper.announced = head.attempt
            self.report(ap.Started(head.attempt))
            if head.options.timeout_s is not None:
                self.party.later(head.options.timeout_s, self._time_out, keeper, head)

    def _on_waited_long(self, keeper, assign):
        if assign in list(keeper.attempts)[1:]:
            self._hand_back(keeper)

    def _time_out(self, keeper, assign):
        if keeper.tree and keeper.tree.own is assign and not keeper.tree.signalled:
            self._interrupt(keeper, assign, "timeout")

    def _hand_back(self, keeper):
        unbegun = [keeper.attempts.pop().attempt for _ in keeper.tickets]
        keeper.tickets.clear()
        self._review(keeper)
        if unbegun:
            self.report(ap.Returned(unbegun[::-1]))

    def _review(self, keeper):
        if not keeper.attempts:
            self.keepers = {lane: k for lane, k in self.keepers.items() if k is not keeper}

    def _interrupt(self, keeper, assign, cause):
        self._hand_back(keeper)
        if keeper.attempts and keeper.attempts[-1] is assign:
            self.report(ap.Stopping(assign.attempt, cause))
            if keeper.tree:
                self.world.check("stopped", keeper.tree, cause)
                keeper.tree.stop(0 if cause == "kill" else assign.options.grace_s)

    def stop(self, assign, stop_mode):
        self.world.check("disturbed", [self.served(assign)])
        keeper = self.keepers.get(assign.lane)
        if assign in self._waiting:
            self._waiting.remove(assign)
            self.report(ap.Returned([assign.attempt]))
        elif keeper and assign in keeper.attempts:
            if stop_mode == "withdraw":
                self._hand_back(keeper)
            else:
                self._interrupt(keeper, assign, stop_mode)

    def signal(self, assign, signum):
        keeper = self.keepers.get(assign.lane)
        if keeper and keeper.tree and keeper.tree.own is assign:
            self.world.check("signalled", keeper.tree)
            keeper.send(ap.Signalled(assign.attempt, signum, (keeper.tree.pid,)))

    def receive(self, keeper, report):
        """None means that the keeper is dead, and its tree empty."""
        if not keeper.attempts:
            return
        if report is None or type(report) is ap.Stuck:
            self._hand_back(keeper)
        if report is None and keeper.attempts:
            lost = Outcome(reason="lost", error="its keeper was killed")
            report = ap.Finished(keeper.attempts[0].attempt, lost)
        if type(report) is ap.Finished:
            keeper.attempts.popleft()
            self._review(keeper)
            self.party.later(0.0002, self._announce, keeper)
        if report:
            self.report(report)

    def fence(self, deadline):
        self._deadline = deadline
        for keeper in self.keepers.values():
            keeper.fence(deadline)

    def is_past_fence(self, assign):
        passed = self._deadline is not None and self.party.boot_time() >= self._deadline
        if passed and assign.options.may_rerun:
            self.world.check("disturbed", [assign])
            return True
        return False

    def partial_output(self, attempt, outcome):
        return outcome

    def log_tail(self, outcome):
        return "oops"

    def close(self, force, then):
        def check():
            if all(keeper.tree and keeper.tree.is_stuck for keeper in self.keepers.values()):
                then(not self.keepers)
            else:
                self.party.later(0.5, check)

        self.party.later(0.001, check)
