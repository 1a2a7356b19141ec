"""Resources that belong to the whole service, and exit statuses that queue a job again."""

import os
import signal
import sys
from pathlib import Path

import pytest
from support import cli, procs

import sexton


def test_licences_are_counted_over_all_nodes_and_outlive_the_controller(service):
    controller = service.up("-j2 --name here --listen 127.0.0.1:0 --shared licence=2")
    service.agent("there", "-j2")
    wide = service.submit(
        f'[ "$SEXTON_RANK" = 0 ] || {cli.wait_for_file("go")}', "--nodes 2 --resource licence=1"
    )
    one = service.submit(cli.wait_for_file("go"), "--resource licence=1")
    waiting = service.submit("true", "--resource licence=0.5")
    service.until(one, "running")
    procs.until(lambda: any(each["type"] == "release" for each in service.events(wide)))

    os.kill(controller, signal.SIGKILL)
    procs.until(lambda: not procs.alive(controller))
    service.up("")
    procs.until(lambda: all(node["connected"] for node in service.json("nodes")))
    service.ok(f"wait {service.submit('true')}")
    assert service.job(waiting)["why"] == f"waits for 0.5 of 'licence', held by job {wide}, {one}"
    assert service.json("status")["shared"] == {"licence": {"total": 2, "free": 0}}
    assert service.json("audit") == []

    never = cli.sexton("submit --resource licence=3 -- true")
    assert b"needs 3 of 'licence', but there are only 2" in never.stderr
    Path("go").touch()
    service.ok(f"wait {wide} {one} {waiting}")
    procs.until(lambda: "licence: 2 of 2 free" in service.ok("status"))
    assert service.json("audit") == []


def test_small_jobs_do_not_starve_one_that_needs_every_licence(here):
    with sexton.Pool(4, shared={"licence": 2}) as pool:
        one, both = (pool.options(resources={"licence": count}) for count in (1, 2))
        first = one.command(cli.wait_for_file("first"))
        large = both.command("true")
        second = one.command(cli.wait_for_file("second"))
        third = one.command("true")
        procs.until(lambda: second.state == "running")
        Path("first").touch()
        first.result(30)
        pool.command("true").result(30)
        assert (large.state, third.state) == ("queued", "queued")
        Path("second").touch()
        assert (large.wait(30), third.wait(30)) == ("done", "done")
        with pytest.raises(ValueError, match="there are only 2"):
            pool.options(resources={"licence": 3})
    with pytest.raises(ValueError, match="both shared and a resource of this node"):
        sexton.Pool(1, resources={"licence": 1}, shared={"licence": 1})


@pytest.mark.parametrize("held", [{"resources": {"licence": 1}}, {"pin": True}])
def test_an_idle_warm_worker_makes_way(held):
    cpus = len(os.sched_getaffinity(0))
    with sexton.Pool(2 * cpus, shared={"licence": 1}) as pool:
        holding = pool.options(cpus=cpus, **held)
        worker = holding.options(keep_warm=True).submit(os.getpid).result(30)
        holding.command("true").result(30)
        assert (procs.alive(worker), pool.audit()) == (False, [])


def test_an_exit_status_queues_a_job_again_and_uses_no_retry(pool):
    again = pool.options(requeue_on="85,86", retries=1)
    job = again.command("set -- 85 1 86 85 0; shift $((SEXTON_ATTEMPT - 1)); exit $1")
    assert (job.wait(30), job.attempts) == ("done", 5)
    job = again.submit(lambda: os.environ["SEXTON_ATTEMPT"] == "4" or sys.exit(85))
    assert (job.result(30), job.attempts) == (True, 4)

    trapping = "trap 'exit 85' TERM; sleep 600 & wait"
    job = again.options(retries=0, timeout=0.2).command(trapping)
    assert (job.wait(30), job.reason, job.attempts) == ("failed", "timeout", 1)
    job = again.command(trapping)
    cli.sleepers(1)
    job.cancel()
    assert (job.wait(30), job.attempts) == ("cancelled", 1)
    job = pool.options(requeue_on=[1]).command(["false"])
    assert (job.wait(60), job.reason, job.attempts) == ("failed", "exit", 1001)
    with pytest.raises(ValueError, match="from 1 to 255"):
        pool.options(requeue_on=0)
