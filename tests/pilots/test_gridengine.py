"""Pilots and Grid Engine's own ways: parallel environments, error states and its signals."""

import json
import os
import signal
import subprocess
from pathlib import Path

import clusters
import pytest
from clusters import SLEEP, WITH_DAEMON, await_sleepers, queue
from support import cli, procs

pytestmark = [pytest.mark.gridengine, pytest.mark.usefixtures("gridengine")]


def shown(job):
    return subprocess.check_output(["qstat", "-j", job], text=True)


def test_whole_nodes_and_a_qdel_that_gives_grace_and_leaves_nothing(gridengine, pool, monkeypatch):
    for name in ("SLURM_JOB_ID", "SLURM_CPUS_ON_NODE", "SLURM_JOB_END_TIME"):
        monkeypatch.setenv(name, "1")  # as if it were added from a Slurm job
    monkeypatch.setenv("BASH_FUNC_load%%", "() { :\n}")  # as `export -f` leaves it
    options = gridengine.options(nodes=2, cpus=None, memory="300M", time="1-0", setup=["load"])
    pilot = pool.add_pilot("gridengine", **options)
    view = pool.options(nodes=2, grace="1h")
    polite = view.command(f"trap 'echo >>saved; exit 0' TERM; {SLEEP} & wait")
    escaping = view.command(WITH_DAEMON)
    await_sleepers(6)
    sizes = {n["name"]: (n["total"]["cpus"], n["total"]["memory"] >> 20) for n in pool.nodes()}
    assert sizes == {"node1.p1": (2, 300), "node2.p1": (2, 300)}
    (job,) = queue()
    assert all(each in shown(job) for each in ("h_rt=86400", "mem_free=300M", "mpi range: 4"))
    clusters.delete(job)
    assert pilot.wait(60) == "failed"
    gridengine.assert_gone()
    assert (polite.wait(5), escaping.wait(5)) == ("cancelled", "cancelled")
    assert Path("saved").read_text() == "\n\n"


def test_what_cannot_run_fails_with_the_cause(pool):
    cases = [
        ({"cpus": 3}, "smp has at most 2 slots on a host; mpi may spread"),
        ({"nodes": 3, "cpus": 2}, "smp keeps to one host; mpi is refused"),
        ({"pe": "orte"}, "no parallel environment 'orte'; there are mpi, smp"),
        ({"args": ["-pe", "mpi", "64"]}, "never be granted"),
        ({"args": ["-q", "nope"]}, 'unknown queue "nope"'),
        ({"args": ["-t", "1-3"]}, "cannot be submitted with -t"),
        ({"memory": "900T"}, "no host has more than"),
        ({"gpus": 1}, "counts no GPUs"),
        ({"args": ["-wd", "/nowhere"]}, "can't chdir to /nowhere"),
    ]
    pilots = [pool.add_pilot("gridengine", **options) for options, _ in cases]
    for pilot, (_, words) in zip(pilots, cases, strict=True):
        assert pilot.wait(60) == "failed"
        assert words in pilot.reason
    assert queue() == []


def test_an_automatic_pilot_outlasts_a_limit_and_its_controller_and_a_stray_is_found(
    gridengine, service, wrap, tmp_path
):
    """Its two slots lie on one host."""
    refusal = "Unable to run job: job rejected: only 1 jobs are allowed per user"
    wrap(
        "qsub",
        f"""case "$*" in *-terse) cd {tmp_path}
            mkdir refused 2>/dev/null && echo '{refusal}' >&2 && exit 25
            $real "$@"; touch called; {cli.wait_for_file("go")}; exit;; esac""",
    )
    controller = service.up("-j0")
    service.ok(f"pilot add {gridengine.flags(nodes=2, cpus=1)} --auto --idle 0.1")
    job = service.submit("echo $SEXTON_NODE", "--nodes 2")
    procs.until((tmp_path / "called").exists)
    assert "jobs are allowed" in clusters.pilot(service, 1)["reason"]
    os.kill(controller, signal.SIGKILL)
    procs.until(lambda: not procs.alive(controller))
    (tmp_path / "go").touch()
    service.up("")
    service.ok(f"wait {job}")
    assert [name[5:] for name in sorted(service.ok(f"logs {job}").split())] == [".p2", ".p2.1"]
    assert clusters.await_pilot(service, 2, "done", "failed")["reason"] == "idle"
    gridengine.assert_gone()

    name = (tmp_path / "bin/qsub.calls").read_text().rpartition("-N ")[2].split()[0]
    stray = clusters.submit_script(f"-h -N {name}", "true")
    (finding,) = json.loads(cli.sexton("audit --fix --json").stdout)
    assert f"allocation {stray} " in finding["text"]
    procs.until(lambda: not queue())
