"""What a pilot does, whichever engine it comes from."""

import os
import shlex
import signal
from concurrent.futures.process import BrokenProcessPool

import clusters
import pytest
from clusters import STUBBORN, WITH_DAEMON, await_sleepers, await_state
from support import cli, procs


def test_run_on_several_nodes_with_awkward_paths_and_set_up_lines(engine, tmp_path):
    odd = tmp_path / 'it\'s a "dir" $x 100%j'
    odd.mkdir()
    (tmp_path / "tool").write_text('#!/bin/sh\necho "$SEXTON_RANK|$SEXTON_NODE|$LOADED|$PWD"\n')
    (tmp_path / "tool").chmod(0o755)
    setup = [f"PATH={tmp_path}:$PATH # as a module would", "cat; export LOADED='a \"b\"'"]
    line = f"run {engine.run_flags(nodes=2, setup=setup)} --nodes 2 --state state -- tool"
    done = cli.sexton(line, cwd=odd)
    assert done.returncode == 0, done.stderr
    ranks, nodes, *rest = zip(
        *(line.split("|") for line in done.stdout.decode().splitlines()), strict=True
    )
    assert (sorted(ranks), len(set(nodes))) == (["0", "1"], 2)
    assert rest == [('a "b"',) * 2, (str(odd),) * 2]
    assert not list(odd.glob("state/pilots/*/ticket"))
    engine.assert_gone()


def test_cancel_lets_jobs_and_housekeeping_end_in_order(engine, pool, tmp_path):
    pilot = pool.add_pilot(engine.name, **engine.options(housekeeping=f"echo >>{tmp_path}/kept"))
    assert pool.submit(lambda: os.environ["SEXTON_NODE"]).result(60).endswith(f".p{pilot.id}")
    polite = pool.command("trap 'touch asked; exit' TERM; sleep 600 & wait")
    escaping = pool.options(grace=0.2).command(WITH_DAEMON)
    await_sleepers(3)
    assert (pilot.state, pilot.cancel()) == ("running", True)
    assert (pilot.wait(30), pilot.reason) == ("done", "cancel")
    engine.assert_gone()
    assert (polite.wait(5), escaping.wait(5)) == ("cancelled", "cancelled")
    assert (tmp_path / "asked").exists()
    assert (tmp_path / "kept").read_text() == "\n" * 3
    assert (pilot.kill(), pilot.state) == (False, "done")


def test_drain_lets_a_running_job_finish_and_starts_no_other(engine, pool, tmp_path):
    pilot = pool.add_pilot(engine.name, **engine.options())
    job = pool.command(f"touch began; {cli.wait_for_file('go')}; echo finished")
    procs.until((tmp_path / "began").exists)
    pilot.cancel(drain=True)
    await_state(pilot, "stopping")
    later = pool.command("true")
    with pytest.raises(TimeoutError):
        pilot.wait(0.3)
    (tmp_path / "go").touch()
    assert job.result(30).stdout == b"finished\n"
    assert pilot.wait(30) == "done"
    engine.assert_gone()
    assert later.state == "queued"


def test_kill_during_a_cancel(engine, pool):
    pilot = pool.add_pilot(engine.name, **engine.options())
    jobs = [pool.options(grace="1h").command(text) for text in (STUBBORN, WITH_DAEMON)]
    await_sleepers(3)
    pilot.cancel()
    await_sleepers(2)
    with pytest.raises(TimeoutError):
        pilot.wait(0.3)
    assert (pilot.state, len(clusters.sleepers())) == ("stopping", 2)
    pilot.kill()
    assert pilot.wait(30) == "killed"
    engine.assert_gone()
    assert [job.wait(5) for job in jobs] == ["cancelled"] * 2


@pytest.mark.parametrize(("stop_mode", "state"), [("cancel", "done"), ("kill", "killed")])
def test_a_set_up_line_that_hangs_ends_with_its_pilot(engine, pool, stop_mode, state):
    setup = ["true & wait", f"{clusters.SLEEP} &", f"({STUBBORN}) | cat"]
    pilot = pool.add_pilot(engine.name, **engine.options(setup=setup))
    await_sleepers(2)
    getattr(pilot, stop_mode)()
    assert pilot.wait(30) == state
    engine.assert_gone()


