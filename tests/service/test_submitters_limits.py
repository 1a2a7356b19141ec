"""A job has its submitter's umask and soft limits, and sexton's own processes keep theirs."""

import contextlib
import os
import resource
import signal
import stat
from pathlib import Path

from msgspec import structs
from support import cli, limits, procs
from support.holdings import LISTEN, join

import sexton
from sexton.client.serialize.context import ContextCache
from sexton.model.tasks import SLOT_NUMBER

LOW = {"NOFILE": 200, "FSIZE": 1 << 30, "STACK": 4 << 20, "CORE": 0}
LOCAL = {"AS": 1 << 40, "DATA": 1 << 39, "CPU": 100_000, "NPROC": 9000}
ROWS = {
    "NOFILE": "open files", "FSIZE": "file size", "STACK": "stack size", "CORE": "core file size",
    "AS": "address space", "DATA": "data size", "CPU": "cpu time", "NPROC": "processes",
    "MEMLOCK": "locked memory",
}  # fmt: skip


@contextlib.contextmanager
def submitting_with(umask, **softs):
    with contextlib.ExitStack() as stack:
        stack.callback(os.umask, os.umask(umask))
        for name, soft in softs.items():
            kind = getattr(resource, f"RLIMIT_{name}")
            stack.enter_context(limits.lowered(os.getpid(), kind, soft))
        yield


def state_of(pid="self"):
    return Path(f"/proc/{pid}/status").read_text() + Path(f"/proc/{pid}/limits").read_text()


def parse(text):
    def value(label):
        return text.partition(label)[2].split()[0].replace("unlimited", "-1")

    softs = {name: int(value(f"Max {row}")) for name, row in ROWS.items()}
    return softs | {"umask": int(value("Umask:"), 8)}


def seen(pool):
    """What a command has, which must be what a call has."""
    command = pool.command(["cat", "/proc/self/status", "/proc/self/limits"])
    found = parse(command.result(30).stdout.decode())
    assert parse(pool.submit(state_of).result(30)) == found
    return found


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def with_context(monkeypatch, **fields):
    """For values that this process could not live with, or that another version sent."""
    describe = ContextCache._describe

    def replaced(*arguments):
        context, mark = describe(*arguments), hash(repr(fields))
        return structs.replace(context, id=context.id ^ mark, workers=mark, **fields)

    monkeypatch.setattr(ContextCache, "_describe", replaced)
    return sexton.connect()


def test_jobs_follow_their_submitter(service):
    with submitting_with(0o022):
        service.up(f"-j1 --name here {LISTEN}")
        with sexton.connect() as pool:
            usual = parse(state_of())
            join(service, pool, ["far"])
            here, far = pool.options(node="here"), pool.options(node="far")
            assert seen(here) == usual
            keeper = int(here.command("echo $PPID").result(30).stdout)

            with submitting_with(0o077, **LOW, **LOCAL, MEMLOCK=4096):
                assert seen(here) == usual | LOW | LOCAL | {"umask": 0o077}
                assert seen(far) == usual | LOW | {"umask": 0o077}
                job = here.command("exec sleep 600")
                assert procs.parent(cli.sleepers(1)[0]) == keeper
                for pid in (keeper, procs.parent(keeper)):
                    procs.until(lambda pid=pid: parse(state_of(pid)) == usual)
                assert job.cancel() and job.wait(30) == "cancelled"
            assert seen(here) == usual

            for umask in (0o027, 0):
                with submitting_with(umask):
                    large = bytes(100_000)
                    jobs = [
                        here.options(stderr=f"{umask}/a/err").command("cat", input=large),
                        here.options(stderr=f"{umask}/b/err").submit(bytes, len(large)),
                    ]
                assert {job.wait(30) for job in jobs} == {"done"}
                modes = [mode(f"{umask}/{name}") for name in ("", "a", "b", "a/err", "b/err")]
                assert modes == [0o777 & ~umask] * 3 + [0o666 & ~umask] * 2
            ours = [*service.state.glob("blobs/*.result"), *service.state.glob("blobs/*.stdout")]
            assert list(map(mode, ours)) == [0o600] * 4

    job_id = int(service.ok("submit --node here -- sh -c umask", umask=0o007))
    service.ok(f"wait {job_id}")
    assert service.ok(f"logs {job_id}") == "0007\n"


def test_limits_at_their_extremes(service, monkeypatch):
    hard = 300
    service.ok(
        "up -j1",
        umask=0o002,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (hard - 1, hard)),
    )
    with sexton.connect() as pool:
        assert seen(pool)["NOFILE"] == hard
        keeper = pool.command("echo $PPID").result(30).stdout

    with monkeypatch.context() as patch, with_context(patch, umask=None, limits=()) as released:
        found = seen(released)
        assert (found["umask"], found["NOFILE"]) == (0o002, hard - 1)

    low = (("FSIZE", 10), ("NPROC", 1), ("NOFILE", 4), ("OF_A_LATER_VERSION", 1))
    with monkeypatch.context() as patch, with_context(patch, limits=low) as pool:
        captured = pool.command(["head", "-c", "100000", "/dev/zero"])
        assert len(captured.result(30).stdout) == 100_000
        too_large = pool.options(stdout="out").command(["head", "-c", "100", "/dev/zero"])
        assert too_large.exception(30).returncode == -signal.SIGXFSZ
        assert pool.command(["cat"], input="given").result(30).stdout == b"given"
        assert "cannot run 'missing'" in str(pool.command(["missing"]).exception(30))
        error = pool.submit(int).exception(30)
        assert "ulimit -n is 4" in f"{error} {error.__cause__}"

    for name in ("AS", "CPU"):
        with monkeypatch.context() as patch, with_context(patch, limits=((name, 0),)) as pool:
            assert pool.command("while :; do :; done").wait(30) == "failed"

    with sexton.connect() as pool:
        assert pool.command("echo $PPID").result(30).stdout == keeper


def test_commands_with_their_own_variables_and_directories_share_a_keeper(here):
    with sexton.Pool(2) as pool:

        def submit(number, then="true"):
            os.mkdir(directory := str(number))
            own = pool.options(cwd=directory)
            env = ((b"CUDA_VISIBLE_DEVICES", SLOT_NUMBER), (b"OWN", b"%d" % number))
            own._options = structs.replace(own._options, env=env)  # as the command line sends it
            return own.command(f"echo $CUDA_VISIBLE_DEVICES $OWN $(pwd) $PPID | tee said; {then}")

        jobs = [submit(number, cli.wait_for_file(f"../{1 - number}/said")) for number in range(2)]
        jobs += map(submit, range(2, 20))
        slots, own, directories, keepers = zip(
            *(job.result(30).stdout.decode().split() for job in jobs), strict=True
        )
    assert set(slots[:2]) == set(slots) == {"1", "2"}
    assert own == tuple(map(os.path.basename, directories)) == tuple(map(str, range(20)))
    assert len(set(keepers)) == 2
