"""A job among a call's arguments stands for its result."""

import dataclasses
import gc
import os
import signal
import time
from functools import partial
from pathlib import Path

import numpy
import pytest
from support import procs, scripts, state_dirs
from support.holdings import LISTEN, join

import sexton

LARGE = 2 << 20


@dataclasses.dataclass
class Box:
    held: object


def same(value, gate=None):
    while gate and not os.path.exists(gate):
        time.sleep(0.01)
    return value


def stored(directory):
    return sorted(path.name for path in Path(directory).rglob("*.result"))


@pytest.fixture(params=["private", "journalled", "inline"])
def each_pool(request, here):
    settings = {"journalled": {"state": "state"}, "inline": {"inline": True}}
    with sexton.Pool(2, **settings.get(request.param, {})) as pool:
        yield pool


def test_anywhere_in_the_arguments_whether_it_has_ended_or_not(each_pool):
    pool = each_pool
    for has_ended in (False, True):
        jobs = [pool.submit(same, each) for each in (None, 2, [3], bytes(LARGE))]
        jobs.append(pool.command("echo out; echo err >&2"))
        for job in jobs * has_ended:
            job.wait()
        none, two, three, large, command = jobs
        found = pool.submit(dict, a=[none, (two,)], b={"c": Box(three)}, d=three, e=large).result()
        assert found == {"a": [None, (2,)], "b": {"c": Box([3])}, "d": [3], "e": bytes(LARGE)}
        done = pool.submit(vars, command).result()
        assert (done["stdout"], done["stderr"], done["returncode"]) == (b"out\n", b"err\n", 0)
        assert list(pool.map(pow, [two, 3], [two, two], chunksize=2)) == [4, 9]


def test_a_failure_leads_to_the_first_cause(each_pool):
    job = first = each_pool.submit(int, "x")
    for _ in range(50):
        job = each_pool.submit(abs, job)
    with pytest.raises(sexton.JobError, match=r"first cause is that job 1 \(int\) raised Value"):
        job.result()
    assert (job.reason, job.exception().__cause__) == ("dependency", first.exception())
    assert each_pool.submit(abs, first).exception().__cause__ is first.exception()


def test_long_chains_and_wide_joins(pool):
    job = pool.submit(int)
    for number in range(1500):
        job = pool.submit(sum, [job, 1])
        if number % 100 == 0:
            time.sleep(0.02)  # so that some have just ended
    assert job.result() == 1500
    many = [pool.submit(os.urandom, 30_000) for _ in range(700)]  # more than one frame holds
    assert pool.submit(lambda parts: sum(map(len, parts)), many).result() == 21_000_000


def test_a_large_value_is_mapped_and_goes_with_its_last_holder(pool, temporary, here):
    def step(array):
        assert "result" in Path("/proc/self/maps").read_text()
        array[0] += 1  # which must not reach the file
        return array

    first = pool.submit(numpy.zeros, LARGE)
    gate = pool.submit(same, 0, "go")
    last = pool.submit(step, pool.submit(lambda array, _: step(array), first, gate))
    beside = pool.submit(step, first)
    assert beside.result()[0] == 1
    del first, beside
    procs.until(lambda: len(stored(temporary)) == 1)
    Path("go").touch()
    assert last.result()[0] == 2
    del last
    procs.until(lambda: gc.collect() >= 0 and stored(temporary) == [])


def test_a_class_of_the_script_reaches_a_worker_that_has_not_seen_it(here):
    stdout, _ = scripts.run("""
        class Point:
            def norm(self):
                return 5
        with sexton.Pool(1, max_tasks_per_child=1) as pool:
            print(pool.submit(lambda point: point.norm(), pool.submit(Point)).result())
    """)
    assert stdout == "5\n"


@pytest.mark.parametrize("state", [None, "state"])
def test_in_a_nested_job(here, temporary, state):
    def parent():
        pool = sexton.current_pool()
        ended = pool.submit(bytes, LARGE)
        ended.wait()
        live = pool.submit(bytes, LARGE)
        return pool.submit(lambda *parts: sum(map(len, parts)), ended, live).result()

    with sexton.Pool(1, state=state) as pool:
        assert pool.submit(parent).result() == 2 * LARGE
        procs.until(lambda: stored(temporary) == [])


def test_a_pipeline_outlives_its_client_and_its_controller(service):
    pid = service.up()
    with sexton.connect() as pool:
        small, large = pool.submit(abs, -1), pool.submit(bytes, LARGE)
        large.wait()
        gate = pool.submit(partial(same, 2), "go")
        last = pool.submit(
            lambda a, b, c: a + len(b) + c + len(os.listdir("mended")), small, large, gate
        )
        assert last.id == 4 and service.json("forget --all") == {"forgotten": 0, "kept": 4}
        state_dirs.kill(pid)
        Path("go").touch()
        service.up("")
        assert isinstance(last.exception(), FileNotFoundError)
        os.mkdir("mended")
        assert pool.job(*service.ids("retry 4")).result() == LARGE + 3
        service.ok("forget 2")
        with pytest.raises(sexton.JobError, match=r"refused.* job 2"):
            pool.submit(len, large).result()


def test_on_other_nodes_a_job_goes_to_its_value(service):
    def size_and_node(data):
        return len(data), os.environ["SEXTON_NODE"]

    service.up(f"-j1 --name here {LISTEN}")
    with sexton.connect() as pool:
        join(service, pool, ["a", "b"])
        made = pool.options(node="b").submit(bytes, LARGE)
        assert pool.submit(size_and_node, made).result() == (LARGE, "b")
        assert pool.options(node="a").submit(size_and_node, made).result() == (LARGE, "a")
        os.unlink(service.state / "blobs" / stored(service.state / "blobs")[0])
        assert pool.submit(size_and_node, made).result() == (LARGE, "b")  # from its own copy


def test_the_audit_finds_a_value_that_is_gone(pool, temporary, here):
    large = pool.submit(bytes, LARGE)
    waiting = pool.submit(max, large, pool.submit(same, b"", "go"))
    assert (large.wait(), waiting.id, pool.audit()) == ("done", 3, [])
    next(Path(temporary).rglob("*.result")).unlink()
    procs.until(lambda: [(e["kind"], e["job"]) for e in pool.audit()] == [("missing_value", 3)])
    Path("go").touch()
    assert "removed" in str(waiting.exception())


def test_what_is_refused(pool):
    with sexton.Pool(1) as other, pytest.raises(ValueError, match=r"\(abs\), which is of another"):
        other.submit(len, [pool.submit(abs, 1)])
    job = pool.submit(signal.pause)
    assert "only as an argument" in str(pool.submit(lambda: job).exception())
    later = pool.submit(abs, job)
    job.cancel()
    assert "was cancelled" in str(later.exception())


def test_many_copies_of_one_array_point_to_share(pool):
    array = numpy.zeros(1 << 20)
    with pytest.warns(RuntimeWarning, match="pool.share") as caught:
        assert [pool.submit(len, array) for _ in range(12)][-1].result() == 1 << 20
    assert [each.filename for each in caught] == [__file__]
