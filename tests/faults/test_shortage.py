"""Real limits on processes and descriptors. Jobs wait for them, and all that we hold is bounded."""

import contextlib
import json
import os
import resource
import socket
import subprocess
import sys
import time
from pathlib import Path
from resource import RLIMIT_NOFILE

import cloudpickle
import pytest
from support import cli, limits, procs, scripts
from support.holdings import LISTEN, all_is_free, began, gate, join, let_go
from support.unkillable import needs_root

import sexton

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def file_limit(soft, hard):
    return lambda: resource.setrlimit(RLIMIT_NOFILE, (soft, hard))


@pytest.mark.parametrize(
    ("whose", "submit"),
    [
        ("forkserver.serve", "pool.command('true')"),
        ("early.private", "pool.options(env={'PYTHONHASHSEED': '1'}).submit(abs, 0)"),
        ("serve_forks", "pool.options(env={'A': 'new worker'}).submit(abs, 0)"),
    ],
)
def test_queued_jobs_wait_at_the_limit_on_processes(whose, submit):
    limits.run_unprivileged(f"""
        with sexton.Pool(2) as pool:
            pool.submit(abs, 0).result()
            busy = pool.command("exec sleep 600")
            limits.one("sleep 600")
            with limits.lowered(limits.one({whose!r}), resource.RLIMIT_NPROC, 1):
                jobs = [{submit} for _ in range(50)]
                reason = procs.until(lambda: pool.nodes()[0]["reason"])
                assert "limit on processes" in reason and "ulimit -u is 1" in reason, reason
                assert not any(job.done() for job in jobs)
            assert {{job.wait(30) for job in jobs}} == {{"done"}}
            procs.until(lambda: pool.nodes()[0]["reason"] is None)
            assert busy.state == "running" and busy.cancel()
    """)


def test_the_slots_that_there_are_take_the_jobs_of_those_that_cannot_start():
    limits.run_unprivileged("""
        with sexton.Pool(4) as pool:
            pool.command("true").result()
            with limits.lowered(limits.one("forkserver.serve"), resource.RLIMIT_NPROC, 1):
                jobs = [pool.command("sleep 0.02") for _ in range(20)]
                assert {job.wait(30) for job in jobs} == {"done"}
    """)


@needs_root
def test_under_a_real_limit_all_jobs_run_and_the_user_can_still_start_processes():
    limits.run_unprivileged("""
        from sexton.contain import shortage
        resource.setrlimit(resource.RLIMIT_NPROC, (30, 30))
        with sexton.Pool(32) as pool:
            jobs = [pool.command(["sleep", "0.1"]) for _ in range(150)]
            procs.until(lambda: pool.nodes()[0]["reason"])
            assert {job.wait(60) for job in jobs} == {"done"}
            jobs = [pool.command(["sleep", "0.2"]) for _ in range(50)]
            jobs += [pool.command(["sleep", "600"]) for _ in range(50)]
            jobs[49].wait(60)
            procs.until(lambda: len(procs.running("sleep 600")) >= 3 and pool.nodes()[0]["reason"])
            procs.until(lambda: not procs.running("sleep 0.2"))
            procs.until(lambda: shortage.room_for_processes(2) == 2)
            pool.close()
    """)


def test_a_command_that_its_keeper_cannot_spawn_runs_later_and_once():
    done = limits.run_unprivileged("""
        with sexton.Pool(1) as pool:
            keeper = int(pool.command("echo $PPID").result().stdout)
            with limits.lowered(keeper, resource.RLIMIT_NPROC, 1):
                print(pool.command("echo $SEXTON_ATTEMPT").result(30).stdout)
    """)
    assert done.stdout == "b'1\\n'\n"


def test_an_agent_that_can_start_no_thread_goes_on():
    limits.run_unprivileged("""
        os.chdir(os.environ["TMPDIR"])
        with sexton.Pool(1) as pool:
            pool.command("echo sent >input").result()
            with limits.lowered(limits.one("early.private"), resource.RLIMIT_NPROC, 1):
                assert pool.options(files=["input"]).command("cat input").result(30).stdout
                assert pool.audit() == []
        os.unlink("input")
    """)


