"""Which job the core starts next, and where, and what that costs."""

import sys

import pytest
from support.core_driver import Driver

from sexton import core
from sexton.core.events import DrainRequested, Place, StopRequested
from sexton.model.jobs import UNIT, Outcome
from sexton.protocol.agent import Finished


@pytest.fixture
def driver():
    return Driver()


def run_dry(driver):
    while driver.running:
        driver.finish()
    return driver.started


def test_priority_comes_before_age_whatever_the_need(driver):
    low = driver.submit(priority=-1)
    plain = driver.submit(2, cpus=0.75)
    high = driver.submit(priority=5)
    highest = driver.submit(cpus=0.75, priority=10**6)
    driver.join("a")
    assert run_dry(driver) == [highest, high, *plain, low]


def test_a_newcomer_takes_turns_with_a_long_queue_and_does_not_displace_it(driver):
    driver.join("a")
    many = driver.submit(100, owner=1)
    for _ in range(50):
        driver.finish()
    few = driver.submit(3, owner=2)
    assert run_dry(driver)[51:57] == [
        job for pair in zip(many[51:], few, strict=False) for job in pair
    ]


def test_a_small_job_fills_a_gap_that_the_large_one_cannot_use(driver):
    driver.join("a", cpus=4)
    elder = driver.submit(cpus=3)
    large, small = driver.submit(cpus=4), driver.submit()
    assert driver.started == [elder, small]
    assert run_dry(driver)[-1] == large


@pytest.mark.parametrize(
    ("nodes", "large", "small"),
    [
        (1, {"cpus": 4}, {}),
        (3, {"cpus": 4}, {}),
        (3, {"cpus": 4, "nodes": 3}, {}),
        (3, {"cpus": 2, "nodes": 2}, {}),
        (3, {"cpus": 4, "node": "n1"}, {}),
        (2, {"gpus": 2}, {"gpus": 0.5}),
        (2, {"memory": 100}, {"memory": 25}),
    ],
)
def test_a_stream_of_small_jobs_never_starves_a_large_one(driver, nodes, large, small):
    for index in range(nodes):
        driver.join(f"n{index}", cpus=4, gpus=2, memory=100)
    driver.submit(4 * nodes, **small)
    job = driver.submit(**large)
    driver.submit(200, **small)
    for _ in range(2 * 4 * nodes):  # its elders, and one generation of overtakers
        driver.finish()
    assert job in driver.started


def test_a_job_that_no_node_can_run_holds_nobody_up(driver):
    driver.join("a", cpus=2)
    huge = driver.submit(cpus=8, priority=9)
    small = driver.submit(2)
    assert driver.started == small
    driver.join("b", cpus=8)
    assert (huge, "b") in driver.running


def test_a_job_on_several_nodes_is_granted_all_or_nothing(driver):
    driver.join("a")
    driver.join("b")
    single, job = driver.submit(), driver.submit(nodes=2)
    assert driver.started == [single]
    assert sum(node.free.cpus for node in driver.cluster.nodes.values()) == UNIT
    driver.finish()
    ranks = {assign.rank: (node, assign.hosts) for (_, node), assign in driver.running.items()}
    assert driver.started[1:] == [job, job]
    assert all(hosts[rank] == node for rank, (node, hosts) in ranks.items()) and len(ranks) == 2


def test_parts_of_a_gpu_share_one_device_and_leave_the_other_whole(driver):
    driver.join("a", cpus=8, gpus=2)
    half, *quarters = driver.submit(gpus=0.5), *driver.submit(2, gpus=0.25)
    whole, none, late = driver.submit(gpus=1), driver.submit(), driver.submit(gpus=0.5)
    devices = {job: assign.devices for (job, _), assign in driver.running.items()}
    assert devices == {half: (0,), quarters[0]: (0,), quarters[1]: (0,), whole: (1,), none: ()}
    driver.finish(quarters[0])
    assert late not in driver.started
    driver.finish(quarters[1])
    assert driver.running[late, "a"].devices == (0,)


def test_parts_of_two_gpus_do_not_add_up_to_one(driver):
    driver.join("a", cpus=8, gpus=2)
    driver.submit(2, gpus=0.6)
    assert driver.submit(gpus=0.8) not in driver.started


def test_a_job_waits_for_all_that_it_comes_after(driver):
    driver.join("a", cpus=4)
    first, second = driver.submit(2, retries=1)
    last = driver.submit(after=(first, second, first))
    driver.finish(first)
    driver.finish(second, reason="exit")
    assert driver.cluster.jobs[last].state == "waiting"
    driver.finish(second)
    assert (last, "a") in driver.running


@pytest.mark.parametrize("restart", [False, True])
def test_a_cancel_fails_a_long_chain_of_dependants(driver, restart):
    chain = [driver.submit()]
    chain += (driver.submit(after=(index,)) for index in range(1, sys.getrecursionlimit() + 10))
    if restart:
        driver.restart()
    driver.apply(StopRequested("cancel", chain[:1]))
    assert {driver.finals[job] for job in chain[1:]} == {("failed", "dependency")}


def test_a_drain_lets_jobs_finish_starts_none_and_survives_a_restart(driver):
    driver.join("a")
    first, second = driver.submit(2)
    driver.apply(DrainRequested("a", "a fan"))
    driver.restart()
    driver.join("a")
    driver.finish()
    assert (driver.finals, driver.started) == ({first: ("done", None)}, [first])
    driver.apply(DrainRequested("a", None))
    assert driver.started == [first, second]


def lines_per_placement(queued):
    driver = Driver()
    for shape in range(20):
        driver.submit(queued // 20, owner=shape, cpus=1 + shape % 4, memory=1 + shape // 4)
    driver.join("a", cpus=8, memory=100)
    cluster, lines = driver.cluster, 0

    def count(frame, event, _):
        nonlocal lines
        lines += 1
        return count

    earlier, before = sys.gettrace(), cluster.last_attempt
    sys.settrace(count)
    try:
        for _ in range(200):
            core.apply(cluster, Finished(next(iter(cluster.attempts)), Outcome(wall_s=1)), 0)
            core.apply(cluster, Place(), 0)
    finally:
        sys.settrace(earlier)
    return lines / (cluster.last_attempt - before)


def test_the_work_of_a_placement_does_not_grow_with_the_queue():
    assert lines_per_placement(40_000) < 1.1 * lines_per_placement(1000)


def test_children_keep_their_parents_place_over_a_restart():
    driver = Driver()
    driver.join("a", cpus=2)
    parent, other = driver.submit(priority=5), driver.submit()
    driver.submit(3, priority=1)
    child = driver.submit(owner=2, parent=driver.running[parent, "a"].attempt)
    driver.restart()
    driver.join("a", cpus=2)
    driver.finish(other)
    assert driver.started == [parent, other, child]
