"""Every fork, spawn, thread start, open, pipe and accept of ours fails in turn, and no job does.

FAILING_SEEDS=1-20 runs other seeds.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import cli, failing_calls, interpreters, procs
from support.holdings import all_is_free

import sexton
from sexton.client import service as services
from sexton.model.nodes import ControllerSettings, NodeSetup
from sexton.store.state_dir import StateDirectory

FIRST, LAST = map(int, os.environ.get("FAILING_SEEDS", "1-1").split("-"))


@pytest.fixture(params=range(FIRST, LAST + 1))
def failures(request, tmp_path, monkeypatch):
    """Returns the kinds of call that have failed, each with the process that made it."""
    (made := tmp_path / "failures").mkdir()
    source = Path(failing_calls.__file__).read_text()
    source += f"install({str(made)!r}, {request.param})"
    monkeypatch.setattr(sys, "executable", interpreters.with_preamble(tmp_path, source))
    monkeypatch.chdir(tmp_path)
    return lambda: {tuple(name.split()[:2]) for name in os.listdir(made)}


def work(pool):
    """Jobs of every kind. Each leaves a line when it begins."""
    Path("input").write_text("sent")
    log, size = os.path.abspath(f"ran{len(os.listdir())}"), 100_000
    ran = f"echo $SEXTON_JOB >>{log}"

    def call(data):
        subprocess.run(f"{ran}; sleep 600 &", shell=True)
        print("x" * size)
        return data * 2

    jobs = [
        pool.submit(call, bytes(size)),
        pool.command(f"{ran}; cat; head -c {size} /dev/zero", input=bytes(size)),
        pool.command(f"{ran}; cat; setsid sleep 600 &", input="small"),
        pool.options(files=["input"], fetch=["output"]).command(f"{ran}; cp input output"),
        pool.options(memory="100M", timeout=0.3).command(f"{ran}; exec sleep 600"),
        *(pool.command(ran) for _ in range(10)),
    ]
    assert jobs[0].result(60) == bytes(2 * size)
    assert jobs[1].result(60).stdout == bytes(2 * size)
    assert (jobs[2].result(60).stdout, jobs[2].leftovers) == (b"small", 1)
    assert (jobs[3].wait(60), Path("output").read_text()) == ("done", "sent")
    assert (jobs[4].wait(60), jobs[4].reason) == ("failed", "timeout")
    assert {job.wait(60) for job in jobs[5:]} == {"done"}
    jobs.append(last := pool.command(f"{ran}; exec sleep 600"))
    cli.sleepers(1)
    assert pool.workers() is not None and pool.audit() == []
    assert last.cancel() and last.wait(60) == "cancelled"
    assert sorted(map(int, Path(log).read_text().split())) == [job.id for job in jobs]
    assert procs.running("sleep 600") == []
    all_is_free(pool)


def test_in_a_private_pool(containment, failures):
    with sexton.Pool(2, initializer=abs, initargs=[0]) as pool:
        work(pool)
    wanted = {("fork", "server"), ("fork", "keeper"), ("spawn", "keeper"), ("pipe", "keeper")}
    wanted |= {("open", "keeper"), ("open", "worker"), ("thread", "mains.early")}
    assert wanted <= failures()


def test_in_a_service_with_a_pilot(failures, service):
    setup = NodeSetup("here", 20_000, prolog=(b"true",), housekeeping=(b"true",))
    settings = ControllerSettings(setup, ("127.0.0.1", 0))
    controller = services.up(StateDirectory(service.state), settings)["controller"]["pid"]
    with sexton.connect() as pool:
        pilot = pool.add_pilot("local", cpus=2)
        procs.until(lambda: len(pool.nodes()) == 2 or pilot.state == "failed", 60)
        assert pilot.state == "running", pilot.reason
        agents = {node["name"]: node["pid"] for node in pool.nodes()}
        for name in agents:
            work(pool.options(node=name))
        assert {node["name"]: node["pid"] for node in pool.nodes()} == agents
        assert not {"lost", "away"} & {event["type"] for event in service.events()}
        pilot.cancel()
        assert pilot.wait(60) == "done"
    assert service.json("status")["controller"]["pid"] == controller
    kinds = ("spawn", "thread", "open", "import", "pipe")
    wanted = {(kind, role) for kind in kinds for role in ("mains.controller", "mains.agent")}
    assert wanted | {("accept", "mains.controller")} <= failures()
