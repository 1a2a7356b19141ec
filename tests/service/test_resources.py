"""What a node offers, and how jobs hold GPUs and named resources."""

import fcntl
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import cli, procs
from support.holdings import all_is_free, began, gate, let_go, node

import sexton
from sexton.contain import capacity

VISIBLE = 'printf %s "${CUDA_VISIBLE_DEVICES-unset}"'
GIB = 1 << 30


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(
    ("cgroup", "files", "cpus", "memory"),
    [
        ("0::/a/b", {"a/b/cpu.max": "250000 100000", "a/b/memory.max": GIB}, 3, GIB),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "5000 10000"}, 1, None),
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": GIB // 2}, 64, GIB // 2),
        ("0::/", {"cpu.max": "200000 100000", "memory.max": GIB}, 2, GIB),
        (
            "5:cpu,cpuacct:/docker/x\n4:memory:/docker/x\n1:name=systemd:/\n0::/",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": 400000,
                "cpu,cpuacct/cpu.cfs_period_us": 100000,
                "memory/memory.limit_in_bytes": GIB,
            },
            4,
            GIB,
        ),
        (
            "5:cpu:/\n4:memory:/",
            {
                "cpu/cpu.cfs_quota_us": -1,
                "cpu/cpu.cfs_period_us": 100000,
                "memory/memory.limit_in_bytes": 9223372036854771712,
            },
            64,
            None,
        ),
        ("0::/a", {"a/cpu.max": "", "a/memory.max": ""}, 64, None),
        ("", {}, 64, None),
    ],
)
def test_cgroups_bound_what_is_offered(cgroup, files, cpus, memory, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": cgroup}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{text}\n" if text else "")
    physical = int(Path("/proc/meminfo").read_text().split()[1]) << 10
    assert capacity.cpus(str(tmp_path)) == cpus
    assert capacity.memory(str(tmp_path)) == (memory or physical)


def stand_in(script, monkeypatch):
    Path("nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{os.getcwd()}:{os.environ['PATH']}")


@pytest.mark.parametrize(
    ("visible", "script", "found"),
    [
        (None, "echo GPU-a; echo GPU-b", ("GPU-a", "GPU-b")),
        (None, "echo GPU-a; echo; echo 'WARNING: infoROM is corrupted'", ("GPU-a",)),
        (None, "echo 'NVIDIA-SMI has failed'; exit 9", ()),
        ("3, 1", "echo GPU-a", ("3", "1")),
        ("1,1", "", ("1",)),
        ("0,-1,2", "", ("0",)),
        ("MIG-x/1/0", "", ("MIG-x/1/0",)),
        ("", "echo GPU-a", ()),
        ("NoDevFiles", "echo GPU-a", ()),
    ],
)
def test_gpus_are_detected(visible, script, found, monkeypatch):
    stand_in(script, monkeypatch)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert capacity.gpus() == found


@pytest.mark.parametrize(("given", "seen"), [(None, "GPU-a,GPU-b"), (1, "GPU-a"), ([5, 7], "5,7")])
def test_a_pool_offers_what_it_detects_unless_it_is_told(given, seen, monkeypatch):
    stand_in("echo GPU-a; echo GPU-b", monkeypatch)
    with sexton.Pool(3, gpus=given, memory="1G", resources={"licence": 2.5}) as pool:
        count = len(seen.split(","))
        assert node(pool)["total"] == {"cpus": 3, "gpus": count, "memory": GIB, "licence": 2.5}
        assert pool.options(gpus=count).command(VISIBLE).result(30).stdout.decode() == seen


