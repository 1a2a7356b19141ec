"""Pilots and Slurm's own ways: its queue, its signals, and what it grants."""

import json
import os
import signal
import subprocess
import time

import clusters
import pytest
from clusters import WITH_DAEMON, await_sleepers, queue
from support import cli, procs

pytestmark = pytest.mark.usefixtures("slurm")


def test_three_nodes_need_no_other_set_up():
    line = "run --pilot slurm --pilot-nodes 3 --pilot-time 1h --nodes 3 -- hostname"
    done = cli.sexton(line)
    assert sorted(done.stdout.split()) == [b"node1", b"node2", b"node3"], done.stderr
    assert list(os.scandir(f"{os.environ['XDG_STATE_HOME']}/sexton/pilots")) == []


def test_several_engines_serve_one_queue(pool):
    pool.add_pilot("slurm", hosts="node3")
    pool.add_pilot("ssh", hosts="node2", cpus=1)
    pool.add_pilot("local", cpus=1)
    hosts = pool.options(nodes=3).command("hostname").result(60).stdout.split()
    assert sorted(hosts) == [b"head", b"node2", b"node3"]
    pool.close()
    assert [pilot.state for pilot in pool.pilots()] == ["done"] * 3


@pytest.mark.parametrize(("stop_mode", "state"), [("cancel", "done"), ("kill", "killed")])
def test_a_pending_pilot_is_withdrawn(service, stop_mode, state):
    service.up("-j0")
    service.ok("pilot add slurm -- --hold")
    procs.until(lambda: "JobHeld" in (clusters.pilot(service, 1)["reason"] or ""))
    assert queue() == [clusters.pilot(service, 1)["engine_id"]]
    assert [each["state"] for each in service.json(f"pilot {stop_mode} 1")] == [state]
    assert queue() == []


def test_a_cancel_outlasts_slurms_grace_and_never_calls_scancel(service, wrap):
    calls = wrap("scancel")
    service.up("-j0")
    service.ok("pilot add slurm")
    service.submit(clusters.STUBBORN, "--grace 1h")
    pids = await_sleepers(1)
    assert cli.sexton("pilot cancel --timeout 3 1").returncode == 124
    assert (clusters.sleepers(), calls()) == (pids, [])
    service.ok("kill 1")
    assert clusters.await_pilot(service, 1, "done", "killed", "failed")["state"] == "done"


@pytest.mark.parametrize("how", ["scancel", "scancel --signal=KILL --batch", "down"])
def test_nothing_survives_when_slurm_ends_a_pilot(slurm, pool, how):
    pilot = pool.add_pilot("slurm", hosts="node2", cpus=2)
    job = pool.options(grace="1h").command(WITH_DAEMON)
    again = pool.options(grace="1h", reentrant=True).command(f"[ -e next ] || {clusters.SLEEP}")
    await_sleepers(3)
    node = ["scontrol", "update", "nodename=node2"]
    if how == "down":
        subprocess.run([*node, "state=down", "reason=test"], check=True)
    else:
        subprocess.run([*how.split(), *queue()], check=True)
    try:
        assert pilot.wait(30) == "failed"
        assert "Slurm says" in pilot.reason
        assert job.wait(30) in ("cancelled", "failed")
        if how == "down":  # Slurm then ends the job without waiting for the node's guard to exit
            procs.until(lambda: again.state == "queued")
            assert clusters.sleepers() == []
            procs.until(lambda: not clusters.of_pilots())
        slurm.assert_gone()
    finally:
        if how == "down":
            subprocess.run([*node, "state=resume"], check=False)  # it may be back already
    open("next", "w").close()
    pool.add_pilot("slurm", hosts="node2")
    assert again.result(60).returncode == 0
    assert pool.audit() == []


def test_a_job_that_slurm_signals_before_its_agent_has_not_failed(pool):
    pool.add_pilot("slurm")
    job = pool.command(f"{clusters.SLEEP}; true")
    (child,) = await_sleepers(1)
    shell, agent = procs.parent(child), pool.nodes()[0]["pid"]
    os.kill(agent, signal.SIGSTOP)
    os.kill(shell, signal.SIGTERM)
    procs.until(lambda: not procs.alive(shell))
    os.kill(agent, signal.SIGTERM)
    os.kill(agent, signal.SIGCONT)
    assert job.wait(30) == "cancelled"


