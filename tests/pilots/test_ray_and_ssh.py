"""Ray's and SSH's own ways, and the death of each process that a pilot depends on."""

import os
import signal
import subprocess
import sys

import clusters
import pytest
from clusters import WITH_DAEMON, await_sleepers
from support import cli, procs

import sexton


def test_a_ray_pilot_reserves_its_cpus_and_one_that_waits_is_withdrawn(ray, pool):
    full = pool.add_pilot("ray", **ray.options(nodes=2))
    assert pool.options(nodes=2, cpus=2).command("true").wait(60) == "done"
    withdrawn, following = (pool.add_pilot("ray", address=clusters.RAY_ADDRESS) for _ in range(2))
    with pytest.raises(TimeoutError):
        withdrawn.wait(3)
    assert (withdrawn.state, following.state) == ("pending", "pending")
    withdrawn.cancel()
    assert withdrawn.wait(30) == "done"
    full.cancel()
    clusters.await_state(following, "running")
    (node,) = [each for each in pool.nodes() if each["pilot"] == following.id]
    assert node["total"]["cpus"] == 1


def test_a_ray_pilot_that_does_not_fit_is_demand_for_the_autoscaler(ray, pool):
    pilot = pool.add_pilot("ray", **ray.options(cpus=3))
    look = f"""if True:
        import time
        from ray.autoscaler.v2.sdk import get_cluster_status
        status = lambda: get_cluster_status({clusters.RAY_ADDRESS!r})
        while not (groups := status().resource_demands.placement_group_demand):
            time.sleep(0.1)
        print(groups[0].bundles_by_count[0].bundle)
    """
    assert subprocess.check_output([sys.executable, "-c", look], timeout=60) == b"{'CPU': 3.0}\n"
    procs.until(lambda: "it waits for Ray to add nodes" in (pilot.reason or ""))
    pilot.cancel()
    assert pilot.wait(30) == "done"


def test_ray_under_uv_on_a_machine_that_is_no_node(ray, tmp_path):
    """Ray looks for a node, and for `uv run`, among the processes that it can see."""
    (tmp_path / "run").write_text('"$@"; exit\n')
    argv = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
    argv += ["bash", "-c", '(exec -a uv bash run "$@"); exit', "-"]
    argv += cli.words(f"run {ray.run_flags()} -- sh -c 'echo ${{RAY_JOB_ID-none}}'")
    done = subprocess.run(argv, capture_output=True, timeout=90)
    assert (done.returncode, done.stdout) == (0, b"none\n"), done.stderr


def test_nothing_survives_when_ray_kills_the_actor(ray, pool):
    pilot = pool.add_pilot("ray", **ray.options())
    job = pool.options(grace="1h").command(WITH_DAEMON)
    await_sleepers(2)
    (actor,) = procs.running("ray::PilotActor")
    os.kill(actor, signal.SIGKILL)
    assert pilot.wait(30) == "failed"
    assert "Ray says" in pilot.reason
    assert job.wait(30) in ("cancelled", "failed")
    procs.until(lambda: not clusters.of_pilots())


def test_kill_ends_a_pilot_whose_host_does_not_answer(ssh, pool):
    pilot = pool.add_pilot("ssh", **ssh.options())
    job = pool.options(grace="1h").command(WITH_DAEMON)
    await_sleepers(2)
    agent = pool.nodes()[0]["pid"]
    frozen = [agent, procs.parent(agent)]
    for pid in frozen:
        os.kill(pid, signal.SIGSTOP)
    try:
        pilot.kill()
        assert pilot.wait(30) == "killed"
        assert not job.done()  # it is still running, and nothing pretends otherwise
    finally:
        for pid in frozen:
            os.kill(pid, signal.SIGCONT)
    assert job.wait(30) == "cancelled"
    procs.until(lambda: not clusters.of_pilots())
    assert pilot.state == "killed"


@pytest.mark.parametrize("victim", ["ssh", "tender", "guard"])
def test_nothing_survives_a_killed_link_of_the_chain(ssh, pool, victim):
    pilot = pool.add_pilot("ssh", **ssh.options())
    job = pool.options(grace="1h").command(WITH_DAEMON)
    await_sleepers(2)
    (tender,) = procs.running("sexton.engines.tended.tend(")
    (client,) = procs.below(tender)
    guard = procs.parent(pool.nodes()[0]["pid"])
    os.kill({"ssh": client, "tender": tender, "guard": guard}[victim], signal.SIGKILL)
    assert pilot.wait(30) == "failed"
    assert job.wait(30) == "cancelled"
    procs.until(lambda: not clusters.of_pilots())
    pool.add_pilot("ssh", **ssh.options())
    assert pool.command("true").result(30).returncode == 0


def test_a_pilot_outlives_the_process_that_runs_the_engines(pool):
    pilot = pool.add_pilot("local", cpus=1)
    assert pool.command("true").wait(30) == "done"
    (host,) = procs.running("sexton.mains.engines.main")
    os.kill(host, signal.SIGKILL)
    assert pool.command("true").wait(30) == "done"
    pilot.kill()
    assert pilot.wait(30) == "killed"


def test_a_client_of_a_service_closes_only_its_own_pilots(service):
    service.up("-j0")
    service.ok("pilot add local --cpus 1")
    pool = sexton.connect()
    own = pool.add_pilot("local", cpus=1)
    procs.until(lambda: [each.state for each in pool.pilots()] == ["running"] * 2)
    pool.close()
    assert (own.state, clusters.pilot(service, 1)["state"]) == ("done", "running")


def test_a_set_up_line_that_hangs_ends_with_its_connection(ssh, pool):
    pilot = pool.add_pilot("ssh", **ssh.options(setup=[clusters.SLEEP]))
    await_sleepers(1)
    (tender,) = procs.running("sexton.engines.tended.tend(")
    os.kill(tender, signal.SIGKILL)
    assert pilot.wait(30) == "failed"
    procs.until(lambda: not clusters.of_pilots())
