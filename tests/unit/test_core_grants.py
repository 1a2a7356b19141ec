"""How the core ends grants: housekeeping, partial release, leases, and a restart among them."""

import pytest
from simulator.checkers import summary
from support.core_driver import Driver

from sexton import core
from sexton.contain.command import INLINE_BYTES
from sexton.core import nodes
from sexton.core.events import NodeAway, StopRequested, Tick
from sexton.model.jobs import Final, Outcome
from sexton.protocol.agent import Cleaned, Finished, Started, StopAttempt, Stuck
from sexton.protocol.client import ToClient
from sexton.wire import frames


def three_ranks(release_after_s=0):
    driver = Driver(release_after_s)
    for name in "abc":
        driver.join(name, lease_s=60)
    return driver, driver.submit(nodes=3)


def in_housekeeping(release_after_s):
    driver, job = three_ranks(release_after_s)
    attempts = {name: driver.finish(job, name, housekeeping=True) for name in "abc"}
    assert (driver.finals, driver.releases()) == ({job: ("done", None)}, [])
    return driver, attempts


def test_each_node_is_released_as_its_housekeeping_ends():
    driver, attempts = in_housekeeping(0)
    driver.apply(Cleaned(attempts["b"]))
    assert (driver.submit(), "b") in driver.running
    driver.apply(Cleaned(attempts["c"]), Cleaned(attempts["c"]), Cleaned(attempts["a"], "oops"))
    assert driver.releases() == [("b", False), ("c", False), ("a", True)]
    assert "oops" in driver.cluster.nodes["a"].drain


def test_clean_nodes_wait_so_long_for_the_rest_and_stragglers_go_one_by_one():
    driver, attempts = in_housekeeping(10)
    driver.apply(Cleaned(attempts["a"]))
    driver.wait(9)
    assert driver.releases() == []
    driver.wait(1)
    assert driver.releases() == [("a", False)]
    driver.apply(Cleaned(attempts["b"]))
    assert driver.releases() == [("a", False), ("b", False)]
    driver.apply(Cleaned(attempts["c"]))
    assert driver.releases()[2:] == [("c", True)]


def test_an_unreachable_node_does_not_hold_the_others_back():
    driver, attempts = in_housekeeping(1000)
    driver.apply(Cleaned(attempts["a"]), Cleaned(attempts["b"]), NodeAway("c"))
    assert driver.releases() == [("a", False), ("b", False)]
    driver.wait(60, heard="ab")
    assert driver.releases()[2:] == [("c", True)]
    assert not driver.cluster.attempts


def test_a_later_agent_with_no_housekeeping_ends_the_grant():
    driver, attempts = in_housekeeping(0)
    driver.apply(Finished(attempts["a"], Outcome(reason="lost")))
    assert driver.releases() == [("a", False)]


def test_one_rank_that_fails_cancels_the_others_and_gives_the_reason():
    driver, job = three_ranks()
    driver.finish(job, "b", reason="exit")
    stops = [(name, StopAttempt(driver.running[job, name].attempt, "cancel")) for name in "ac"]
    assert (driver.orders, driver.finals) == (stops, {})
    driver.finish(job, "a", reason="signal")
    driver.finish(job, "c")
    assert driver.finals == {job: ("failed", "exit")}


def test_the_owner_hears_that_a_rank_is_no_longer_stuck():
    driver, job = three_ranks()
    driver.apply(Stuck(driver.running[job, "a"].attempt, (7,)))
    driver.finish(job, "a")
    assert [each.state for each in driver.notices[-2:]] == ["stuck", "stopping"]


@pytest.mark.parametrize("restart", [False, True])
def test_a_cancel_with_one_rank_stuck_and_one_node_gone(restart):
    driver, job = three_ranks()
    driver.apply(StopRequested("cancel", [job]), Stuck(driver.running[job, "b"].attempt, (7,)))
    driver.apply(Cleaned(driver.finish(job, "a", housekeeping=True)), NodeAway("c"))
    if restart:
        driver.restart()
        driver.join("a", lease_s=60)
        driver.join("b", lease_s=60)
    driver.wait(60, heard="ab")
    assert (driver.cluster.jobs[job].state, driver.releases()) == (
        "stuck",
        [("a", False), ("c", False)],
    )
    driver.finish(job, "b", reason="signal")
    assert driver.finals == {job: ("cancelled", "cancel")}
    assert driver.releases()[2:] == [("b", True)]