def test_an_agent_learns_what_it_was_granted(pool):
    args = ["--cpus-per-task=2", "--mem=700M", "--time=10", "--comment=it's mine"]
    pool.add_pilot("slurm", args=args, setup="export CUDA_VISIBLE_DEVICES=3,5")
    too_long = pool.options(timeout="10m").command("true")
    job = pool.options(timeout="5m", gpus=2).command("echo $CUDA_VISIBLE_DEVICES")
    assert job.result(60).stdout == b"3,5\n"
    total = pool.nodes()[0]["total"]
    assert (total["cpus"], total["memory"], total["gpus"]) == (2, 700 << 20, 2)
    assert (too_long.state, queue("%k")) == ("queued", ["it's mine"])


def test_a_pilot_leaves_before_the_end_that_slurm_names(wrap, pool):
    wrap("squeue", 'case "$*" in *%e) echo $(($(date +%s) + 5)); exit;; esac')
    pilot = pool.add_pilot("slurm", time="1h")
    assert (pilot.wait(30), pilot.reason) == ("done", "time limit")


def test_srun_sexton_agent_in_an_allocation_that_the_user_holds(service):
    service.up("-j0 --listen 0.0.0.0:0")
    agent = cli.words("agent --access", service.state / "access.json")
    argv = ["salloc", "--nodes=2", "--cpus-per-task=2", "--time=10", "srun", "-c2", *agent]
    with subprocess.Popen(argv, stdin=subprocess.DEVNULL) as held:
        try:
            too_long = service.submit("true", "--timeout 1h")
            service.submit(WITH_DAEMON, "--nodes 2 --grace 5m")
            await_sleepers(4)
            totals = [node["total"] for node in service.json("nodes")]
            assert [(each["cpus"], each["memory"]) for each in totals] == [(2, 1000 << 20)] * 2
            assert "that much time" in service.job(too_long)["why"]
        finally:
            subprocess.run(["scancel", *queue()], check=True)
        held.wait(30)
    procs.until(lambda: not queue())
    assert clusters.sleepers() == []


@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_pilot_submitted_as_the_controller_dies_is_adopted(service, wrap, tmp_path, moment):
    pause = f"touch {tmp_path}/called; {cli.wait_for_file(tmp_path / 'go')}"
    calls = wrap("sbatch", pause if moment == "before" else f'$real "$@"; {pause}; exit')
    controller = service.up("-j0")
    service.ok("pilot add slurm")
    procs.until((tmp_path / "called").exists)
    assert clusters.pilot(service, 1)["engine_id"] is None  # and the controller is not blocked
    os.kill(controller, signal.SIGKILL)
    procs.until(lambda: not procs.alive(controller))
    service.up("")
    (tmp_path / "go").touch()
    service.ok(f"wait {service.submit('true')}")
    assert [procs.until(lambda: clusters.pilot(service, 1)["engine_id"])] == queue()
    service.ok("pilot cancel 1")
    assert (queue(), len(calls())) == ([], 1)


def test_squeue_failing_ends_nothing_and_forgetting_ends_the_pilot(pool, wrap, tmp_path):
    calls = wrap(
        "squeue",
        f"[ -e {tmp_path}/fail ] && echo 'Socket timed out' >&2 && exit 1\n"
        f"[ -e {tmp_path}/forget ] && exit 0",
    )
    (tmp_path / "fail").touch()
    pilot = pool.add_pilot("slurm", args=["--hold"])
    procs.until(lambda: len(calls()) >= 3)
    assert pilot.state == "pending"
    assert "Socket timed out" in pilot.reason
    subprocess.run(["scancel", *queue()], check=True)
    (tmp_path / "fail").rename(tmp_path / "forget")
    assert pilot.wait(30) == "failed"
    assert "does not list it" in pilot.reason