def test_a_controller_starts_its_agent_once_it_can():
    limits.run_unprivileged("""
        import json, shutil, subprocess
        state = os.environ["SEXTON_STATE"] = os.environ["TMPDIR"] + "/state"
        def status():
            argv = [sys.executable, "-m", "sexton", "status", "--json"]
            return json.loads(subprocess.check_output(argv))
        with sexton.Pool(1, state=state) as pool:
            agent = pool.nodes()[0]["pid"]
            with limits.lowered(status()["controller"]["pid"], resource.RLIMIT_NPROC, 1):
                os.kill(agent, 9)
                [why] = procs.until(lambda: status()["shortages"])
                assert why.startswith("the agent cannot start, as the limit on processes"), why
                job = pool.command("true")
            assert (job.wait(30), status()["shortages"]) == ("done", [])
        shutil.rmtree(state)
    """)


def test_a_pool_that_cannot_start_names_the_limit_and_leaves_nothing():
    limits.run_unprivileged("""
        import threading
        def refuse(thread, start=threading.Thread.start):  # the limit is met at its last thread
            if "receive" in thread.name:
                resource.setrlimit(resource.RLIMIT_NPROC, (1, 1))
            start(thread)
        threading.Thread.start = refuse
        for _ in range(2):  # and then at its first process
            try:
                sexton.Pool(1)
            except OSError as error:
                assert "the pool cannot start: the limit on processes" in str(error), error
            else:
                raise AssertionError("it started")
            procs.until(lambda: not procs.below() and threading.active_count() == 1)
    """)


def test_a_pool_starts_its_next_controller_once_it_can():
    limits.run_unprivileged("""
        import shutil
        with sexton.Pool(1, state=(state := os.environ["TMPDIR"] + "/state")) as pool:
            job = pool.command("sleep 0.5")
            limits.one("sleep 0.5")
            with limits.lowered(os.getpid(), resource.RLIMIT_NPROC, 1):
                os.kill(limits.one("mains.controller"), 9)
                procs.until(lambda: not procs.running("sleep 0.5"))
            assert job.wait(30) == "done"
        shutil.rmtree(state)
    """)


def test_status_names_the_limit_and_running_jobs_can_still_be_cancelled(service):
    service.up()
    first, agent = service.submit("exec sleep 600"), service.node("here")["pid"]
    cli.sleepers(1)
    most = limits.descriptors(agent)
    with limits.lowered(agent, RLIMIT_NOFILE, most):
        second = service.submit("true")
        why = f"the limit on open files is reached (ulimit -n is {most})"
        procs.until(lambda: f"shortage:   on node here, {why}" in service.ok("status"))
        assert service.job(second)["attempts"] == 0
        procs.until(lambda: service.job(second)["why"] == f"waits on node here, where {why}")
        service.ok(f"cancel {first}")
        assert procs.running("sleep 600") == []
    assert service.until(second, "done")["attempts"] == 1
    procs.until(lambda: not service.json("status")["shortages"])
    assert service.node("here")["pid"] == agent


def test_a_job_goes_to_another_node_but_a_rank_waits(service):
    service.up(f"-j0 {LISTEN}")
    with sexton.connect() as pool:
        short = join(service, pool, ["short"])["short"]
        with limits.lowered(short.pid, RLIMIT_NOFILE, limits.descriptors(short.pid)):
            job = pool.command("echo $SEXTON_NODE")
            procs.until(lambda: service.json("status")["shortages"])
            join(service, pool, ["other"])
            assert job.result(30).stdout == b"other\n"
            wide = pool.options(nodes=2).command("touch $SEXTON_NODE")
            procs.until(Path("other").exists)
            assert not wide.done()
        assert wide.wait(30) == "done" and Path("short").exists()
        all_is_free(pool)