@pytest.mark.parametrize("lease_s", [4, 60])
@pytest.mark.parametrize("absence", ["frozen", "down"])
def test_a_lease_does_not_count_the_controllers_own_absence(lease_s, absence):
    driver = Driver()
    driver.join("a", lease_s=lease_s)
    job = driver.submit()
    driver.now += 3600
    if absence == "down":
        driver.restart()
    driver.apply(Tick())
    driver.wait(lease_s - 3)
    assert not driver.finals
    driver.wait(3)
    assert driver.finals == {job: ("failed", "lost")}


@pytest.mark.parametrize(("each_second", "lost_after_s"), [(20, 8), (1, 5)])
def test_a_lease_waits_while_a_crowd_comes_back_after_a_restart(each_second, lost_after_s):
    driver, others = Driver(), [f"n{number}" for number in range(3 * each_second)]
    driver.join("last", lease_s=5)
    job = driver.submit()
    for name in others:
        driver.join(name, lease_s=60)
    driver.restart()
    for second in range(lost_after_s):
        assert not driver.finals
        for name in others[second * each_second :][:each_second]:
            driver.join(name, lease_s=60)
        driver.wait(1)
    assert driver.finals == {job: ("failed", "lost")}


def test_ticks_follow_the_shortest_lease_that_runs():
    driver = Driver()
    driver.join("local")
    assert nodes.tick_s(driver.cluster) is None
    driver.join("a", lease_s=5)
    driver.join("b", lease_s=8)
    driver.restart()
    assert nodes.tick_s(driver.cluster) == 0.5
    driver.wait(6)
    assert nodes.tick_s(driver.cluster) == 0.8
    driver.wait(8)
    assert nodes.tick_s(driver.cluster) is None


def test_a_shorter_lease_does_not_overtake_the_fence_of_the_longer_one():
    driver = Driver()
    driver.join("a", lease_s=60)
    driver.submit(reentrant=True)
    driver.restart()
    driver.join("a", lease_s=10)  # and the answer never reaches it
    driver.wait(59)
    assert driver.releases() == []
    driver.wait(1)
    assert driver.releases() == [("a", True)]


def test_a_restart_restores_the_live_state():
    driver, gang = three_ranks()
    driver.join("d", cpus=4, gpus=2, memory=100)
    retried, stuck = driver.submit(retries=2, key="k"), driver.submit(gpus=0.5, memory=10)
    cleaning = driver.submit(gpus=1)
    driver.submit(after=(gang, stuck))
    driver.submit(3, cpus=4)
    driver.finish(retried, reason="exit")
    driver.finish(cleaning, housekeeping=True)
    driver.finish(gang, "a", reason="exit")
    driver.apply(Started(driver.running[retried, "d"].attempt), StopRequested("kill", [stuck]))
    driver.apply(Stuck(driver.running[stuck, "d"].attempt, (7, 8)))
    live, counts = summary(driver.cluster), +driver.cluster.counts
    assert counts.keys() == {"waiting", "queued", "running", "stopping", "stuck", "done"}
    driver.restart()
    assert summary(driver.cluster) == live


def test_all_that_512_ranks_write_in_line_reaches_the_client():
    driver = Driver()
    for number in range(512):
        driver.join(f"n{number}")
    driver.submit(nodes=512)
    for assign in driver.running.values():
        text = (b"%4d" % assign.rank) * (INLINE_BYTES // 4)
        report = Finished(assign.attempt, Outcome(stdout=text, stderr=text))
        effects = core.apply(driver.cluster, report, 0)
    sent = [each.message for each in effects if type(getattr(each, "message", None)) is Final]
    [final] = frames.Decoder(ToClient).take(bytearray(frames.encode(sent)))
    for stream in ("stdout", "stderr"):
        found = [(int(each[-4:]), len(each)) for each in final.outcome.output(stream)]
        assert found == [(rank, INLINE_BYTES) for rank in range(512)]
