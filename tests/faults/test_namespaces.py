"""Containment in namespaces. Most other tests of processes run under it too."""

import contextlib
import os
import signal
import subprocess
import sys

import cloudpickle
import pytest
from support import cli, procs, scripts
from support.holdings import LISTEN, all_is_free

import sexton

cloudpickle.register_pickle_by_value(sys.modules[__name__])

# It sheds its group, its parent and its mark.
ESCAPES = "(trap '' TERM HUP; setsid env -i sleep 600 &)"
# A user namespace in which the limits can be lowered, and which then gives up its powers.
LIMITED = 'echo {} >/proc/sys/user/{} && exec setpriv --bounding-set -all,+setfcap "$@"'


def limited(setting, most):
    return ["unshare", "--map-root-user", "sh", "-c", LIMITED.format(most, setting), "sh"]


@pytest.fixture
def pool():
    pool = sexton.Pool(2, containment="namespace")
    yield pool
    pool.close(timeout=0)


def test_nothing_outlives_a_kill_of_all_our_processes(service):
    service.up("-j2 --containment namespace")
    script = f"{ESCAPES}; exec sleep 600"
    service.submit(script)
    scripts.run(f"import os; sexton.connect().submit(os.system, {script!r})")
    jobs = cli.sleepers(4)
    ours = procs.running("import sexton")
    for signum in (signal.SIGSTOP, signal.SIGKILL):
        for pid in ours:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signum)
    procs.until(lambda: not any(map(procs.alive, jobs)) and not procs.below())


def test_it_needs_no_root_and_gives_jobs_no_powers():
    # Root's own right to read the checkout does not reach into a user namespace.
    readable = subprocess.run(
        ["setpriv", "--reuid=65534", sys.executable, "-c", "import sexton"], capture_output=True
    )
    user = ["--reuid=65534", "--regid=65534", "--clear-groups"]
    powerless = user if readable.returncode == 0 else ["--bounding-set", "-all,+setfcap"]
    program = """
import os, sexton
users = lambda: os.readlink("/proc/self/ns/user")
status = lambda: open("/proc/self/status").read()
with sexton.Pool(1, containment="namespace") as pool:
    assert pool.submit(os.getuid).result() == os.getuid()
    assert pool.submit(users).result() != users()
    assert "CapEff:\\t0000000000000000" in pool.submit(status).result()
    assert pool.command("setsid -f sleep 600; echo $PPID").result().stdout == b"1\\n"
"""
    prefix = ["setpriv", *powerless] if os.geteuid() == 0 else []
    subprocess.run([*prefix, sys.executable, "-c", program], cwd="/", check=True, timeout=60)


def test_pids_are_shown_as_the_machine_knows_them(service):
    service.up("-j2 --name here --containment namespace")
    assert service.node("here")["containment"] == "namespace"
    with sexton.connect() as pool:
        job = pool.command("trap 'touch got' USR1; sleep 600 & wait; wait")
        [child] = cli.sleepers(1)
        main = procs.parent(child)
        assert job.signal("USR1") and procs.until(lambda: os.path.exists("got"))
        assert job.cancel() and job.wait(30) == "cancelled"
        signals = [
            (each["signal"], each["pids"]) for each in service.events(job.id) if "pids" in each
        ]
        assert signals[:2] == [(signal.SIGUSR1, [main]), (signal.SIGTERM, [main, child])]
        call = pool.submit(subprocess.call, ["sleep", "600"])
        [child] = cli.sleepers(1)
        assert [each["pid"] for each in pool.workers() if each["job"]] == [procs.parent(child)]
        assert pool.audit() == [] and call.kill()
        all_is_free(pool)


def test_a_job_sees_a_proc_of_its_own_and_pids_that_other_slots_do_not_have(pool):
    def pids():
        return os.getpid(), int(os.readlink("/proc/self"))

    views = [pool.options(env={"SLOT": str(number)}) for number in range(4)]
    seen = [view.submit(pids).result(30) for view in views]
    assert all(own == in_proc for own, in_proc in seen) and len(set(seen)) == 4
    assert os.readlink("/proc/self") == str(os.getpid())


def test_a_job_cannot_kill_its_keeper(pool):
    assert pool.command("kill -KILL $PPID; kill -STOP $PPID; echo on").result(30).stdout == b"on\n"


def test_nested_jobs_and_a_pool_of_a_job_s_own_work(pool):
    def parent():
        with sexton.Pool(1, containment="namespace") as own:
            inner = own.command(f"{ESCAPES}; echo inner").result().stdout
        return inner, sexton.current_pool().submit(bytes, 100_000).result()

    assert pool.submit(parent).result(60) == (b"inner\n", bytes(100_000))
    assert procs.running("sleep 600") == []


def test_run_agents_and_pilots_take_it(service):
    line = "run --containment namespace --pilot local -j1 --nodes 2 -- sh -c 'echo $PPID'"
    assert service.ok(line) == "1\n1\n"
    service.up(f"-j0 {LISTEN}")
    service.agent("far", "-j1 --containment namespace")
    service.ok("pilot add local --cpus 1 --containment namespace")
    kinds = procs.until(lambda: len(nodes := service.json("nodes")) == 2 and nodes)
    assert [node["containment"] for node in kinds] == ["namespace"] * 2


@pytest.mark.parametrize(
    ("line", "setting"),
    [
        ("run --containment namespace -- true", "max_user_namespaces"),
        ("run --containment namespace --pilot local -- true", "max_mnt_namespaces"),
        ("up --containment namespace", "max_pid_namespaces"),
        ("agent --access none --containment namespace", "max_user_namespaces"),
    ],
)
def test_where_it_is_forbidden_it_is_refused_with_the_setting(service, line, setting):
    done = subprocess.run([*limited(setting, 0), *cli.words(line)], capture_output=True, text=True)
    assert done.returncode and f"the sysctl user.{setting} is 0" in done.stderr


def test_at_the_limit_on_namespaces_jobs_wait():
    line = cli.words("run -j3 --containment namespace --range 1-6 -- sh -c 'sleep 0.05; echo {}'")
    done = subprocess.run([*limited("max_pid_namespaces", 1), *line], capture_output=True)
    assert (done.returncode, sorted(map(int, done.stdout.split()))) == (0, [1, 2, 3, 4, 5, 6])


@pytest.mark.parametrize("name", ["cgroup", "", 1])
def test_an_unknown_kind_is_refused(name):
    with pytest.raises(ValueError, match="must be subreaper or namespace or group"):
        sexton.Pool(1, containment=name)
