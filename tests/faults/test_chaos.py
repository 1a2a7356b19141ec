"""Many jobs run on three nodes, while our processes are killed and starved, and links are cut.

CHAOS_MINUTES sets how long it goes on, or CHAOS_JOBS for how many jobs. CHAOS_SEED chooses the jobs
and the faults, though not their timing. Jobs log their own starts, and hold a lock that shows an
overlap.
"""

import contextlib
import fcntl
import itertools
import json
import os
import random
import re
import resource
import shutil
import signal
import subprocess
import threading
import time
from collections import Counter, deque
from pathlib import Path

import pytest
from support import cli, procs
from support.networks import needs_root, network  # noqa: F401
from support.unkillable import NOBODY

import sexton

MINUTES = float(os.environ.get("CHAOS_MINUTES", "0"))
BURST = 40
JOBS = int(os.environ.get("CHAOS_JOBS", "0" if MINUTES else "1500"))
SEED = int(os.environ.get("CHAOS_SEED", "1"))
CONTAINMENTS = {"a": "namespace", "b": "subreaper", "c": "group"}
NODES = tuple(CONTAINMENTS)
# Root ignores the limit on processes, so one node is another user's. It may use the test's files.
PLAIN_NODE = "b"
AS_PLAIN_USER = [*NOBODY, "--inh-caps", "+dac_override", "--ambient-caps", "+dac_override"]
LEASE_S = 3
WAVE = 50
DAEMON = "sleep 86399"
OFFER = "-j4 --memory 8G --gpus 2 --resource licence=1 --resource perch=2"
# Jobs and hooks inherit a lowered limit, which is not to be their own failure.
OPEN_FILES = 999
HOUSEKEEPING = f"--housekeeping 'ulimit -Sn {OPEN_FILES}; echo $SEXTON_JOB >>cleaned'"
LINE = ("agent", "fork server", "keeper", "worker")  # each is the parent of the next
KILLS = ("controller", *LINE)
# A job's processes are ended at once for as long as one of these lives.
GUARDS = {"subreaper": set(LINE[:3]), "group": {"agent", "keeper"}, "namespace": {"the kernel"}}
FAULTS = (*KILLS, "two", "three", "short cut", "long cut", "few files", "few processes", "cleaner")
LIMITS = {"nofile": "open files", "nproc": "processes"}
NEEDS = [{"cpus": 2}, {"cpus": 0.5}, {"gpus": 0.5}, {"memory": "3G"}, {"resources": {"licence": 1}}]
# No attempt may end with such an error.
NOT_STARTED = re.compile("could start|the limit on|Too many open|temporarily unavail|No such file")

# The daemon inherits the lock, so the lock is free only when the whole attempt is dead.
SCRIPT = f"""
ulimit -Sn {OPEN_FILES}
exec 9>locks/$SEXTON_JOB.$SEXTON_RANK
flock -n 9 || echo $SEXTON_JOB $SEXTON_ATTEMPT >>overlaps
echo $SEXTON_JOB.$SEXTON_RANK >>starts
[ $2 = True ] && setsid {DAEMON} &
if [ $1 = linger ]; then until [ -e calm ]; do sleep 0.3; done; else sleep $1; fi
echo $SEXTON_JOB
"""


def make_function():
    def function(seconds, daemon, ballast):
        job = os.environ["SEXTON_JOB"]
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, hard))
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
        return int(job), ballast if isinstance(ballast, bytes) else b""

    return function  # a local one is sent whole, so that no worker imports this module


