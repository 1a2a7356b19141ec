"""Jobs on several nodes, and how their nodes are released one by one."""

import os
import signal
import socket

import pytest
from support import cli, procs
from support.holdings import (
    LISTEN,
    all_is_free,
    began,
    busy,
    flag,
    gate,
    join,
    kill,
    let_go,
    lines,
    node,
    releases,
    until_state,
)
from support.unkillable import MAY_NOT_KILL, UNKILLABLE, needs_root

import sexton

HELD = f"-j1 {flag('housekeeping', gate('hk-$SEXTON_NODE'))}"
RANK = gate("$SEXTON_NODE")


@pytest.fixture
def start(service):
    """Starts a service with the nodes a, b and c, and returns a pool and the agents."""
    pools = []

    def start(flags="", agent_flags="-j1", names="abc"):
        service.up(f"-j0 {LISTEN} {flags}")
        pools.append(pool := sexton.connect())
        return pool, join(service, pool, names, agent_flags)

    yield start
    for pool in pools:
        pool.close(timeout=0)
    sexton.Pool(1).shutdown()  # any start clears up after the agents that were killed


def listed(service):
    [each] = service.json("housekeeping list")
    return tuple("".join(sorted(each[name])) for name in ("pending", "held", "released"))


def test_all_ranks_start_at_once_with_their_rank_and_the_hosts(service, start):
    pool, _ = start()
    pool.options(node="b").command(gate("elder"))
    began("elder")
    job = pool.options(nodes=3).command(f"echo $SEXTON_RANK $SEXTON_HOSTS $SEXTON_JOB; {RANK}")
    assert service.job(job.id)["why"] == "waits for 1 CPU on each of 3 nodes, held by job 1"
    assert busy(pool) == ["b"]
    let_go("elder")
    began(*"abc")
    assert pool.audit() == []
    let_go("a", "b")
    procs.until(lambda: busy(pool) == ["c"])
    assert (job.state, pool.audit()) == ("running", [])
    let_go("c")
    hosts = ",".join([socket.gethostname()] * 3)
    assert job.result(30).stdout.decode() == "".join(f"{n} {hosts} 2\n" for n in range(3))
    assert [final for _, final in releases(service, job.id)] == [False, False, True]
    assert pool.options(nodes=2).submit(os.getenv, "SEXTON_RANK").result(30) == "0"
    assert pool.submit(os.getenv, "SEXTON_RANK").result(30) is None
    assert pool.command("printf %s $SEXTON_RANK $SEXTON_HOSTS").result(30).stdout == b""
    all_is_free(pool)


def test_a_rank_that_fails_cancels_the_others_and_a_retry_runs_them_all_again(start):
    pool, _ = start()
    script = f"trap 'echo $SEXTON_NODE >>asked; exit' TERM; {RANK}; exit 7"
    job = pool.options(nodes=3).command(script)
    began(*"abc")
    let_go("b")
    assert (job.exception(30).returncode, job.reason) == (7, "exit")
    assert sorted(lines("asked")) == ["a", "c"]
    job = pool.options(nodes=3, retries=1).command("[ $SEXTON_ATTEMPT = 2 ] && echo again")
    assert job.result(30).stdout == b"again\n" * 3
    all_is_free(pool)


def test_a_prolog_that_fails_on_one_node_drains_only_that(start):
    pool, _ = start("", f"-j1 {flag('prolog', '[ $SEXTON_NODE != b ]')}")
    job = pool.options(nodes=3).command("sleep 600")
    assert (job.wait(30), job.reason) == ("failed", "prolog")
    all_is_free(pool)
    assert [each["state"] for each in pool.nodes()] == ["up", "drained", "up"]


def test_a_node_that_dies_during_the_job_fails_it_and_all_is_released(service, start):
    pool, agents = start("--lease 3 --release-after 1h")
    job = pool.options(nodes=3).command(RANK)
    began(*"abc")
    agents["b"].kill()
    assert (job.wait(30), job.reason) == ("failed", "lost")
    assert procs.running("/bin/sh -c touch") == []
    all_is_free(pool)
    assert [final for _, final in releases(service, job.id)] == [False, False, True]


def test_each_node_is_released_as_its_housekeeping_ends(service, start):
    pool, _ = start("", HELD)
    job = pool.options(nodes=3).command("true")
    assert (job.wait(30), listed(service)) == ("done", ("abc", "", ""))
    let_go("hk-b")
    procs.until(lambda: busy(pool) == ["a", "c"])
    assert pool.command("echo $SEXTON_NODE").result(30).stdout == b"b\n"
    service.ok("housekeeping kill c")
    assert listed(service) == ("a", "", "bc")
    let_go("hk-a")
    all_is_free(pool)
    assert releases(service, job.id) == [("b", False), ("c", False), ("a", True)]


