"""The core, driven by agents that may say anything that a real one could, in any order."""

from collections import Counter, defaultdict, deque

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from sexton import core
from sexton.core import records, transitions
from sexton.core.events import (
    NodeJoined,
    Place,
    StopRequested,
    Submitted,
    ToAgentEffect,
    ToClientEffect,
)
from sexton.model.jobs import FINAL, UNIT, Context, Final, Options, Outcome
from sexton.model.nodes import AgentId, NodeInfo
from sexton.model.tasks import Command
from sexton.protocol.agent import Assign, Finished, Join, Returned, Started, Stopping, Stuck
from sexton.protocol.client import Submit

CONTEXT = Context(1, b"/", {}, b"python", [], [], [])
EXTRAS = [
    {}, {}, {}, {"gpus": UNIT // 4}, {"gpus": UNIT // 2}, {"gpus": 2 * UNIT}, {"memory": 600},
    {"resources": (("licence", UNIT),)}, {"gpus": UNIT, "memory": 400},
]  # fmt: skip
picks = st.integers(0, 1000)


class Books:
    """Checks the promises from the effects alone."""

    def __init__(self):
        self.cluster = core.ClusterState()
        self.total = {}
        self.use = defaultdict(Counter)  # by node, of each resource and each GPU
        self.held = {}
        self.grants = Counter()
        self.releases = Counter()
        self.accepted = []
        self.finals = {}
        self.lanes = defaultdict(deque)
        self.orders = []

    def join(self, name, cpus, gpus=0, memory=0, licence=0):
        counts = {"memory": memory, "licence": licence}
        self.total[name] = Counter(dict.fromkeys(range(gpus), UNIT), cpus=cpus, **counts)
        offer = NodeInfo(name, AgentId(name, 1, 1, ("", "", "")), cpus, gpus, counts)
        self.apply(NodeJoined(Join(offer, []), None))

    def submit(self, count=1, owner=1, **options):
        submits = [Submit(Command([b"true"]), Options(**options))] * count
        self.apply(Submitted(owner, 0, CONTEXT, submits))
        return self.accepted[-count:]

    def apply(self, event):
        for effect in core.apply(self.cluster, event, 0):
            if isinstance(effect, ToAgentEffect):
                self.orders.append(effect.message)
                if isinstance(effect.message, Assign):
                    self.lanes[effect.message.lane].append(effect.message)
            elif isinstance(effect, ToClientEffect) and isinstance(effect.message, Final):
                assert effect.message.job not in self.finals, "a second final state"
                assert effect.message.state in FINAL
                self.finals[effect.message.job] = effect.message
        for entry in self.cluster.unsaved.entries:
            if entry.type == "submit":
                self.accepted.append(entry.job)
            elif entry.type in ("grant", "release"):
                self.enter(entry)
        records.mark_saved(self.cluster)

    def enter(self, entry):
        if entry.type == "grant":
            self.grants[entry.attempt] += 1
            amounts, devices = dict(entry.detail["resources"]), entry.detail.get("devices", ())
            gpus = amounts.pop("gpus", 0)
            amounts |= {index: gpus / len(devices) for index in devices}
            held = {name: n * (1 if name == "memory" else UNIT) for name, n in amounts.items()}
            self.held[entry.attempt] = held
            self.use[entry.node].update(held)
        else:
            self.releases[entry.attempt] += 1
            self.use[entry.node].subtract(self.held[entry.attempt])
        assert Counter() <= self.use[entry.node] <= self.total[entry.node]
        assert self.releases[entry.attempt] <= self.grants[entry.attempt] <= 1

    def busy(self):
        return [lane for lane in self.lanes.values() if lane]

    def finish(self, lane, **outcome):
        assign = lane.popleft()
        self.apply(Finished(assign.attempt, Outcome(**outcome)))
        return assign

    def running_jobs(self):
        return [lane[0].job for lane in self.busy()]


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.balance = Books()
        self.balance.join("a", 2 * UNIT)
        self.over = []
        self.runs = Counter()
        self.retries = {}

    def lane(self, pick):
        return self.balance.busy()[pick % len(self.balance.busy())]

    @rule(cpus=st.sampled_from([UNIT, 3 * UNIT]), gpus=st.integers(0, 2), licence=st.integers(0, 2))
    def join(self, cpus, gpus, licence):
        self.balance.join(f"node{len(self.balance.total)}", cpus, gpus, 1000, licence * UNIT)

    @rule(
        count=st.integers(1, 8),
        owner=st.integers(1, 2),
        cpus=st.sampled_from([UNIT // 2, UNIT, UNIT, 2 * UNIT, 3 * UNIT]),
        retries=st.integers(0, 1),
        priority=st.integers(-1, 1),
        more=st.sampled_from(EXTRAS),
    )
    def submit(self, count, owner, cpus, retries, priority, more):
        options = {"cpus": cpus, "retries": retries, "priority": priority, **more}
        for job in self.balance.submit(count, owner, **options):
            self.retries[job] = retries

    @rule()
    def place(self):
        self.balance.apply(Place())

    @rule(stop_mode=st.sampled_from(["withdraw", "cancel", "kill"]), job=st.integers(1, 30))
    def stop(self, stop_mode, job):
        self.balance.apply(StopRequested(stop_mode, [job]))

    @precondition(lambda self: self.balance.busy())
    @rule(pick=picks, kind=st.integers(0, 3))
    def report(self, pick, kind):
        attempt = self.lane(pick)[0].attempt
        reports = [Started(attempt), Stopping(attempt, "timeout"), Stopping(attempt, None)]
        self.balance.apply([*reports, Stuck(attempt, (7,))][kind])

    @precondition(lambda self: self.balance.busy())
    @rule(pick=picks, reason=st.sampled_from([None, None, "exit", "lost"]))
    def finish(self, pick, reason):
        assign = self.balance.finish(self.lane(pick), reason=reason)
        self.over.append(assign.attempt)
        self.runs[assign.job] += 1
        assert self.retries[assign.job] or self.runs[assign.job] == 1

    @precondition(lambda self: self.balance.busy())
    @rule(pick=picks, count=st.integers(1, 4))
    def hand_back(self, pick, count):
        lane = self.lane(pick)
        attempts = [lane.pop().attempt for _ in range(min(count, len(lane)))]
        self.over += attempts
        self.balance.apply(Returned(attempts))

    @precondition(lambda self: self.over)
    @rule(pick=picks, kind=st.integers(0, 2))
    def repeat_a_stale_report(self, pick, kind):
        attempt = self.over[pick % len(self.over)]
        report = [Finished(attempt, Outcome()), Returned([attempt]), Stuck(attempt, (7,))][kind]
        assert core.apply(self.balance.cluster, report, 0) == []

    @invariant()
    def exactly_the_running_attempts_hold_grants(self):
        held = set(self.balance.grants - self.balance.releases)
        assert held == {lane[0].attempt for lane in self.balance.busy()}

    @invariant()
    def the_ledger_agrees_with_its_entries(self):
        for name, node in self.balance.cluster.nodes.items():
            free = Counter(dict(enumerate(node.free.devices)), cpus=node.free.cpus)
            assert (
                free + Counter(node.free.counts) + self.balance.use[name]
                == self.balance.total[name]
            )

    @invariant()
    def a_job_has_one_attempt_at_a_time_and_none_once_final(self):
        jobs = [assign.job for lane in self.balance.busy() for assign in lane]
        assert len(jobs) == len(set(jobs))
        assert not self.balance.finals.keys() & jobs

    def teardown(self):
        self.join(3 * UNIT, 2, 1)
        self.place()
        while self.balance.busy():
            self.finish(0, None)
            self.place()
        assert sorted(self.balance.finals) == self.balance.accepted
        assert self.balance.grants == self.balance.releases
        assert not self.balance.cluster.jobs and not self.balance.cluster.attempts


TestMachine = Machine.TestCase
TestMachine.settings = settings(
    max_examples=150, stateful_step_count=60, derandomize=True, deadline=None, database=None
)


@pytest.fixture
def balance():
    balance = Books()
    balance.join("a", 2 * UNIT)
    return balance


def test_final_states_have_no_way_out_and_every_other_leads_to_one():
    assert not FINAL & transitions.TABLE.keys()
    for start in transitions.TABLE:
        reached = {start}
        for _ in transitions.TABLE:
            reached |= {to for at in reached for to in transitions.TABLE.get(at, {}).values()}
        assert reached & FINAL


def test_the_first_cause_wins_and_a_cancel_rules_out_a_retry(balance):
    [job] = balance.submit(retries=3)
    balance.apply(Place())
    [lane] = balance.busy()
    balance.apply(Stopping(lane[0].attempt, "timeout"))
    balance.apply(StopRequested("kill", [job]))
    balance.finish(lane, reason="signal")
    assert (balance.finals[job].state, balance.finals[job].reason) == ("failed", "timeout")


def test_a_stuck_job_keeps_its_resources(balance):
    first, second = balance.submit(2, cpus=2 * UNIT)
    balance.apply(Place())
    [lane] = balance.busy()
    balance.apply(Stuck(lane[0].attempt, (7,)))
    balance.apply(Place())
    assert balance.running_jobs() == [first] and not balance.finals
    balance.finish(lane)
    balance.apply(Place())
    assert balance.running_jobs() == [second]


@pytest.mark.parametrize(("wall_s", "queued_ahead"), [(0.0001, True), (1.0, False)])
def test_only_jobs_measured_to_be_short_are_queued_ahead(balance, wall_s, queued_ahead):
    balance.submit(50)
    balance.apply(Place())
    assert list(map(len, balance.busy())) == [1, 1]
    balance.finish(balance.busy()[0], wall_s=wall_s)
    balance.apply(Place())
    assert (max(map(len, balance.busy())) > 1) == queued_ahead


def test_a_returned_job_uses_no_attempt_and_keeps_its_place(balance):
    first, *_ = balance.submit(5, cpus=2 * UNIT)
    balance.apply(Place())
    assign = balance.busy()[0].pop()
    balance.apply(Started(assign.attempt))
    balance.apply(Returned([assign.attempt]))
    balance.apply(Place())
    again = balance.busy()[0][0]
    assert (again.job, again.number) == (first, 1) and again.attempt != assign.attempt


def test_owners_take_turns(balance):
    many = balance.submit(100, owner=1, cpus=2 * UNIT)
    [one] = balance.submit(owner=2, cpus=2 * UNIT)
    order = []
    for _ in range(3):
        balance.apply(Place())
        order.append(balance.finish(balance.busy()[0], wall_s=1).job)
    assert order == [many[0], one, many[1]]
