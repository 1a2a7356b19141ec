"""Jobs that report, and jobs that submit jobs."""

import concurrent.futures as cf
import os
import signal
import time
from itertools import accumulate, takewhile
from pathlib import Path

import pytest
from support import cli, procs

import sexton


def until_file(path):
    def wait():
        while not path.exists():
            time.sleep(0.02)

    return wait


def ledger(pool):
    return [(node["total"]["cpus"], node["free"]["cpus"]) for node in pool.nodes()]


def test_a_client_stops_a_search_on_its_progress(pool):
    def search():
        for step in range(10**9):
            sexton.report({"step": step})

    job = pool.submit(search)
    procs.until(lambda: job.progress and job.progress["step"] > 1000)
    job.cancel()
    assert job.wait() == "cancelled"
    assert sexton.report("outside a job") is None
    with pytest.raises(ValueError, match=r"on node .* the limit is"):
        pool.submit(lambda: sexton.report(bytes(2 << 20))).result()


def test_a_tight_loop_of_reports_is_thinned_and_its_last_arrives(pool, monkeypatch):
    heard, on_progress = [], sexton.Job._on_progress
    monkeypatch.setattr(sexton.Job, "_on_progress", lambda *a: (heard.append(1), on_progress(*a)))

    def chatter():
        began = time.monotonic()
        for step in range(50_001):
            sexton.report(step)
        return time.monotonic() - began

    job = pool.submit(chatter)
    took = job.result()
    assert job.progress == 50_000
    assert len(heard) <= 10 * took + 3
    quiet = pool.submit(int)
    assert (quiet.result(), quiet.progress) == (0, None)


def test_events_follow_jobs_and_nodes_until_the_pool_ends():
    with sexton.Pool(1) as pool:
        events, node = pool.events(), pool.nodes()[0]["name"]
        job = pool.submit(int)
        seen = list(takewhile(lambda event: event["type"] != "finish", events))
        pool.drain(node)
    assert [each["type"] for each in seen if each.get("job") == job.id][:2] == ["submit", "grant"]
    assert any(each["type"] == "drain" and each["node"] == node for each in events)


def test_every_slot_holds_a_parent_that_waits_for_a_child(pool, tmp_path):
    both, end = until_file(tmp_path / "both"), until_file(tmp_path / "end")

    def parent(n):
        both()
        sexton.current_pool().submit(end).result()
        return n

    events = pool.events()
    parents = [pool.submit(parent, n) for n in range(2)]
    procs.until(lambda: [job.state for job in parents] == ["running"] * 2)
    (tmp_path / "both").touch()
    procs.until(lambda: [each["state"] for each in pool.workers()] == ["busy"] * 4)
    assert (ledger(pool), pool.audit()) == ([(2, 0)], [])
    (tmp_path / "end").touch()
    assert [job.result() for job in parents] == [0, 1]
    assert (ledger(pool), pool.audit()) == ([(2, 2)], [])
    pool.shutdown()
    kinds = [event["type"] for event in events]
    assert kinds.count("lend") == kinds.count("reclaim") == 2


def test_lent_cpus_go_to_children_before_more_parents(pool):
    def parent():
        return list(sexton.current_pool().map(abs, [-1, -2, -3]))

    events = pool.events()
    jobs = [pool.options(priority=1).submit(parent) for _ in range(40)]
    assert [job.result() for job in jobs] == [[1, 2, 3]] * 40
    pool.shutdown()
    ids = {job.id for job in jobs}
    steps = [{"start": 1, "finish": -1}.get(e["type"], 0) for e in events if e.get("job") in ids]
    assert 2 <= max(accumulate(steps)) <= 12


def test_on_one_cpu_a_tree_of_jobs_never_runs_two_at_once(tmp_path):
    def fib(n):
        def alone():
            (tmp_path / "turn").mkdir()
            time.sleep(0.005)
            (tmp_path / "turn").rmdir()

        alone()
        if n < 2:
            return n
        pool = sexton.current_pool()
        if n % 3 == 0:
            total = sum(pool.map(fib, [n - 1, n - 2]))
        else:
            jobs = [pool.submit(fib, n - 1), pool.submit(fib, n - 2)]
            ready = cf.as_completed(jobs) if n % 3 == 1 else cf.wait(jobs).done
            total = sum(job.result() for job in ready)
        alone()
        return total

    with sexton.Pool(1) as pool:
        assert pool.submit(fib, 6).result() == 8
        assert (ledger(pool), pool.audit()) == ([(1, 1)], [])
    with pytest.raises(RuntimeError, match="inside a job"):
        sexton.current_pool()


@pytest.mark.parametrize("end", ["return", "cancel", "crash"])
def test_children_are_cancelled_when_their_parent_ends(pool, tmp_path, end):
    told = until_file(tmp_path / "told")

    def child():
        sexton.current_pool().command("sleep 600").result()

    def parent():
        sexton.current_pool().submit(child)
        sexton.current_pool().options(cpus=2, priority=-1).command("sleep 600")
        told()
        if end == "crash":
            os._exit(1)

    job = pool.submit(parent)
    cli.sleepers(1)
    job.cancel() if end == "cancel" else (tmp_path / "told").touch()
    job.wait()
    procs.until(lambda: ledger(pool) == [(2, 2)] and not pool.jobs())
    assert (procs.running("sleep 600"), pool.audit()) == ([], [])


