"""Corrupts the live ledger, which only the controller's own process can do, and audits it.

The controller and its journal are real. The node is a script, which holds what it is told to.
"""

import pytest

from sexton import core
from sexton.controller.controller import Controller
from sexton.controller.handlers.agent import AgentHandler
from sexton.controller.lifecycle import Lifecycle
from sexton.controller.requests import audit, submit
from sexton.controller.requests.context import RequestContext
from sexton.journal.interface import Filter
from sexton.journal.writer import JournalWriter
from sexton.model.jobs import UNIT, Context, Options, Outcome
from sexton.model.nodes import AgentId, NodeInfo
from sexton.model.records import GroupChanges
from sexton.model.tasks import Call, Command
from sexton.protocol import agent as ap
from sexton.protocol.client import Submit
from sexton.store.value_store import ValueStore


class Loop:
    """Its time moves only when the test says so."""

    def __init__(self):
        self.now, self.due, self.timers = 0.0, {}, []

    def time(self):
        return self.now

    def soon(self, callback):
        self.due[callback] = None

    def cancel_soon(self, callback):
        self.due.pop(callback, None)

    def wake_at(self, when, timer):
        self.timers.append((when, timer))

    def run(self):
        while self.due or (ripe := [each for each in self.timers if each[0] <= self.now]):
            if self.due:
                self.cancel_soon(callback := next(iter(self.due)))
                callback()
            else:
                self.timers.remove(ripe[0])
                ripe[0][1].wake(ripe[0][0])


class Node:
    backlog = 0

    def __init__(self, ctx, name):
        self.loop, self.holds, self.strays = ctx.controller.loop, [], []
        self.frozen, self.unanswered = False, []
        self.end = AgentHandler(ctx, self, None)
        agent = AgentId(name, 1, 1, ("host", "boot", "pids"))
        self.say(
            ap.Join(NodeInfo(name, agent, 2 * UNIT, 2, {"licence": UNIT}), [], False, None, None)
        )

    def say(self, message):
        self.loop.soon(lambda: self.end.receive([message]))

    def send(self, messages):
        for message in messages:
            if isinstance(message, ap.Assign):
                self.holds.append(message.attempt)
                self.say(ap.Started(message.attempt))
            elif isinstance(message, ap.ScanProcesses):
                answer = ap.ScanResult(message.query_id, self.holds[:], self.strays)
                (self.unanswered.append if self.frozen else self.say)(answer)
            elif isinstance(message, ap.KillStrays):
                self.loop.now += 0.5

    def finish(self, attempt):
        self.holds.remove(attempt)
        self.say(ap.Finished(attempt, Outcome(1.0)))
        self.loop.run()


class NeverClosed(Lifecycle):
    close_within = None


class Rig:
    def __init__(self, directory):
        self.loop, self.cluster = Loop(), core.ClusterState()
        self.journal = JournalWriter(f"{directory}/journal")
        self.controller = Controller(
            self.loop, self.cluster, self.journal, ValueStore(str(directory))
        )
        self.controller.apply(self.journal.snapshot())
        self.ctx = RequestContext(NeverClosed(self.controller, None), None)
        self.a, self.b = Node(self.ctx, "a"), Node(self.ctx, "b")
        self.loop.run()

    def submit(self, task=None, **options):
        context = Context(1, b"/", {}, b"", [], [], [])
        submits = [Submit(task or Command([b"true"]), Options(**options), "job")]
        submit.take(self.ctx, 1, 0, context, submits, lambda _: None)
        self.loop.run()

    def audit(self, fix=False):
        def operation():
            found.append((yield from audit.run(self.ctx, fix=fix)))

        found = []
        self.ctx.operations.start(operation())
        self.loop.run()
        while not found:
            self.loop.now += 1
            self.loop.run()
        return {(each["kind"], each["node"]): each["fixed"] for each in found[0]}

    def free(self, name="a"):
        free = self.cluster.nodes[name].free
        return free.cpus, free.devices[:], dict(free.counts)


ALL, HELD = (2 * UNIT, [UNIT, UNIT], {"licence": UNIT}), (UNIT, [0, UNIT], {"licence": 0})


@pytest.fixture
def rig(tmp_path):
    """Job 1 runs on node a."""
    rig = Rig(tmp_path)
    rig.submit(node="a", gpus=UNIT, resources=(("licence", UNIT),))
    assert (rig.free(), rig.audit()) == (HELD, {})
    yield rig
    rig.journal.close()


@pytest.mark.parametrize(
    "wrong",
    [
        {"cpus": 0},
        {"cpus": 2 * UNIT},
        {"devices": [UNIT, 0]},
        {"counts": {"licence": UNIT}},
    ],
)
def test_a_wrong_sum_is_recounted(rig, wrong):
    for name, value in wrong.items():
        setattr(rig.cluster.nodes["a"].free, name, value)
    assert rig.audit() == {("imbalance", "a"): False}
    assert rig.audit(fix=True) == {("imbalance", "a"): True}
    assert (rig.free(), rig.audit()) == (HELD, {})
    assert rig.journal.events(None, 0)[-1][2].type == "recount"