@pytest.mark.parametrize("greeting", [b"", b"sexton 2 0.2.0 client\n"])
def test_a_controller_with_no_descriptor_left_still_answers(service, greeting):
    report = service.ok("up -j1 --json", preexec_fn=file_limit(64, 64))
    controller = json.loads(report)["controller"]["pid"]
    with sexton.connect() as pool, contextlib.ExitStack() as idle:
        job = pool.submit(lambda: (os.system(gate("a")), bytes(3 << 20))[1])
        began("a")
        for _ in range(80):
            sock = idle.enter_context(socket.socket(socket.AF_UNIX))
            sock.connect(json.loads((service.state / "lock").read_text())["socket"])
            sock.sendall(greeting)
        let_go("a")
        assert len(job.result(30)) == 3 << 20
        status = service.json("status")
        assert status["controller"]["pid"] == controller
        assert "ulimit -n is 64" in status["shortages"][0]
        service.ok("down")


def test_hooks_get_the_limit_on_open_files_that_the_service_was_started_with(service):
    service.ok("up -j1 --prolog 'ulimit -n >limit'", preexec_fn=file_limit(200, 4096))
    with sexton.connect() as pool:
        assert pool.command("cat limit").result(30).stdout == b"200\n"


def test_connections_with_no_key_get_a_quarter_of_the_descriptors(service):
    report = service.ok(f"up -j0 {LISTEN} --json", preexec_fn=file_limit(128, 128))
    controller = json.loads(report)["controller"]["pid"]
    before, port = limits.descriptors(controller), json.loads(Path("state/access.json").read_text())
    with contextlib.ExitStack() as silent:
        for _ in range(300):
            silent.enter_context(socket.create_connection(("127.0.0.1", port["port"])))
        service.agent("far")
        assert limits.descriptors(controller) <= before + 128 // 4 + 3
        assert service.json("status")["shortages"] == []


def test_cancels_while_workers_start_take_no_more_and_more_descriptors(here):
    scripts.write("slow.py", "import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)")
    sys.path.insert(0, str(here))
    try:
        with sexton.Pool(2, preload=["slow"]) as pool:
            agent, most = limits.one("early.private"), 0
            for _ in range(200):
                job = pool.submit(time.sleep, 600)
                pool.nodes()
                job.cancel()
                most = max(most, limits.descriptors(agent))
            Path("go").touch()
            assert pool.submit(abs, -1).result(60) == 1
    finally:
        sys.path.remove(str(here))
    assert most <= 27 * 2 + 75  # as the manual has it


def test_new_workers_wait_for_those_that_are_retiring(here):
    def finalizer():
        subprocess.call(["sh", "-c", "exec cat fifo"])

    def workers():
        return len(procs.running("serve_forks")) // 2  # each with its keeper, and one server

    os.mkfifo("fifo")
    with open("fifo", "r+b", buffering=0) as gate, sexton.Pool(2, finalizer=finalizer) as pool:
        jobs = [pool.options(env={"SEED": str(n)}).submit(abs, n) for n in range(20)]
        procs.until(lambda: len(procs.running("cat fifo")) == 2 * 2 + 5)
        assert workers() == 2 * 2 + 5 and not jobs[-1].done()
        os.unlink("fifo")
        gate.close()
        assert [job.result(60) for job in jobs] == list(range(20))


def test_a_call_that_used_up_its_descriptors_costs_no_other_job(pool):
    def hoard(kept=[]):  # noqa: B006
        with contextlib.suppress(OSError):
            resource.setrlimit(RLIMIT_NOFILE, (100, 100))
            while True:
                kept.append(os.open(os.devnull, os.O_RDONLY))
        return "full"

    assert pool.submit(hoard).result(30) == "full"
    assert list(pool.map(len, [bytes(100_000)] * 4, timeout=30)) == [100_000] * 4


def test_an_initializer_that_raises_such_an_error_still_breaks_the_pool():
    def initializer():
        raise BlockingIOError(11, "the lock is taken")

    with sexton.Pool(1, initializer=initializer) as pool:
        assert "initializer failed" in str(pool.submit(abs, 0).exception(30))
