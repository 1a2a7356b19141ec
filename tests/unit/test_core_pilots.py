"""What the core decides about pilots, and about lanes that only wait for a report."""

import pytest
from support.core_driver import Driver

from sexton.core import lanes, pilots, prospects, stalls
from sexton.core.events import (
    NodeAway,
    NodeGone,
    NodeJoined,
    PilotAdded,
    PilotPolled,
    PilotRefused,
    Scale,
    StopRequested,
)
from sexton.model import resources
from sexton.model.jobs import UNIT, Options
from sexton.model.nodes import AgentId, NodeInfo, NodeSetup
from sexton.model.pilots import AllocationStatus, PilotSpec
from sexton.protocol.agent import Exited, Join


def add(driver, nodes=1, time_s=None, most=None, cpus=1, **sizes):
    agent = NodeSetup(cpus=cpus and cpus * UNIT, **sizes)
    request = PilotSpec("local", nodes, time_s, agent, [], None, [], [], [], "3.11", {}, b"/")
    request.auto, request.most = bool(most), most or 1
    driver.apply(PilotAdded(request, None))


def joined(name, pilot, left_s=None):
    offer = NodeInfo(name, AgentId(name, 1, 1, (name, "", "")), UNIT, pilot=pilot)
    return NodeJoined(Join(offer, [], left_s=left_s), 300)


def made(driver):
    return [pilot.id for pilot in driver.cluster.pilots.values() if pilot.parent]


def test_a_node_that_joins_just_before_a_look_at_the_queue_brings_no_second_pilot():
    driver = Driver()
    add(driver, most=2)
    job = driver.submit()
    driver.apply(Scale())
    driver.apply(joined("a", 2), Scale())
    assert (made(driver), driver.started) == ([2], [job])


def test_the_nodes_that_a_running_pilot_has_yet_to_bring_count():
    driver = Driver()
    add(driver, nodes=3, most=2)
    driver.submit(3)
    driver.apply(Scale())
    driver.apply(joined("a", 2))
    driver.apply(Scale())
    assert made(driver) == [2]
    driver.submit()
    driver.apply(Scale())
    assert made(driver) == [2, 3]


def test_a_refused_pilot_holds_back_others_and_goes_when_no_job_waits():
    driver = Driver()
    add(driver, most=5)
    jobs = [driver.submit()]
    driver.apply(Scale())
    jobs.append(driver.submit())
    for _ in range(5):
        driver.apply(PilotRefused(2, "too many jobs", temporary=True), Scale())
    request, child = driver.cluster.pilots.values()
    assert (request.state, request.reason) == ("pending", "pilot 2: trying again: too many jobs")
    driver.apply(StopRequested("cancel", jobs), Scale())
    assert (request.state, request.reason, child.state) == ("pending", "", "done")


def test_the_failure_of_a_node_does_not_count_against_a_request():
    driver = Driver()
    add(driver, most=1)
    driver.submit()
    driver.apply(Scale())
    driver.apply(PilotPolled(2, AllocationStatus("7", "gone", temporary=True)), Scale())
    request, child = driver.cluster.pilots.values()
    assert (request.failures, child.state) == (0, "failed")


def test_jobs_that_were_cancelled_in_the_queue_ask_for_no_pilot():
    driver = Driver()
    add(driver, most=5)
    driver.apply(StopRequested("cancel", driver.submit(5)[1:]), Scale())
    assert made(driver) == [2]


