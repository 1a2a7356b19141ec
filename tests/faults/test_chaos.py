"""Thousands of jobs on three nodes, while any of our processes is killed and links are cut.

CHAOS_JOBS sets how many jobs, and so how long it goes on. CHAOS_SEED chooses the jobs and the
faults, though not their timing. Jobs log their own starts, and hold a lock that shows an overlap.
"""

import contextlib
import fcntl
import os
import random
import signal
import subprocess
import time
from collections import Counter
from pathlib import Path

import pytest
from support import cli, procs
from support.networks import needs_root, network  # noqa: F401

import sexton

JOBS = int(os.environ.get("CHAOS_JOBS", "2000"))
SEED = int(os.environ.get("CHAOS_SEED", "1"))
NODES = ("a", "b", "c")
LEASE_S = 3
WAVE = 50
DAEMON = "sleep 86399"
OFFER = "-j4 --memory 8G --gpus 2 --resource licence=1 --resource perch=2"
HOUSEKEEPING = "--housekeeping 'echo $SEXTON_JOB >>cleaned'"
FAULTS = ("controller", "agent", "keeper", "worker", "short cut", "long cut")
NEEDS = [{"cpus": 2}, {"cpus": 0.5}, {"gpus": 0.5}, {"memory": "3G"}, {"resources": {"licence": 1}}]

# The daemon inherits the lock, so the lock is free only when the whole attempt is dead.
SCRIPT = f"""
exec 9>locks/$SEXTON_JOB.$SEXTON_RANK
flock -n 9 || echo $SEXTON_JOB >>overlaps
echo $SEXTON_JOB.$SEXTON_RANK >>starts
[ $2 = True ] && setsid {DAEMON} &
if [ $1 = linger ]; then until [ -e calm ]; do sleep 0.3; done; else sleep $1; fi
echo $SEXTON_JOB
"""