def test_release_after_holds_clean_nodes_for_the_rest(service, start):
    pool, _ = start("--release-after 1h", HELD)
    job = pool.options(nodes=3).command("true")
    let_go("hk-a", "hk-b")
    job.result(30)
    procs.until(lambda: listed(service) == ("c", "ab", ""))
    assert node(pool, "a")["holders"][0]["state"] == "held for the other nodes"
    assert (busy(pool), pool.audit(fix=True)) == (list("abc"), [])
    let_go("hk-c")
    all_is_free(pool)
    assert [final for _, final in releases(service, job.id)] == [False, False, True]


def test_then_it_releases_them_and_the_stragglers_one_by_one(service, start):
    pool, _ = start("--release-after 0.5", HELD)
    job = pool.options(nodes=3).command("true")
    job.result(30)
    for name, left in (("a", ["b", "c"]), ("c", ["b"]), ("b", [])):
        let_go(f"hk-{name}")
        procs.until(lambda left=left: busy(pool) == left)
    assert releases(service, job.id) == [("a", False), ("c", False), ("b", True)]
    times = {
        each["type"]: each["time"] for each in service.events(job.id) if each.get("node") == "a"
    }
    assert times["release"] - times["cleaned"] > 0.3


def test_a_node_that_dies_during_housekeeping_holds_no_other_back(service, start):
    pool, agents = start("--release-after 1h", HELD)
    job = pool.options(nodes=3).command("true")
    job.result(30)
    began("hk-b")
    agents["b"].kill()
    let_go("hk-a", "hk-c")
    procs.until(lambda: busy(pool) == ["b"])
    assert [(each["kind"], each["node"], each["fixed"]) for each in pool.audit(fix=True)] == [
        ("unreachable", "b", False)
    ]
    assert cli.sexton("housekeeping kill b").returncode == 1
    let_go("hk-b")
    join(service, pool, "b", HELD)
    all_is_free(pool)
    assert releases(service, job.id)[2:] == [("b", True)]


@needs_root
@pytest.mark.parametrize("restart", [False, True], ids=["", "restart"])
def test_one_rank_will_not_die_and_one_node_vanishes(service, start, restart):
    def maybe_restart():
        if restart:
            kill(service.json("status")["controller"]["pid"])
            service.up("")

    pool, agents = start("--lease 4 --release-after 1h", HELD, "ac")
    join(service, pool, "b", HELD, prefix=MAY_NOT_KILL)
    script = f"[ $SEXTON_NODE = b ] && exec {' '.join(UNKILLABLE)}; {RANK}"
    job = pool.options(nodes=3, grace=0).command(script)
    began("a", "c")
    [pid] = cli.sleepers(1)
    agents["c"].send_signal(signal.SIGSTOP)
    job.cancel()
    began("hk-a")
    agents["c"].kill()
    maybe_restart()
    let_go("hk-a")
    assert service.until(job.id, "stuck")["pids"] == [pid]
    assert f"pid {pid} " in until_state(pool, "draining", "b")["reason"]
    until_state(pool, "lost", "c")
    maybe_restart()
    assert service.job(job.id)["state"] == "stuck"
    assert str(pid) in service.ok("nodes")
    procs.until(lambda: node(pool, "b")["connected"])
    assert "b" in busy(pool) and "c" not in busy(pool)
    assert [each for each in pool.audit(fix=True) if each["kind"] != "unreachable"] == []

    os.kill(pid, signal.SIGKILL)
    assert (job.wait(30), job.reason) == ("cancelled", "cancel")
    began("hk-b")
    assert until_state(pool, "up", "b")["holders"][0]["state"] == "housekeeping"
    maybe_restart()
    let_go("hk-b")
    procs.until(lambda: all(node(pool, name)["connected"] for name in "ab"))
    all_is_free(pool)
    found = releases(service, job.id)
    assert sorted(name for name, _ in found) == list("abc")
    assert [final for _, final in found] == [False, False, True]
    assert pool.options(nodes=2).command("true").wait(30) == "done"


@needs_root
def test_housekeeping_that_will_not_die_drains_its_node_until_it_does(service, start):
    pool, _ = start(names="")
    script = flag("housekeeping", f"exec {' '.join(UNKILLABLE)}")
    join(service, pool, "a", f"-j1 {script}", prefix=MAY_NOT_KILL)
    pool.command("true").result(30)
    [pid] = cli.sleepers(1)
    assert cli.sexton("housekeeping kill --all").returncode == 1
    assert f"pid {pid} " in until_state(pool, "draining")["reason"]
    assert (pool.audit(fix=True), busy(pool)) == ([], ["a"])
    os.kill(pid, signal.SIGKILL)
    until_state(pool, "up")
    all_is_free(pool)