def test_a_job_sees_only_the_gpus_of_its_grant(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    with sexton.Pool(8) as pool:
        shares = {"a": 0.5, "b": 1, "c": 0.25, "d": 0.25, "none": 0}
        jobs = [
            pool.options(gpus=share).command(f"{VISIBLE}; {gate(name)}")
            for name, share in shares.items()
        ]
        late = pool.options(gpus=0.25).submit(os.getenv, "CUDA_VISIBLE_DEVICES")
        began(*shares)
        assert (late.id, late.state, node(pool)["free"]["gpus"]) == (6, "queued", 0)
        let_go("b")
        assert late.result(30) == "6"
        let_go(*shares)
        assert [job.result(30).stdout for job in jobs] == [b"4", b"6", b"4", b"4", b""]
        assert pool.submit(os.getenv, "CUDA_VISIBLE_DEVICES").result(30) == ""
        assert pool.command(VISIBLE).result(30).stdout == b""
        all_is_free(pool)


def test_a_worker_that_kept_a_device_open_is_gone_before_the_next_job_gets_it():
    def use():
        sys.device = os.open("device", os.O_CREAT | os.O_RDWR)
        fcntl.flock(sys.device, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return os.getpid()

    with sexton.Pool(2, gpus=1) as pool:
        for job in [pool.options(gpus=1).submit(use) for _ in range(10)]:
            assert not procs.alive(job.result(30))


@pytest.mark.parametrize("stop_mode", ["cancel", "kill"])
def test_so_is_one_whose_job_was_stopped_while_the_initializer_had_the_device(stop_mode):
    def initialize():
        Path("pid").write_text(str(os.getpid()))
        Path("worker.began").touch()
        time.sleep(600)

    with sexton.Pool(2, initializer=initialize, gpus=1) as pool:
        job = pool.options(gpus=1).submit(int)
        began("worker")
        pid = int(Path("pid").read_text())
        following = pool.options(gpus=1).command(f"! kill -0 {pid}")
        getattr(job, stop_mode)()
        assert (job.wait(30), job.reason, procs.alive(pid)) == ("cancelled", stop_mode, False)
        assert following.wait(30) == "done"


def test_named_resources_and_parts_of_cpus_bound_what_runs_at_once():
    with sexton.Pool(1, resources={"licence": 2}) as pool:
        licensed = pool.options(cpus=0.25, resources={"licence": 1})
        jobs = [licensed.command(gate(name)) for name in "abc"]
        other = pool.options(cpus=0.5).command(gate("d"))
        began("a", "b", "d")
        found = node(pool)
        assert (found["free"]["cpus"], found["free"]["licence"]) == (0, 0)
        assert [each["job"] for each in found["holders"]] == [1, 2, other.id]
        let_go("d")
        other.result(30)
        assert jobs[2].state == "queued"
        let_go("a", "b", "c")
        assert [job.wait(30) for job in jobs] == ["done"] * 3
        all_is_free(pool)


def test_run_offers_and_holds():
    script = 'mkdir "held$CUDA_VISIBLE_DEVICES" && echo $CUDA_VISIBLE_DEVICES >>seen && : {}'
    script += ' && rmdir "held$CUDA_VISIBLE_DEVICES"'
    offers = "--offer gpus=2,5 --offer memory=1G --offer licence=3"
    needs = "--gpus 1 --memory 100M --resource licence=1"
    done = cli.sexton(f"run -j8 {offers} {needs} --range 1-20 --shell --", script)
    assert (done.returncode, done.stderr) == (0, b"")
    assert set(Path("seen").read_text().split()) == {"2", "5"}


def test_use_returns_to_zero_when_the_client_of_a_saturated_pool_leaves(service):
    service.up("-j2 --name here --gpus 1 --resource licence=1")
    script = """if True:
        import sexton, time
        pool = sexton.connect()
        needs = [{}, {"gpus": 0.5}, {"resources": {"licence": 1}}, {"cpus": 2}, {"memory": "1G"}]
        views = [pool.options(**each) for each in needs]
        jobs = [views[n % 5].command("until [ -e go ]; do sleep 0.01; done") for n in range(100)]
        print(jobs[-1].id, flush=True)
        time.sleep(600)"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as client:
        last = int(cli.read_line(client.stdout))
        client.kill()
    with sexton.connect() as pool:
        assert node(pool)["free"]["cpus"] == 0
        Path("go").touch()
        jobs = pool.jobs()
        while not all(job.done() for job in jobs):
            found = node(pool)
            assert all(0 <= found["free"][name] <= n for name, n in found["total"].items())
        assert [job.state for job in jobs] == ["done"] * last
        all_is_free(pool)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"cpus": 3}, "needs 3 CPUs, but the largest node has 2"),
        ({"gpus": 0.5}, "needs 0.5 GPUs, but no node has any"),
        ({"gpus": 1.5}, "a part of one GPU or a whole number"),
        ({"gpus": -1}, "gpus is -1"),
        ({"memory": "1000T"}, "of memory, but the largest node has"),
        ({"memory": 512}, "from 1M"),
        ({"memory": "lots"}, "a size such as"),
        ({"resources": {"licnece": 1}}, "needs 1 of 'licnece', but no node has any"),
        ({"resources": {"memory": 1}}, "has an option of its own"),
        ({"resources": {"a b": 1}}, "a resource's name"),
        ({"resources": {"x": float("nan")}}, "x is nan"),
        ({"node": "elsewhere"}, "no such node"),
        ({"nodes": 2}, "needs 2 nodes, but only 1 can run it"),
        ({"nodes": 0}, "nodes is 0"),
        ({"priority": 1.5}, "priority is 1.5"),
    ],
)
def test_a_private_pool_refuses_at_once_what_it_can_never_run(pool, options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        pool.options(**options)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--offer gpus=1 --gpus 2", "needs 2 GPUs, but the largest node has 1"),
        ("--resource licence=1", "no node has any"),
        ("--node elsewhere", "no such node"),
        ("--nodes 2", "needs 2 nodes"),
        ("--offer licence", "NAME=VALUE"),
        ("--offer gpus=0,0", "each device once"),
        ("--offer memory=much", "a size such as"),
        ("--hook-timeout soon", "soon"),
        ("--after 1", "need --state"),
        ("--state kept --after 7", "no job 7"),
    ],
)
def test_run_refuses_it_in_one_line(flags, words):
    done = cli.sexton(f"run {flags} -- touch ran")
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1), done.stderr
    assert words in done.stderr.decode()
    assert not Path("ran").exists()