def test_a_parent_on_a_remote_node_outlives_the_controller(service, tmp_path):
    flags = "-j0 --listen 127.0.0.1:0"
    controller = service.up(flags)
    service.agent("far", "-j1")
    go = until_file(tmp_path / "go")

    def child(data):
        with open(tmp_path / "runs", "a") as file:
            file.write("x")
        go()
        return data * 2

    def parent():
        pool = sexton.current_pool()
        sexton.report("waiting")
        size = len(pool.submit(child, pool.share(bytes(3 << 20))).result())
        Path("in").write_text("text")
        view = pool.options(files=Path("in").absolute(), fetch="out", cwd=tmp_path / "elsewhere")
        view.command("cp in out").result()
        with pytest.raises(ValueError, match="cannot do this"):
            pool.drain("far")
        return size, Path("out").read_text()

    with sexton.connect() as pool:
        job = pool.submit(parent)
        procs.until((tmp_path / "runs").exists)
        os.kill(controller, signal.SIGKILL)
        procs.until(lambda: not procs.alive(controller))
        service.up(flags)
        procs.until(lambda: pool.audit() == [])  # once the node is back
        assert ledger(pool) == [(1, 0)]
        with sexton.connect() as later:
            procs.until(lambda: later.job(job.id).progress == "waiting")
        (tmp_path / "go").touch()
        assert job.result() == (6 << 20, "text")
        assert (tmp_path / "runs").read_text() == "x"
        assert (ledger(pool), pool.audit()) == ([(1, 1)], [])


def test_a_child_that_could_never_run_is_refused_on_a_private_pool(pool):
    job = pool.submit(lambda: sexton.current_pool().options(cpus=3) and None)
    with pytest.raises(ValueError, match="needs 3 CPUs"):
        job.result()


def test_a_job_reads_other_jobs_by_id(tmp_path):
    def read(*ids):
        pool = sexton.current_pool()
        small, large, command, failed = map(pool.job, ids)
        later = pool.submit(abs, -7)
        later.result()
        results = small.result(), len(large.result()), command.result().stdout
        return *results, type(failed.exception()), pool.job(later.id).result()

    with sexton.Pool(1, state=tmp_path / "state") as pool:
        jobs = [pool.submit(abs, -5), pool.submit(bytes, 1 << 20), pool.command("echo hi")]
        jobs.append(pool.submit(divmod, 1, 0))
        for _ in range(2):
            answer = pool.submit(read, *[job.id for job in jobs]).result()
            assert answer == (5, 1 << 20, b"hi\n", ZeroDivisionError, 7)


def test_a_job_waits_for_a_live_job_by_id_without_a_state_directory(tmp_path):
    def large():
        procs.until((tmp_path / "go").exists)
        return bytes(1 << 20)

    def read(job_id):
        other = sexton.current_pool().job(job_id)
        (tmp_path / "go").touch()
        return len(other.result())

    with sexton.Pool(2) as pool:
        first = pool.submit(large)
        assert pool.submit(read, first.id).result() == len(first.result()) == 1 << 20


@pytest.mark.parametrize("kind", ["private", "remote"])
def test_results_wait_on_the_disk_while_their_parent_does_not_read(service, tmp_path, kind):
    size, count = 10 << 20, 6

    def child(number, padding):
        (tmp_path / f"child{number}").touch()
        return bytes([number]) * len(padding)

    def parent():
        pool, padding = sexton.current_pool(), bytes(size)
        gate = pool.submit(until_file(tmp_path / "go"))
        jobs = [pool.options(after=gate).submit(child, n, padding) for n in range(count)]
        sexton.report((os.getpid(), jobs[-1].id))
        return [job.result() == bytes([n]) * size for n, job in enumerate(jobs)]

    if kind == "remote":
        ours = [service.up("-j0 --listen 127.0.0.1:0"), service.agent("far", "-j2").pid]
    with sexton.connect() if kind == "remote" else sexton.Pool(2) as pool:
        if kind == "private":
            ours = [pool.nodes()[0]["pid"]]
        before = list(map(procs.peak_memory, ours))
        job = pool.submit(parent)
        pid, last = procs.until(lambda: job.progress)
        os.kill(pid, signal.SIGSTOP)
        try:
            ended = (each for each in pool.events() if each["type"] == "done")
            (tmp_path / "go").touch()
            assert last in [next(ended)["job"] for _ in range(count + 1)]
        finally:
            os.kill(pid, signal.SIGCONT)
        assert job.result(60) == [True] * count
        for each, was in zip(ours, before, strict=True):
            assert procs.peak_memory(each) - was < 2 * size
