"""Which job starts when and where: priorities, dependencies, named nodes, gaps and drains."""

import pytest
from support import cli, procs
from support.holdings import (
    LISTEN,
    all_is_free,
    began,
    gate,
    join,
    kill,
    let_go,
    lines,
    node,
    until_state,
)

import sexton


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_higher_priorities_start_first_and_equal_ones_in_order():
    with sexton.Pool(1) as pool:
        pool.command(gate("first"))
        began("first")
        for name, priority in zip("abcdef", [0, -3, 5, 0, 5, 9], strict=True):
            last = pool.options(priority=priority).command(f"echo {name} >>order")
        assert last.id == 7
        let_go("first")
    assert lines("order") == list("fceadb")


def test_after_waits_for_all_and_a_failure_fails_every_dependant(pool):
    good, bad = pool.command(gate("good")), pool.command(f"{gate('bad')}; false")
    child = pool.options(after=good).submit(pow, 2, 3)
    both = pool.options(after=[good, bad]).command("touch ran")
    grandchild = pool.options(after=both.id).submit(int)
    procs.until(lambda: child.state == both.state == grandchild.state == "waiting")
    let_go("good")
    assert (child.result(30), both.state) == (8, "waiting")
    let_go("bad")
    grandchild.wait(30)
    late = pool.options(after=bad).submit(int)
    for job, cause in ((both, bad), (grandchild, both), (late, bad)):
        with pytest.raises(sexton.JobError, match=f"comes after job {cause.id}, which was not"):
            job.result(30)
        assert (job.state, job.reason) == ("failed", "dependency")
    assert pool.options(after=good).submit(int).result(30) == 0


def test_a_cancelled_dependency_fails_its_dependant(pool):
    first = pool.command("sleep 600")
    second = pool.options(after=first).command("true")
    first.cancel()
    assert (second.wait(30), second.reason) == ("failed", "dependency")


def test_an_unknown_dependency_is_refused(pool):
    with pytest.raises(Exception, match="after job 99, but there is no such job"):
        pool.options(after=99).submit(int).result(30)
    with sexton.Pool(1) as other, pytest.raises(ValueError, match="of another pool"):
        pool.options(after=other.submit(int))
    assert pool.submit(int).result(30) == 0


def test_small_jobs_fill_a_gap_but_do_not_starve_a_large_one(pool):
    pool.command(gate("elder"))
    began("elder")
    large = pool.options(cpus=2).command("echo large >>order")
    assert pool.command("echo filler >>order").wait(30) == "done"
    pool.command(gate("overtaker"))
    began("overtaker")
    small = [pool.command("echo small >>order") for _ in range(20)]
    let_go("elder")
    procs.until(lambda: node(pool)["free"]["cpus"] == 1)
    assert {job.state for job in [large, *small]} == {"queued"}
    let_go("overtaker")
    pool.shutdown()
    assert lines("order") == ["filler", "large", *["small"] * 20]


def test_a_drained_pool_finishes_what_runs_and_starts_no_more(pool):
    running = pool.command(gate("a"))
    began("a")
    pool.drain(name := node(pool)["name"], "bad fan")
    held = pool.command("true")
    assert until_state(pool, "draining")["reason"] == "bad fan"
    let_go("a")
    assert (running.wait(30), until_state(pool, "drained")["reason"]) == ("done", "bad fan")
    assert held.state == "queued"
    pool.undrain(name)
    assert (held.wait(30), node(pool)["state"], node(pool)["reason"]) == ("done", "up", None)
    with pytest.raises(ValueError, match="there is no node 'other'"):
        pool.drain("other", "why")


def test_a_drain_survives_restarts_of_controller_and_agent(service):
    controller = service.up()
    service.ok("drain here --reason 'bad fan'")
    job = service.submit("true")
    kill(controller)
    kill(procs.running("sexton.mains.agent")[0])
    service.up()
    service.ok("down")
    service.up()
    assert "bad fan" in service.ok("nodes")
    assert service.job(job)["why"] == "waits for node here, which takes no jobs: bad fan"
    assert service.json("undrain here")["state"] == "up"
    service.ok(f"wait {job}")
    assert cli.sexton("drain nowhere").returncode == 2


def test_a_service_says_why_a_job_waits_until_a_node_can_run_it(service):
    service.up(f"-j1 --name here {LISTEN}")
    wanting = {
        "--node far": "needs the node 'far', but there is no such node; there is here",
        "--gpus 1": "needs 1 GPU, but no node has any",
        "--resource licence=2": "needs 2 of 'licence', but no node has any",
        "--cpus 2": "needs 2 CPUs, but the largest node has 1",
    }
    for flags, why in wanting.items():
        done = cli.sexton(f"submit {flags} -- sh -c", "echo $SEXTON_NODE >>where")
        assert done.stderr.decode() == f"sexton: the job will wait: it {why}\n"
        assert service.job(int(done.stdout))["why"] == why
    assert cli.sexton("submit --after 99 -- true").returncode == 2
    with sexton.connect() as pool:
        holder = pool.command(gate("a"))
        began("a")
        join(service, pool, ["far"], "-j2 --gpus 1 --resource licence=2")
        service.ok("wait 1-4")
        assert lines("where") == ["far"] * 4
        pinned = pool.options(node="here").command("echo $SEXTON_NODE")
        assert service.job(pinned.id)["why"] == f"waits for 1 CPU, held by job {holder.id}"
        assert f"here {holder.id} running" in " ".join(service.ok("nodes").split())
        with pytest.warns(RuntimeWarning, match="needs 2 CPUs, but node here has 1"):
            pool.options(node="here", cpus=2)
        let_go("a")
        assert pinned.result(30).stdout == b"here\n"
        all_is_free(pool)