@pytest.mark.parametrize("most", [None, 1])
@pytest.mark.parametrize(
    ("need", "words"),
    [
        ({"cpus": 2 * UNIT}, "2 CPUs, but no node or pilot has more than 1"),
        ({"gpus": UNIT // 2}, "0.5 GPUs, but no node or pilot has any"),
        ({"memory": 2 << 30}, "of memory"),
        ({"resources": (("licence", UNIT),)}, "'licence'"),
        ({"node": "elsewhere"}, "'elsewhere'"),
        ({"nodes": 3}, "3 nodes, but only 2"),
        ({"timeout_s": 3590}, "for its timeout"),
    ],
)
def test_a_pending_pilot_of_known_size_is_known_to_be_of_no_use(most, need, words):
    driver = Driver()
    add(driver, nodes=2, time_s=3600, most=most, gpus=0, memory=1 << 30)
    assert prospects.why_never(driver.cluster, resources.need_of(Options(), "3.11")) is None
    assert words in prospects.why_never(driver.cluster, resources.need_of(Options(**need), None))


def test_a_size_that_is_left_to_the_engine_is_enough_until_it_is_seen():
    driver = Driver()
    add(driver, cpus=None)
    job = driver.submit(cpus=64, gpus=4, memory=1 << 40, node="a.p1")
    need = driver.cluster.jobs[job].need
    assert (prospects.why_never(driver.cluster, need), stalls.find(driver.cluster).why) == (
        None,
        "",
    )
    driver.apply(joined("a.p1", 1))
    assert "64 CPUs" in prospects.why_never(driver.cluster, need)


def test_a_pool_is_stalled_while_a_pilot_that_is_too_small_is_pending():
    driver = Driver()
    add(driver)
    driver.submit(cpus=2)
    assert "2 CPUs" in stalls.find(driver.cluster).why
    add(driver, cpus=2)
    assert stalls.find(driver.cluster).why == ""


def test_a_job_whose_time_runs_out_as_it_waits_stalls_the_pool():
    driver = Driver()
    add(driver, time_s=100)
    driver.apply(joined("a", 1, left_s=90))
    driver.submit(2, timeout_s=50)
    driver.now = 45
    driver.finish()
    assert "for its timeout" in stalls.find(driver.cluster).why


def exit_(driver, job):
    driver.apply(Exited(driver.running[job, "a"].attempt))


@pytest.mark.parametrize("following", [{}, {"timeout_s": 5}, {"cpus": 0.5}, {"reentrant": True}])
def test_the_next_job_does_not_wait_for_a_delayed_report(following):
    driver = Driver()
    driver.apply(joined("a", None, left_s=90))
    first, second, _ = driver.submit(), *driver.submit(2, **following)
    exit_(driver, first)
    assert driver.started == [first, second]
    assert lanes.has_slot(driver.cluster.attempts[driver.running[second, "a"].attempt])
    driver.finish(first)
    while driver.running:
        driver.finish()
    assert len(driver.finals) == len(driver.releases()) == 3
    assert not (driver.cluster.exited_lanes or driver.cluster.refillable)


def test_a_job_follows_only_where_the_grant_and_the_time_cover_it():
    driver = Driver()
    driver.apply(joined("a", None, left_s=90))
    first, _ = driver.submit(2, timeout_s=50)
    driver.now = 45
    exit_(driver, first)
    driver.submit(memory=1)
    assert driver.started == [first]


def end_newer_pilots(driver, count):
    for _ in range(count):
        add(driver)
        driver.apply(PilotRefused(max(driver.cluster.pilots), "no"))


def test_an_old_pilot_that_ends_keeps_its_node_until_that_is_disconnected():
    driver = Driver()
    add(driver)
    driver.apply(joined("old", 1))
    end_newer_pilots(driver, pilots.MAX_FINAL)
    driver.apply(PilotRefused(1, "gone"), NodeAway("old"))
    assert driver.cluster.pilots[1].state == "failed"
    assert len(driver.cluster.pilots) == pilots.MAX_FINAL
    end_newer_pilots(driver, 1)
    driver.restart()
    assert (1 in driver.cluster.pilots, driver.cluster.nodes) == (False, {})


def test_a_node_stays_for_as_long_as_a_job_on_several_nodes_names_it(monkeypatch):
    monkeypatch.setattr(pilots, "MAX_FINAL", 2)
    driver = Driver()
    add(driver)
    driver.apply(joined("old", 1))
    driver.join("other")
    job = driver.submit(nodes=2)
    driver.finish(job, "old")
    driver.apply(NodeGone("old", True), PilotRefused(1, "gone"))
    end_newer_pilots(driver, 3)
    driver.restart()
    driver.finish(job, "other")
    assert driver.finals[job] == ("done", None)
    end_newer_pilots(driver, 1)
    assert list(driver.cluster.nodes) == ["other"]
