"""Builds of Python that lack something, and programs that have no interpreter at all."""

import asyncio
import inspect
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
from support import cli, procs, state_dirs

import sexton

WITHOUT_SETSID = """
import os
Quiet, spawn = Warning, os.posix_spawn
def posix_spawn(*args, setsid=False, **more):
    if setsid:
        raise NotImplementedError("posix_spawn: setsid unavailable on this platform")
    return spawn(*args, **more)
os.posix_spawn = posix_spawn
"""


def test_a_service_needs_no_setsid_in_posix_spawn(service, monkeypatch):
    Path("older_libc.py").write_text(WITHOUT_SETSID)
    monkeypatch.setenv("PYTHONPATH", os.getcwd())
    monkeypatch.setenv("PYTHONWARNINGS", "ignore::older_libc.Quiet")  # imports it, even under -S
    service.up()
    agent = service.node("here")["pid"]
    assert os.getsid(agent) == agent
    assert service.ok(f"logs -f {service.submit('echo ran')}") == "ran\n"


def test_every_public_method_has_a_signature():
    """From Python 3.14 annotations are evaluated late, when a method may shadow a name in them."""
    for cls in (sexton.Pool, sexton.Job, sexton.Pilot):
        for _, method in inspect.getmembers(cls, inspect.isfunction):
            assert inspect.signature(method).parameters


class Unloadable:
    def __reduce__(self):
        return int, ("x",)


def test_a_stored_job_can_be_awaited(tmp_path):
    async def fetch(job):
        return await asyncio.wait_for(job, 30)

    async def wrap(job):
        return await asyncio.wrap_future(job)

    with sexton.Pool(1, state=tmp_path) as pool:
        ids = [pool.submit(*call).id for call in [(abs, -7), (int, "x"), (Unloadable,)]]
    with sexton.Pool(1, state=tmp_path) as pool:
        assert asyncio.run(fetch(pool.job(ids[0]))) == 7
        assert asyncio.run(wrap(pool.job(ids[0]))) == 7
        with pytest.raises(ValueError, match="invalid literal"):
            asyncio.run(fetch(pool.job(ids[1])))
        with pytest.raises(sexton.JobError, match="could not be unpickled"):
            asyncio.run(fetch(pool.job(ids[2])))


def test_asyncio_waits_for_jobs(pool, tmp_path):
    async def main():
        gated = pool.submit(state_dirs.note, tmp_path / "log", 1, tmp_path / "gate")
        assert await asyncio.wait([gated], timeout=0.01) == (set(), {gated})
        assert gated._done_callbacks == []

        # With no timeout, nothing but the job's end can wake the loop.
        endless, failing = pool.submit(time.sleep, 600), pool.submit(int, "x")
        asyncio.get_running_loop().call_soon((tmp_path / "gate").touch)
        jobs = [gated, endless, failing]
        done, pending = await asyncio.wait(jobs, return_when=asyncio.FIRST_EXCEPTION)
        assert (failing in done, endless in pending) == (True, True)
        endless.cancel()
        assert await asyncio.wait([*jobs, asyncio.create_task(asyncio.sleep(0))]) and gated.result()
        assert endless.state == "cancelled"

    asyncio.run(main(), debug=True)  # which raises if the loop is touched from another thread


def bundle(directory, body, frozen=True):
    """As a bundler's program, it takes no interpreter's flags, and is its own `sys.executable`.

    It notes each start, and the fourth does nothing.
    """
    program = directory / "app"
    head = f"""
        import sys
        sys.executable = {str(program)!r}
        {"sys.frozen = True" * frozen}
        with open({str(directory / "starts")!r}, "a+") as starts:
            starts.write(".")
            if starts.tell() > 3:
                sys.exit()
        import sexton
    """
    (directory / "app.py").write_text(textwrap.dedent(head) + body)
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{directory}/app.py" "$@"\n')
    program.chmod(0o755)
    done = subprocess.run([program], capture_output=True, text=True, timeout=60)
    return done, len((directory / "starts").read_text())


@pytest.mark.parametrize(
    "body",
    [
        "sexton.Pool(1)",
        "sexton.Pool(1, state='private')",
        "sexton.connect().submit(abs, 1).result()",
        "list(sexton.connect().map(abs, [1]))",
        "sexton.connect().add_pilot('local').wait()",
    ],
)
def test_a_frozen_program_is_refused_and_not_started_again(service, tmp_path, body):
    if "connect" in body:
        service.up()
    done, starts = bundle(tmp_path, body)
    assert (done.returncode, starts) == (1, 1)
    assert "app is a frozen program" in done.stderr


def test_a_frozen_program_can_give_commands_to_a_service(service, tmp_path):
    service.up()
    done, starts = bundle(tmp_path, "print(sexton.connect().command('echo ran').result().stdout)")
    assert (done.stdout, starts) == ("b'ran\\n'\n", 1)


def test_a_program_that_does_not_say_that_it_is_frozen_starts_one_copy(tmp_path):
    done, starts = bundle(tmp_path, "sexton.Pool(1).submit(abs, 1).result()", frozen=False)
    assert (done.returncode, starts) == (1, 2)
    assert "app is no Python interpreter" in done.stderr
    assert procs.below() == []


def test_an_empty_executable_is_named(monkeypatch):
    monkeypatch.setattr(sys, "executable", "")
    with pytest.raises(RuntimeError, match=r"sys\.executable is empty"):
        sexton.Pool(1)


def test_a_command_may_look_like_one_of_ours():
    done = cli.sexton("run --", sys.executable, "-P", "-c", "import sys, sexton; print(1)")
    assert (done.returncode, done.stdout) == (0, b"1\n")
