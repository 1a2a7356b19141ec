"""Slurm fails for a while, suspends a pilot, or is one cluster among several."""

import subprocess
from pathlib import Path

import clusters
import pytest
from clusters import queue
from support import cli, procs

pytestmark = pytest.mark.usefixtures("slurm")

FAILED = "sbatch: error: Batch job submission failed:"
DOWN = f"echo '{FAILED} Unable to contact slurm controller (connect failure)' >&2; exit 1"
LATE = f"echo '{FAILED} Socket timed out on send/recv operation' >&2; exit 1"


def await_reason(service, number, words):
    procs.until(lambda: words in (clusters.pilot(service, number)["reason"] or ""))


def test_single_and_automatic_pilots_outlast_an_outage(service, wrap, tmp_path):
    calls = wrap("sbatch", f"[ -e {tmp_path}/back ] || {{ {DOWN}; }}")
    service.up("-j0")
    for flags in ("", "", "--auto --resource own=1"):
        service.ok(f"pilot add slurm {flags}")
    job = service.submit("true", "--resource own=1")
    for number in (1, 3):
        await_reason(service, number, "trying again: sbatch: error")
    assert service.json("pilot cancel 2")[0]["state"] == "done"
    procs.until(lambda: sum("-4 " in call for call in calls()) >= 2)
    (tmp_path / "back").touch()
    service.ok(f"wait {job}")
    clusters.await_pilot(service, 1, "running")
    assert (len(service.json("pilot list")), len(queue())) == (4, 2)


def test_a_job_that_sbatch_did_not_confirm_is_adopted_once_and_down_waits(service, wrap, tmp_path):
    calls = wrap("sbatch", f'case "$*" in *--hold*) $real "$@" >/dev/null; {LATE};; esac')
    wrap("squeue", f"[ -e {tmp_path}/blind ] && {{ {LATE}; }}")
    service.up("-j0")
    service.ok("pilot add slurm -- --hold")
    first = [procs.until(lambda: clusters.pilot(service, 1)["engine_id"])]
    assert queue() == first
    clusters.submit_script(f"-H --job-name={queue('%j')[0]}", "true")  # an earlier try, come late
    procs.until(lambda: queue() == first)

    (tmp_path / "blind").touch()
    service.ok("pilot add slurm -- --hold")
    await_reason(service, 2, "timed out")
    with cli.started("down") as down:
        procs.until(lambda: first[0] not in queue())
        assert (down.poll(), len(queue())) == (None, 1)
        (tmp_path / "blind").unlink()
        assert down.wait(60) == 0
    assert (queue(), len(calls())) == ([], 3)


def test_a_pilot_is_withdrawn_only_if_none_of_its_partitions_can_grant_it(pool):
    for name in ("short", "brief"):
        create = ["scontrol", "create", f"PartitionName={name}", "Nodes=ALL", "MaxTime=1"]
        subprocess.run(create, check=True)
    blocker = clusters.submit_script("-N3 --exclusive", "sleep 3000")
    procs.until(lambda: queue(states="R"))
    hopeless, *valid = (
        pool.add_pilot("slurm", time="10m", args=["-p", both])
        for both in ("short,brief", "short,main", "main,short")
    )
    assert (hopeless.wait(30), "never be granted" in hopeless.reason) == ("failed", True)
    procs.until(lambda: any("PartitionTimeLimit" in (each.reason or "") for each in valid))
    clusters.delete(blocker)
    procs.until(lambda: [each.state for each in valid] == ["running"] * 2)


def test_the_nodes_of_a_suspended_pilot_keep_their_lease(service, tmp_path):
    service.up("-j0 --lease 3")
    service.ok("pilot add slurm --time 2-00:00:00")
    job = service.submit(cli.wait_for_file("go"))
    service.until(job, "running")
    assert queue("%l") == ["2-00:00:00"]
    # A node that is as silent, with no such excuse, shows when a lease has passed.
    service.ok("pilot add local --cpus 1")
    clusters.await_pilot(service, 2, "running")
    pids = {node["pilot"]: node["pid"] for node in service.json("nodes")}
    subprocess.run(["scontrol", "suspend", *queue()], check=True)
    await_reason(service, 1, "SUSPENDED")
    procs.until(lambda: "T (stopped)" in Path(f"/proc/{pids[1]}/status").read_text())
    subprocess.run(["kill", "-STOP", str(pids[2])], check=True)
    procs.until(lambda: "lost" in [node["state"] for node in service.json("nodes")])
    subprocess.run(["scontrol", "resume", *queue()], check=True)
    service.ok("pilot kill 2")
    (tmp_path / "go").touch()
    service.ok(f"wait {job}")
    assert service.job(job)["attempts"] == 1


@pytest.fixture
def other_cluster(tmp_path, wrap):
    """A second controller, with no node that is up. Gives the path of its configuration.

    `--clusters` needs an accounting database. So wrappers turn it into that configuration.
    """
    (home := tmp_path / "other").mkdir()
    (conf := home / "slurm.conf").write_text(
        f"ClusterName=other\nSlurmctldHost=head\nSlurmctldPort=7100\nStateSaveLocation={home}\n"
        f"SlurmctldPidFile={home}/pid\nMailProg=/bin/true\nNodeName=node1 Port=7101\n"
        "PartitionName=main Nodes=ALL Default=YES\n"
        f"FirstJobId={int(clusters.submit_script('-H', 'true'))}\n"
    )
    choose = f"""for word; do shift
        if [ "$word" = --clusters=other ]; then export SLURM_CONF={conf} at=';other'
        else set -- "$@" "$word"; fi; done"""
    wrap("sbatch", f'{choose}; echo "$($real "$@")$at"; exit')
    for program in ("squeue", "scancel"):
        wrap(program, choose)
    with subprocess.Popen(["/usr/sbin/slurmctld", "-Df", conf], stderr=subprocess.DEVNULL) as other:
        procs.until((home / "pid").exists)
        yield conf
        other.kill()


def test_each_pilot_is_polled_and_cancelled_on_its_own_cluster(other_cluster, service, monkeypatch):
    (bystander,) = queue()
    service.up("-j0")
    for name, value in [("SLURM_CONF", other_cluster), ("SBATCH_CLUSTERS", "other"), ("X", "")]:
        with monkeypatch.context() as patch:
            patch.setenv(name, str(value))
            await_reason(service, int(service.ok("pilot add slurm -- --hold")), "JobHeld")
    following = str(int(bystander) + 1)
    ids = [each["engine_id"] for each in service.json("pilot list")]
    assert ids == [bystander, f"{following};other", following]
    service.ok("pilot cancel 1 2")
    assert (set(queue()), clusters.pilot(service, 3)["state"]) == (
        {bystander, following},
        "pending",
    )
    assert subprocess.check_output(["squeue", "--clusters=other", "-h"]) == b""
    assert service.json("audit") == []
    clusters.delete(bystander)


def test_a_bare_number_stays_seconds_with_a_warning(pool):
    with pytest.warns(RuntimeWarning, match="120 seconds here, and not minutes") as told:
        pool.add_pilot("slurm", time=120, args=["--hold"])
    assert told[0].filename == __file__
    for time in ("30:00", "1-2", "1-2:3", "1:2:3"):
        pool.add_pilot("slurm", time=time, args=["--hold"])
    limits = procs.until(lambda: len(limits := queue("%l")) == 5 and limits)
    assert sorted(limits) == ["1-02:00:00", "1-02:03:00", "1:03:00", "2:00", "30:00"]