def test_ctrl_c_with_20_pilots_takes_one_scancel_and_one_squeue_serves_all(wrap):
    cancels, polls = wrap("scancel"), wrap("squeue")
    line = (
        "run --pilot slurm --pilot-auto --pilot-max 20 --pilot-arg=--hold --range 1-50 -- echo {}"
    )
    began = time.monotonic()
    with cli.started(line) as run:
        jobs = procs.until(lambda: len(jobs := queue()) == 20 and jobs)
        procs.until(polls)
        run.send_signal(signal.SIGINT)
        assert run.wait(60) == 130
    assert queue() == []
    assert [sorted(filter(str.isdigit, call.split())) for call in cancels()] == [sorted(jobs)]
    assert len(polls()) <= 1 + 2 * (time.monotonic() - began)


def test_the_pilots_of_a_service_that_is_gone_for_good_leave(service):
    controller = service.up("-j0 --lease 2")
    service.ok("pilot add slurm --nodes 2")
    service.submit(WITH_DAEMON, "--grace 0.1 --nodes 2")
    await_sleepers(4)
    os.kill(controller, signal.SIGKILL)
    procs.until(lambda: not queue(), 60)
    assert clusters.of_pilots() == []
    service.up("")
    assert "out of reach" in clusters.await_pilot(service, 1, "failed")["reason"]


def test_the_audit_finds_and_ends_a_stray_allocation(service):
    service.up("-j0")
    service.ok("pilot add slurm -- --hold")
    (name,) = procs.until(lambda: queue("%j"))
    service.ok("pilot cancel 1")
    batch = ["sbatch", "--parsable", "--hold", "--wrap=true", "--job-name"]
    stray, foreign = (
        subprocess.check_output([*batch, each], text=True).strip()
        for each in (name, "sexton-00000000-1")
    )
    done = cli.sexton("audit --json")
    (finding,) = json.loads(done.stdout)
    assert (done.returncode, finding["kind"]) == (1, "stray_allocation")
    assert f"allocation {stray}" in finding["text"]
    cli.sexton("audit --fix")
    procs.until(lambda: queue() == [foreign])
    assert service.json("audit") == []
    subprocess.run(["scancel", foreign], check=True)


def test_no_secret_is_in_argv_an_environment_or_the_batch_script(service, ssh):
    service.up("-j0")
    service.ok("pilot add slurm")
    service.ok(f"pilot add {ssh.flags()}")
    service.submit(clusters.SLEEP, "--nodes 2")
    await_sleepers(2)
    ticket = service.state / "pilots/1/ticket"
    assert ticket.stat().st_mode & 0o077 == 0
    secret = ticket.read_text().split("PRIVATE KEY-----\\n")[1][:60]
    texts = [subprocess.check_output(["scontrol", "write", "batch_script", *queue(), "-"])]
    for pid in clusters.processes("sexton") + clusters.sleepers():
        texts += [procs._read(pid, "cmdline"), procs._read(pid, "environ")]
    assert b"srun" in texts[0]
    assert [text for text in texts if secret.encode() in text or b"PRIVATE KEY" in text] == []


def test_a_backslash_in_the_state_directory(tmp_path):
    state = tmp_path / "a\\b %j"
    assert cli.sexton("run --pilot slurm --state", state, "--", "true").returncode == 0
    assert "joined as" in (state / "pilots/1/log").read_text()


def test_a_pilot_added_from_inside_a_job_is_not_misled_by_it(pool, monkeypatch):
    for name, value in {"SLURM_JOB_ID": "9999", "SLURM_MEM_PER_NODE": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("SQUEUE_PARTITION", "other")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    pool.add_pilot("slurm")
    seen = pool.command("echo $SLURM_JOB_ID").result(60).stdout.decode().split()
    monkeypatch.delenv("SQUEUE_PARTITION")
    assert seen == queue()
    total = pool.nodes()[0]["total"]
    assert (total["cpus"], total["memory"], total.get("gpus", 0)) == (1, 500 << 20, 0)