class Workload:
    def __init__(self, pool, rng):
        self.pool, self.rng = pool, rng
        self.function = make_function()
        self.live = {}  # each job with its options
        self.ended = {}  # by id: its options, its state and reason, and the ids that it printed
        self.recent = deque(maxlen=20)
        self.lingerers = []
        self.actors = []

    def __len__(self):
        return len(self.live) + len(self.ended)

    def add(self):
        rng = self.rng
        options = {"reentrant": rng.random() < 0.5}
        is_command, kind = rng.random() < 0.5, rng.random()
        if kind < 0.05:
            options |= rng.choice(NEEDS)
        elif kind < 0.07 and is_command:
            options["nodes"] = rng.choice([2, 3])
        elif 0.07 < kind < 0.1 and self.recent:
            options["after"] = [rng.choice(self.recent)]
        elif 0.1 < kind < 0.2 and not is_command:
            options |= {"keep_warm": True, "gpus": 0.5}
        seconds = rng.choices([0, 0.05, 0.5], [85, 13, 2])[0]
        daemon, view = rng.random() < 0.03, self.pool.options(**options)
        if is_command:
            job = view.command(["sh", "-c", SCRIPT, "sh", str(seconds), str(daemon)])
        else:
            ballast = bytes(300_000 * (rng.random() < 0.03))
            if 0.2 < kind < 0.3 and self.recent:
                options["after"] = [ballast := rng.choice(self.recent)]
            if 0.3 < kind < 0.35:
                job, options["reentrant"] = (
                    self.actor().call(self.function, seconds, False, b""),
                    False,
                )
            else:
                job = view.submit(self.function, seconds, daemon, ballast)
        self.live[job] = options
        self.recent.append(job)
        for _ in range(BURST if 0.5 < kind < 0.505 else 0):  # these travel as ranges
            self.live[view.submit(self.function, 0, False, b"")] = options

    def actor(self):
        class Caller:
            def call(self, function, *args):
                return function(*args)

        if not self.actors or self.actors[-1].job.done():
            self.actors.append(self.pool.options(cpus=0.25, retries=3).actor(Caller))
        return self.actors[-1]

    def end_actors(self):
        with self.actors[-1]:
            pass

    def linger(self):
        """Four always run, on at least two nodes, so that a write-off has something to rerun."""
        options = {"reentrant": True, "cpus": 0.25, "resources": {"perch": 1}}
        self.lingerers = [job for job in self.lingerers if not job.done()]
        while len(self.lingerers) < 4:
            job = self.pool.options(**options).command(["sh", "-c", SCRIPT, "sh", "linger", "True"])
            self.lingerers.append(job)
            self.live[job] = options

    def collect(self):
        """Keeps no handle of a job that has ended, as a long run could not hold their results."""
        for job in [job for job in self.live if job.done()]:
            options, said = self.live.pop(job), None
            if job.state == "done":
                result = job.result()
                said = result[:1] if isinstance(result, tuple) else map(int, result.stdout.split())
            options = options | {"after": [each.id for each in options.get("after", ())]}
            self.ended[job.id] = options, (job.state, job.reason), list(said or ())

    def top_up(self):
        self.collect()
        for _ in range(min(4 * WAVE - len(self.live), WAVE, WAVE if MINUTES else JOBS - len(self))):
            self.add()
        self.linger()


def soft_limit(pid, name):
    """None if it is gone."""
    with contextlib.suppress(OSError):
        limits = Path(f"/proc/{pid}/limits").read_text()
        found = re.search(rf"Max {LIMITS[name]} +(\w+)", limits)
        return found and found[1]
    return None


def set_soft_limit(pid, name, limit):
    """As its owner, since root in a container may change only its own limits."""
    with contextlib.suppress(OSError):
        user = re.search(r"Uid:\t(\d+)", Path(f"/proc/{pid}/status").read_text())[1]
        argv = [*NOBODY * (user != "0"), "prlimit", f"--pid={pid}", f"--{name}={limit}:"]
        return subprocess.run(argv, stderr=subprocess.DEVNULL).returncode == 0
    return False


def lift_limit(name, low, usual):
    """Also for those that have inherited it, and may be passing it on."""
    while pids := [pid for pid in procs.below() if soft_limit(pid, name) == str(low)]:
        for pid in pids:
            set_soft_limit(pid, name, usual)


def first_free_descriptor(pid):
    return next(fd for fd in itertools.count() if not os.path.lexists(f"/proc/{pid}/fd/{fd}"))


def marks_of(pid):
    with contextlib.suppress(OSError):
        return set(re.findall(rb"SEXTON_MARK_\w+=\w+", Path(f"/proc/{pid}/environ").read_bytes()))
    return set()