def make_function():
    def function(seconds, daemon, ballast):
        job = os.environ["SEXTON_JOB"]
        with open(f"locks/{job}.", "w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                Path("overlaps").write_text(job)
            with open("starts", "a") as starts:
                starts.write(f"{job}.\n")
            if daemon:
                subprocess.Popen(DAEMON.split(), pass_fds=[lock.fileno()], start_new_session=True)
            time.sleep(seconds)
        return int(job), ballast

    return function  # a local one is sent whole, so that no worker imports this module


class Workload:
    def __init__(self, pool, rng):
        self.pool, self.rng = pool, rng
        self.function = make_function()
        self.jobs = {}  # each with its options
        self.lingerers = []

    def add(self):
        rng = self.rng
        options = {"reentrant": rng.random() < 0.5}
        is_command, kind = rng.random() < 0.5, rng.random()
        if kind < 0.05:
            options |= rng.choice(NEEDS)
        elif kind < 0.07 and is_command:
            options["nodes"] = rng.choice([2, 3])
        elif 0.07 < kind < 0.1 and self.jobs:
            options["after"] = [
                rng.choice([job for job in list(self.jobs)[-20:] if job not in self.lingerers])
            ]
        seconds = rng.choices([0, 0.05, 0.5], [85, 13, 2])[0]
        daemon, view = rng.random() < 0.03, self.pool.options(**options)
        if is_command:
            job = view.command(["sh", "-c", SCRIPT, "sh", str(seconds), str(daemon)])
        else:
            job = view.submit(
                self.function, seconds, daemon, bytes(300_000 * (rng.random() < 0.03))
            )
        self.jobs[job] = options

    def linger(self):
        """Four always run, on at least two nodes, so that a write-off has something to rerun."""
        options = {"reentrant": True, "cpus": 0.25, "resources": {"perch": 1}}
        while sum(not job.done() for job in self.lingerers) < 4:
            job = self.pool.options(**options).command(["sh", "-c", SCRIPT, "sh", "linger", "True"])
            self.lingerers.append(job)
            self.jobs[job] = options

    def top_up(self):
        live = sum(not job.done() for job in self.jobs)
        for _ in range(min(4 * WAVE - live, WAVE, JOBS - len(self.jobs))):
            self.add()
        self.linger()


class Chaos:
    def __init__(self, network, rng):  # noqa: F811
        self.network, self.rng = network, rng
        self.controller = network.up(f"--lease {LEASE_S} --release-after 0.2")
        self.agents = {name: self.start(name) for name in NODES}
        self.cuts = {}  # and when each is to be mended
        self.dealt = Counter()

    def start(self, name, wait=True):
        flags = f"{OFFER} --spool spool-{name} {HOUSEKEEPING * (name != 'a')}"
        with open(f"{name}.log", "a") as log:
            return self.network.agent(name, flags, wait=wait, stderr=log)

    def kill_below(self, agent, depth):
        """Under an agent are fork servers, under those keepers, and under those workers."""
        found = [agent.pid]
        family = {}
        for pid in procs.below(agent.pid):
            with contextlib.suppress(IndexError):
                family[pid] = procs.parent(pid)
        for _ in range(depth):
            found = [pid for pid, parent in family.items() if parent in found]
        with contextlib.suppress(ProcessLookupError, IndexError):
            os.kill(
                self.rng.choice([p for p in found if "sexton." in procs.command(p)]), signal.SIGKILL
            )
            return True
        return False

    def strike(self, fault):
        name = self.rng.choice(NODES)
        agent = self.agents[name]
        assert agent.poll() is None, Path(f"{name}.log").read_text()
        if fault == "controller":
            assert procs.alive(self.controller), Path("state/service.log").read_text()
            os.kill(self.controller, signal.SIGKILL)
            procs.until(lambda: not procs.alive(self.controller))
            self.controller = self.network.up("")
        elif fault == "agent":
            agent.kill()
            agent.wait()
            self.agents[name] = self.start(name, wait=False)
        elif fault in ("keeper", "worker"):
            if not self.kill_below(agent, 2 if fault == "keeper" else 3):
                return
        elif name not in self.cuts and len(self.cuts) < 2:
            self.network.cut(name, self.rng.choice([(0,), (1,), (0, 1)]))
            self.cuts[name] = time.monotonic() + LEASE_S * (4 if fault == "long cut" else 0.3)
        else:
            return
        self.dealt[fault] += 1

    def mend(self, lost):
        """A long cut lasts until its node is written off, which each new controller puts off."""
        for name, when in list(self.cuts.items()):
            if name in lost or when < time.monotonic():
                self.network.mend(name)
                del self.cuts[name]


def check_jobs(service, jobs):
    rows = {row["id"]: row for row in service.json("list --all")}
    assert sorted(rows) == sorted(job.id for job in jobs)
    starts = Counter(Path("starts").read_text().split())
    for job, options in jobs.items():
        row = rows[job.id]
        assert (row["state"], row["reason"]) == (job.state, job.reason)
        assert row["reason"] in (None, "lost", "signal", "dependency"), row
        ranks = range(options["nodes"]) if "nodes" in options else [""]
        counts = [starts[f"{job.id}.{rank}"] for rank in ranks]
        assert max(counts) <= row["attempts"] <= (6 if options["reentrant"] else 1), (row, counts)
        if any(earlier.state != "done" for earlier in options.get("after", ())):
            assert (row["reason"], counts) == ("dependency", [0])
        elif options["reentrant"] and row["reason"] == "lost":
            assert row["attempts"] == 6, row
        elif job.state == "done":
            result = job.result()
            said = result[:1] if isinstance(result, tuple) else map(int, result.stdout.split())
            assert list(said) == [job.id] * len(ranks)
            assert min(counts) >= 1
    assert sum(job.state == "done" for job in jobs) > len(jobs) / 2


def check_grants(service):
    events = service.events()
    grants, releases = (
        Counter((each["attempt"], each["node"]) for each in events if each["type"] == kind)
        for kind in ("grant", "release")
    )
    assert grants == releases
    assert set(grants.values()) == {1}
    assert [each for each in events if each["type"] == "bug"] == []
    cleaned = {each["job"] for each in events if each["type"] == "cleaned"}
    assert cleaned
    assert cleaned <= set(map(int, Path("cleaned").read_text().split()))
    return Counter(each["type"] for each in events)


def check_capacity(service, pool):
    """Every CPU of every node runs a job at the same time."""
    os.mkdir("met")
    count = 4 * len(NODES)
    meet = f"touch met/$SEXTON_JOB; until [ $(ls met | wc -l) = {count} ]; do sleep 0.05; done"
    jobs = [pool.options(reentrant=True).command(meet) for _ in range(count)]
    assert [job.wait(60) for job in jobs] == ["done"] * count


def undrain(pool):
    """Until its exec, a housekeeping script passes for a worker, and may be killed as one."""
    for node in pool.nodes():
        if node["state"] in ("draining", "drained") and "housekeeping" in node["reason"]:
            assert "SIGKILL" in node["reason"], node
            pool.undrain(node["name"])


def is_idle(service):
    nodes = service.json("nodes")
    return all(n["state"] == "up" and n["connected"] and n["free"] == n["total"] for n in nodes)


@needs_root
@pytest.mark.timeout(300 + JOBS // 5)
def test_chaos(service, network):  # noqa: F811
    rng = random.Random(SEED)
    os.mkdir("locks")
    chaos = Chaos(network, rng)
    pool = sexton.connect()
    try:
        workload = Workload(pool, random.Random(SEED))
        ever_lost = set()
        while len(workload.jobs) < JOBS or len(chaos.dealt) < len(FAULTS) or not ever_lost:
            for fault in rng.sample((*FAULTS, "keeper", "worker"), len(FAULTS) + 2):
                workload.top_up()
                time.sleep(rng.uniform(0, 0.5))
                lost = {node["name"] for node in service.json("nodes") if node["state"] == "lost"}
                ever_lost |= lost
                chaos.mend(lost)
                chaos.strike(fault)
            undrain(pool)
        chaos.mend(NODES)
        Path("calm").touch()
        for job in workload.jobs:
            procs.until(lambda job=job: job.done() or undrain(pool), 120)
        undrain(pool)
        procs.until(lambda: is_idle(service), 60)

        assert not Path("overlaps").exists()
        assert procs.running(DAEMON) == []
        check_jobs(service, workload.jobs)
        story = check_grants(service)
        assert service.json("audit") == []
        check_capacity(service, pool)
    finally:
        pool.close(timeout=0)
    assert cli.sexton("down").returncode == 0
    assert [agent.wait(30) for agent in chaos.agents.values()] == [0] * len(NODES)
    for log in [*Path().glob("*.log"), Path("state/service.log")]:
        assert "Traceback" not in log.read_text()
    print(f"faults: {dict(chaos.dealt)}\nevents: {dict(story)}")