def test_kill_of_a_frozen_agent(engine, pool):
    pilot = pool.add_pilot(engine.name, **engine.options())
    job = pool.options(grace="1h").command(WITH_DAEMON)
    await_sleepers(2)
    os.kill(pool.nodes()[0]["pid"], signal.SIGSTOP)
    pilot.kill()
    assert pilot.wait(30) == "killed"
    engine.assert_gone()
    assert job.wait(5) in ("cancelled", "failed")


def test_a_pilot_whose_agent_is_killed_fails_and_leaves_nothing(engine, pool):
    pilot = pool.add_pilot(engine.name, **engine.options())
    job = pool.options(grace=0.1).command(WITH_DAEMON)
    await_sleepers(2)
    os.kill(pool.nodes()[0]["pid"], signal.SIGKILL)
    assert pilot.wait(30) == "failed"
    assert "killed by signal 9" in pilot.reason
    engine.assert_gone()
    assert (job.wait(5), job.reason) == ("failed", "lost")


def test_close_kills_only_what_is_left_at_the_timeout(engine, pool):
    pilot = pool.add_pilot(engine.name, **engine.options())
    pool.options(grace="1h").command(WITH_DAEMON)
    await_sleepers(2)
    pool.close(timeout=0.3)
    engine.assert_gone()
    assert pilot.state == "killed"


def test_a_new_controller_adopts_a_pilot_and_down_cancels_it(engine, service, tmp_path):
    controller = service.up("-j0")
    assert service.ok(f"pilot add {engine.flags()}") == "1\n"
    first = service.submit(f"echo >>runs; {cli.wait_for_file('go')}; echo kept")
    second = service.submit(WITH_DAEMON, "--grace 0.1")
    pids = await_sleepers(2)
    service.until(first, "running")
    before = clusters.pilot(service, 1)
    os.kill(controller, signal.SIGKILL)
    procs.until(lambda: not procs.alive(controller))
    (tmp_path / "go").touch()
    service.up("")
    service.ok(f"wait {first}")
    assert (service.ok(f"logs {first}"), (tmp_path / "runs").read_text()) == ("kept\n", "\n")
    assert (clusters.pilot(service, 1), clusters.sleepers()) == (before, pids)
    assert service.json("audit") == []
    service.ok("down")
    engine.assert_gone()
    service.up("-j0")
    assert clusters.pilot(service, 1)["state"] == "done"
    assert service.job(second)["state"] == "cancelled"
    assert "joined as" in service.ok("pilot logs 1")


def test_a_pilot_cancels_itself_before_its_time_limit(engine, pool):
    pilot = pool.add_pilot(engine.name, **engine.options(time="4s"))
    too_long = pool.options(timeout="1m").command("true")
    job = pool.command(WITH_DAEMON)
    assert (pilot.wait(60), pilot.reason) == ("done", "time limit")
    engine.assert_gone()
    assert (job.wait(5), job.reason, too_long.state) == ("cancelled", "preempted", "queued")


def test_a_pilot_leaves_when_its_pools_controller_is_killed_for_good(engine, pool, temporary):
    pool.add_pilot(engine.name, **engine.options())
    job = pool.options(grace=0.1).command(WITH_DAEMON)
    await_sleepers(2)
    (controller,) = procs.running("sexton.mains.early")
    os.kill(controller, signal.SIGKILL)
    assert isinstance(job.exception(30), BrokenProcessPool)
    procs.until(lambda: not clusters.processes("import sexton"))
    procs.until(lambda: not engine.is_batch or not clusters.queue())
    engine.assert_gone()


def test_a_run_fails_with_the_cause_when_the_far_side_has_no_sexton(engine, tmp_path):
    python = tmp_path / "bare python"
    python.write_text(f'#!/bin/sh\nexec {shlex.quote(cli.COMMAND[0])} -IS "$@"\n')
    python.chmod(0o755)
    done = cli.sexton(f"run {engine.run_flags(python=python)} -- true")
    assert done.returncode == 1
    assert b"No module named 'sexton'" in done.stderr
    engine.assert_gone()


def test_a_pilot_fails_when_one_of_its_nodes_does_not_start(engine, tmp_path):
    python = tmp_path / "python"
    python.write_text(
        f"#!/bin/sh\nmkdir {tmp_path}/first 2>/dev/null && echo broken node && exit 3\n"
        f'exec {shlex.quote(cli.COMMAND[0])} "$@"\n'
    )
    python.chmod(0o755)
    done = cli.sexton(f"run {engine.run_flags(nodes=2, python=python)} --nodes 2 -- true")
    assert done.returncode == 1
    assert b"broken node" in done.stderr
    engine.assert_gone()