class Chaos:
    def __init__(self, network, rng):  # noqa: F811
        self.network, self.rng = network, rng
        self.controller = network.up(f"--lease {LEASE_S} --release-after 0.2")
        self.agents = {name: self.start(name) for name in NODES}
        self.cuts = {}  # and when each is to be mended
        self.joined = set()  # the pids of agents
        self.shortages = []  # the timers that end them
        self.dealt = Counter()

    def start(self, name, wait=True):
        flags = f"{OFFER} --spool spool-{name} --containment {CONTAINMENTS[name]}"
        flags += f" {HOUSEKEEPING}" * (name != "a")
        prefix = self.network.host(name).prefix + AS_PLAIN_USER * (name == PLAIN_NODE)
        with open(f"{name}.log", "a") as log:
            return self.network.service.agent(name, flags, prefix=prefix, wait=wait, stderr=log)

    def pick(self, name, kinds):
        """A pid for each kind, all in one line of descent. Empty if the node has no such line."""
        agent, lines = self.agents[name].pid, {}
        lines[agent] = [agent]
        for pid in procs.below(agent):
            with contextlib.suppress(IndexError, KeyError):
                if "sexton." in procs.command(pid):
                    lines[pid] = [*lines[procs.parent(pid)], pid]
        length = max(1, *map(KILLS.index, kinds))
        if not (found := [line for line in lines.values() if len(line) == length]):
            return []
        line = [self.controller, *self.rng.choice(found)]
        return [line[KILLS.index(kind)] for kind in kinds]

    def note(self, text):
        """To be read beside the events, when the test fails."""
        with open("faults", "a") as file:
            print(time.time(), text, file=file)

    def kill(self, name, kinds):
        if not (pids := self.pick(name, kinds)):
            return False
        self.note(f"kill {kinds} on {name}")
        # Then only the next agent can end the jobs, and the promise is that it does so. But a busy
        # machine may take longer than this short lease to start one, so the lease is held up.
        is_unguarded = GUARDS[CONTAINMENTS[name]] <= set(kinds)
        if is_unguarded:
            os.kill(self.controller, signal.SIGSTOP)
            marks = marks_of(pids[kinds.index("keeper")])
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        if "agent" in kinds:
            self.agents[name].wait()
            self.agents[name] = self.start(name, wait=False)
        if is_unguarded:
            procs.until(lambda: not any(marks & marks_of(pid) for pid in procs.below()), 60)
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.controller, signal.SIGCONT)
        if "controller" in kinds:
            procs.until(lambda: not procs.alive(self.controller))
            self.controller = self.network.up("")
        return True

    def reap(self):
        """This process inherits every orphan. Thousands of zombies would slow each scan."""
        ours = {agent.pid for agent in self.agents.values()}
        for pid in map(int, Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()):
            if pid not in ours and not procs.alive(pid):
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(pid, os.WNOHANG)

    def starve(self, name, kinds, limit):
        """For a second or two, one process has hardly a descriptor to spare, or can start none."""
        if self.agents[name].pid not in self.joined:
            return False  # an interpreter cannot start without descriptors
        for pid in self.pick(name, [self.rng.choice(kinds)]):
            usual, low = soft_limit(pid, limit), 0
            if limit == "nofile":
                low = max(4, first_free_descriptor(pid) + self.rng.randrange(3))
            is_unharmed = usual == "unlimited" or int(usual or 0) >= OPEN_FILES
            if is_unharmed and set_soft_limit(pid, limit, low):
                timer = threading.Timer(self.rng.uniform(1, 2), lift_limit, [limit, low, usual])
                self.shortages = [*filter(threading.Timer.is_alive, self.shortages), timer]
                timer.start()
                return True
        return False

    def clean(self):
        folders = list(Path(os.environ["TMPDIR"]).iterdir())
        for folder in self.rng.sample(
            folders, self.rng.randint(min(1, len(folders)), len(folders))
        ):
            shutil.rmtree(folder, ignore_errors=True)
        return bool(folders)

    def cut(self, name, leases):
        if name in self.cuts or len(self.cuts) == 2:
            return False
        self.network.cut(name, self.rng.choice([(0,), (1,), (0, 1)]))
        self.cuts[name] = time.monotonic() + LEASE_S * leases
        return True

    def check_alive(self):
        assert procs.alive(self.controller), Path("state/service.log").read_text()
        for name, agent in self.agents.items():
            assert agent.poll() is None, Path(f"{name}.log").read_text()

    def strike(self, fault):
        self.check_alive()
        name = self.rng.choice(NODES)
        match fault:
            case "two" | "three":
                hit = self.kill(name, self.rng.sample(KILLS, 2 if fault == "two" else 3))
            case "short cut" | "long cut":
                hit = self.cut(name, 4 if fault == "long cut" else 0.3)
            case "few files":
                hit = self.starve(name, KILLS[:-1], "nofile")
            case "few processes":
                hit = self.starve(PLAIN_NODE, LINE[:-1], "nproc")
            case "cleaner":
                hit = self.clean()
            case _:
                hit = self.kill(name, [fault])
        if hit:
            self.dealt[fault] += 1
            self.note(f"{fault} on {name}")

    def end_shortages(self):
        for timer in self.shortages:
            timer.join()

    def mend(self, lost):
        """A long cut lasts until its node is written off, which each new controller puts off."""
        for name, when in list(self.cuts.items()):
            if name in lost or when < time.monotonic():
                self.network.mend(name)
                del self.cuts[name]


def output(line):
    """Its lines, of which a long run has too many to wait a minute for, or to hold."""
    with open("output", "w+") as file:
        subprocess.run(cli.words(line), stdin=subprocess.DEVNULL, stdout=file, check=True)
        file.seek(0)
        yield from file