@pytest.mark.parametrize("state", ["done", "running", "queued"])
def test_a_miscounted_group_is_counted_anew(rig, state):
    for _ in range(4):
        rig.submit(node="b", group="fit")
    rig.b.finish(2)
    group = rig.cluster.groups["fit"]
    right = dict(group.counts)
    group.counts[state] += 1
    assert rig.audit() == {("miscounted_group", ""): False}
    assert rig.audit(fix=True) == {("miscounted_group", ""): True}
    assert (group.counts, rig.audit()) == (right, {})


def test_a_warm_worker_of_which_its_node_knows_nothing_is_released(rig):
    rig.submit(Call(b"", b""), node="b", gpus=UNIT, keep_warm=True)
    rig.b.say(ap.Finished(2, Outcome(1.0), housekeeping=True, is_warm=True))
    rig.loop.run()
    assert (rig.free("b")[:2], rig.audit()) == ((2 * UNIT, [0, UNIT]), {})
    rig.b.holds.clear()
    assert rig.audit(fix=True) == {("vanished", "b"): True}
    assert (rig.free("b"), rig.cluster.warm_lanes, rig.audit()) == (ALL, {}, {})


def test_a_job_without_a_grant_gets_it_back(rig):
    rig.submit(nodes=2)
    rig.cluster.attempts[3].granted = False
    rig.cluster.nodes["b"].free.cpus += UNIT
    found = rig.audit(fix=True)
    assert found == {("job_without_grant", "b"): True, ("unreleased_grant", "b"): True}
    assert (rig.free("b")[0], rig.audit()) == (UNIT, {})
    rig.a.finish(2)
    rig.b.finish(3)
    assert (rig.free("b"), rig.audit()) == (ALL, {})


def test_a_grant_without_a_job_is_freed_only_once_its_node_has_let_go(rig):
    del rig.cluster.jobs[1]
    assert (rig.audit(fix=True), rig.free()) == ({("grant_without_job", "a"): False}, HELD)
    rig.a.holds.clear()
    assert rig.audit(fix=True) == {("grant_without_job", "a"): True, ("vanished", "a"): True}
    assert (rig.free(), rig.audit()) == (ALL, {})


def test_a_job_of_which_its_node_knows_nothing_is_lost(rig):
    rig.a.holds.clear()
    assert rig.audit(fix=True) == {("vanished", "a"): True}
    assert (rig.free(), rig.audit(), rig.journal.finals([1])[1].reason) == (ALL, {}, "lost")


def test_but_not_while_a_process_of_it_will_not_die(rig):
    rig.a.holds, rig.a.strays = [], [ap.Stray(99, 1, 1)]
    assert rig.audit(fix=True) == {("vanished", "a"): False, ("stray_processes", "a"): False}
    assert rig.free() == HELD


def test_a_rank_that_the_ledger_dropped_is_not_freed_while_it_runs(rig):
    rig.submit(nodes=2)
    del rig.cluster.attempts[3]
    assert rig.audit(fix=True) == {("imbalance", "b"): False, ("unreleased_grant", "b"): False}
    assert rig.free("b")[0] == UNIT
    rig.b.holds.clear()
    assert rig.audit(fix=True) == {("imbalance", "b"): True, ("unreleased_grant", "b"): True}
    assert (rig.free("b"), rig.audit()) == (ALL, {})


def test_late_answers_to_earlier_audits_free_nothing(rig):
    rig.b.frozen = True
    for _ in range(5):
        assert rig.audit(fix=True) == {("unreachable", "b"): False}
    for answer in rig.b.unanswered:
        rig.b.say(answer)
    rig.b.frozen = False
    rig.submit(node="b")
    for _ in range(5):
        assert rig.audit(fix=True) == {}
    assert rig.cluster.jobs[2].state == "running"


def test_the_periodic_audit_logs_what_it_finds_and_mends_nothing(rig, monkeypatch):
    balance, logged = audit.GrantBalance(), []
    monkeypatch.setattr(audit, "say", logged.append)

    def findings():
        rig.ctx.operations.start(audit.run_periodic(rig.ctx, balance))
        rig.loop.run()
        return rig.ctx.last_audit["findings"]

    assert findings() == 0
    rig.a.finish(1)
    rig.journal.forget(rig.journal.page(1, 1, Filter())[0], GroupChanges([], []))
    assert (findings(), logged, dict(balance.held)) == (0, [], {})
    rig.cluster.nodes["a"].free.cpus = 0
    assert (findings(), findings()) == (1, 1)
    assert logged == ["audit: node a: what is free is not the total less the grants"] * 2