def check_jobs(ended):
    listed = json.loads("".join(output("list --all --json")))
    rows = {row["id"]: row for row in listed if row["name"] not in ("Caller", "Caller (end)")}
    assert rows.keys() == ended.keys()
    starts = Counter(Path("starts").read_text().split())
    for job, (options, end, said) in ended.items():
        row = rows[job]
        assert (row["state"], row["reason"]) == end
        assert row["reason"] in (None, "lost", "signal", "dependency"), row
        ranks = range(options["nodes"]) if "nodes" in options else [""]
        counts = [starts[f"{job}.{rank}"] for rank in ranks]
        assert max(counts) <= row["attempts"] <= (6 if options["reentrant"] else 1), (row, counts)
        if any(rows[earlier]["state"] != "done" for earlier in options["after"]):
            assert (row["reason"], counts) == ("dependency", [0])
        elif options["reentrant"] and row["reason"] == "lost":
            assert row["attempts"] == 6, row
        elif row["state"] == "done":
            assert said == [job] * len(ranks)
            assert min(counts) >= 1
    ends = Counter(row["reason"] or "done" for row in rows.values())
    assert ends["done"] > len(rows) / 2
    return ends


def check_events(ended):
    story, cleaned = Counter(), set()
    grants = {"grant": Counter(), "release": Counter()}
    for event in map(json.loads, output("events --json")):
        story[event["type"]] += 1
        assert event["type"] != "bug", event
        if event["type"] in grants:
            grants[event["type"]][event["attempt"], event["node"]] += 1
        elif event["type"] == "cleaned":
            cleaned.add(event["job"])
        elif event["type"] == "finish":
            assert not NOT_STARTED.search(str(event)), event
    assert grants["grant"] == grants["release"]
    assert set(grants["grant"].values()) == {1}
    assert cleaned
    hooked = set(map(int, Path("cleaned").read_text().split()))
    warm = {job for job, (options, *_) in ended.items() if options.get("keep_warm")}
    assert cleaned - warm <= hooked
    assert warm & hooked  # only a worker's last call has housekeeping
    return story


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
    return all(
        (node["state"], node["connected"], node["reason"]) == ("up", True, None)
        and node["free"] == node["total"]
        for node in service.json("nodes")
    )


def storm(chaos, workload, rng):
    end, ever_lost = time.monotonic() + 60 * MINUTES, set()
    while True:
        for fault in rng.sample((*FAULTS, "keeper", "worker"), len(FAULTS) + 2):
            if len(workload) >= JOBS and time.monotonic() >= end:  # only what is still missing
                missing = {*FAULTS} - chaos.dealt.keys() | (set() if ever_lost else {"long cut"})
                if not missing:
                    return
                if fault not in missing:
                    continue
            workload.top_up()
            time.sleep(rng.uniform(0, 0.5))
            nodes = workload.pool.nodes()
            chaos.joined = {node["pid"] for node in nodes}
            lost = {node["name"] for node in nodes if node["state"] == "lost"}
            ever_lost |= lost
            chaos.mend(lost)
            chaos.strike(fault)
        undrain(workload.pool)
        chaos.reap()


def show(counts):
    return ", ".join(f"{name} {count:,}" for name, count in counts.most_common())


@needs_root
@pytest.mark.timeout(300 + JOBS // 5 + 90 * MINUTES)
def test_chaos(service, network):  # noqa: F811
    rng, began = random.Random(SEED), time.monotonic()
    os.mkdir("locks")
    chaos = Chaos(network, rng)
    pool = sexton.connect()
    try:
        assert {node["name"]: node["containment"] for node in pool.nodes()} == CONTAINMENTS
        workload = Workload(pool, random.Random(SEED))
        storm(chaos, workload, rng)
        minutes = (time.monotonic() - began) / 60
        chaos.mend(NODES)
        chaos.end_shortages()
        Path("calm").touch()
        for job in workload.live:
            procs.until(lambda job=job: job.done() or undrain(pool) or chaos.check_alive(), 120)
        workload.collect()
        workload.end_actors()
        pool.restart_workers()  # which ends the warm ones
        procs.until(lambda: undrain(pool) or is_idle(service), 60)

        assert not Path("overlaps").exists()
        assert procs.running(DAEMON) == []
        ends, story = check_jobs(workload.ended), check_events(workload.ended)
        assert service.json("audit") == []
        check_capacity(service, pool)
    finally:
        chaos.end_shortages()
        pool.close(timeout=0)
    assert cli.sexton("down").returncode == 0
    assert [agent.wait(30) for agent in chaos.agents.values()] == [0] * len(NODES)
    for log in [*Path().glob("*.log"), Path("state/service.log")]:
        assert "Traceback" not in log.read_text()
    print(f"\n{minutes:.1f} minutes of chaos, with seed {SEED}")
    for title, counts in {"jobs": ends, "faults": chaos.dealt, "events": story}.items():
        print(f"{counts.total():,} {title}: {show(counts)}")
