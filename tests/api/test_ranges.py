"""Short like calls travel as ranges, and each is still a job of its own."""

import ctypes
import os
import signal
import subprocess
import sys
import time
import types
from concurrent.futures import CancelledError

import cloudpickle
import pytest
from api.test_clean_state import IMPORTS, LOOK, MISCHIEF
from support import procs

import sexton

COUNT = 3000
ODD = 1700  # the place of the item that does something else


def mapped(pool, function, items):
    return list(pool.map(function, items, return_exceptions=True))


def burst(pool, function, items):
    jobs = [pool.submit(function, item) for item in items]
    return [job.exception() or job.result() for job in jobs]


@pytest.fixture(params=[mapped, burst])
def each(request):
    return request.param


def plain(source):
    """A function that refers to nothing but modules, so that workers need not load it again."""
    names = {"__name__": "__main__"}
    exec(IMPORTS + source, names)
    return names["f"]


def ids(service, line):
    return [job["id"] for job in service.json(line)]


def with_odd_item(statement):
    return plain(f"def f(n):\n    if n == {ODD}:\n        {statement}\n    return n")


def test_short_calls_do_run_as_ranges(single, each):
    in_range = plain("def f(n): return sys._getframe(1).f_code.co_name == '_run_quickly'")
    assert sum(each(single, in_range, range(COUNT))) > COUNT // 10


def test_each_item_has_its_own_id_and_they_run_in_order(single, each):
    seen = each(single, plain("def f(n): return os.environ['SEXTON_JOB']"), range(COUNT))
    assert seen == [str(number) for number in range(1, COUNT + 1)]
    times = each(single, plain("def f(n): return time.monotonic_ns()"), range(COUNT))
    assert times == sorted(times)


def test_native_code_sees_the_id_too(single):
    def own_id(_):
        getenv = ctypes.CDLL(None).getenv
        getenv.restype = ctypes.c_char_p
        return int(getenv(b"SEXTON_JOB"))

    assert mapped(single, own_id, range(COUNT)) == list(range(1, COUNT + 1))


@pytest.mark.parametrize(
    ("statement", "kind"),
    [
        ("raise KeyError(n)", KeyError),
        ("os._exit(3)", sexton.JobCrashed),
        ("os.kill(os.getpid(), 9)", sexton.JobCrashed),
        ("os.kill(os.getppid(), 9); time.sleep(60)", sexton.JobLost),
        ("time.sleep(60)", sexton.JobTimeout),
        ("return threading.Lock()", sexton.JobError),
    ],
)
def test_an_item_that_fails_is_alone_to_blame(pool, each, statement, kind):
    results = each(pool.options(timeout=1.5), with_odd_item(statement), range(COUNT))
    assert isinstance(results.pop(ODD), kind)
    assert results == [n for n in range(COUNT) if n != ODD]


def test_a_crash_shows_its_item_and_its_stack(pool):
    with pytest.raises(sexton.JobCrashed, match=f"job {ODD + 1} .*in f at") as caught:
        list(pool.map(with_odd_item("os.abort()"), range(COUNT)))
    assert caught.value.__notes__ == [f"In item {ODD} of the map: f({ODD})"]


def test_no_item_runs_twice_among_crashes(pool, tmp_path):
    log = tmp_path / "log"
    source = f"""def f(n):
        if not hasattr(os, "log"):
            os.log = os.open({str(log)!r}, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.write(os.log, b"%d\\n" % n)
        return n if n % 701 != 700 else os._exit(1)"""
    results = mapped(pool, plain(source), range(COUNT))
    assert sorted(map(int, log.read_text().split())) == list(range(COUNT))
    assert [n for n in range(COUNT) if results[n] != n] == list(range(700, COUNT, 701))


def test_an_item_with_retries_runs_again_alone(pool):
    flaky = with_odd_item("os.environ['SEXTON_ATTEMPT'] == '2' or os._exit(1)")
    assert mapped(pool.options(retries=1), flaky, range(COUNT)) == list(range(COUNT))


@pytest.mark.parametrize("ordered", [True, False])
def test_a_long_item_holds_up_no_other(pool, ordered):
    results = pool.map(with_odd_item("time.sleep(600)"), range(COUNT), ordered=ordered)
    before = sorted(next(results) for _ in range(ODD if ordered else COUNT - 1))
    assert before == [n for n in range(ODD if ordered else COUNT) if n != ODD]
    procs.until(lambda: [job.state for job in pool.jobs()] == ["running"])
    assert pool.job(ODD + 1).cancel()
    with pytest.raises(CancelledError):
        next(results)


def test_a_timeout_of_the_map_names_the_job_that_it_waits_for(single):
    single.submit(time.sleep, 600)
    with pytest.raises(TimeoutError, match=r"job 2 \(abs\) is still queued"):
        next(single.map(abs, range(COUNT), timeout=1))


def test_a_queued_item_can_be_cancelled_and_another_waited_for(single):
    first = single.submit(time.sleep, 600)
    results = single.map(abs, range(COUNT), return_exceptions=True)
    later = single.options(after=first.id + COUNT).submit(abs, -1)
    assert later.id and single.job(first.id + 1 + ODD).cancel() and first.kill()
    results = list(results)
    assert isinstance(results.pop(ODD), CancelledError)
    assert (results, later.result()) == ([n for n in range(COUNT) if n != ODD], 1)


def test_each_cancelled_item_gets_its_own_note(single):
    single.submit(time.sleep, 600).id  # noqa: B018
    results = single.map(abs, range(1000), return_exceptions=True)
    single.close()
    notes = [error.__notes__ for error in results]
    assert notes == [[f"In item {n} of the map: abs({n})"] for n in range(1000)]


def test_leaving_the_loop_cancels_the_rest(service):
    service.up()
    with sexton.connect() as pool:
        nap = plain("def f(n): return n > 5000 and time.sleep(0.05)")
        for _ in pool.options(group="left").map(nap, range(50_000)):
            break
    counts = service.counts("left")
    assert counts.keys() == {"done", "cancelled"} and counts["cancelled"] > 44_000
    assert sum(counts.values()) == 50_000 and service.json("audit") == []


def test_an_item_that_leaves_a_process_ends_with_it(containment, pool):
    leaving = with_odd_item("return os.posix_spawnp('sleep', ['sleep', '600'], {})")
    items = range(ODD - 50, ODD + 50) if containment == "group" else range(COUNT)
    results = pool.map(leaving, items)
    assert [next(results) for _ in range(items[0], ODD)] == list(range(items[0], ODD))
    next(results)
    assert not procs.running("sleep 600")
    assert list(results) == list(range(ODD + 1, items.stop))


@pytest.mark.parametrize("source", MISCHIEF)
def test_what_a_quick_item_does_to_its_process_ends_with_it(single, source):
    look = f"def f(n):\n    if n % 100 == 50:\n        {source}\n"
    look += f"    if n % 100 in (49, 51):\n        return {LOOK}"
    first, *rest = filter(None, mapped(single, plain(look), range(500)))
    assert rest == [first] * 9


def test_each_item_finds_its_scratch_directory_empty(single):
    source = """def f(n):
        if n % 100 == 50:
            os.mkdir(os.environ["SEXTON_SCRATCH"] + "/left")
        return n % 100 == 51 and os.listdir(os.environ["SEXTON_SCRATCH"])"""
    assert not any(mapped(single, plain(source), range(COUNT)))


@pytest.mark.parametrize("value", ["'x' * 20_000", "bytes(1 << 20)", "{'a': [n, (2.5, None)]}"])
def test_results_of_any_size_arrive(pool, value):
    function = plain(f"def f(n): return {value} if n % 50 > 40 else n")
    assert mapped(pool, function, range(500)) == list(map(function, range(500)))


def test_a_result_that_cannot_be_unpickled_fails_alone(pool):
    odd = with_odd_item("return type('T', (), {'__reduce__': lambda _: (int, ('x',))})()")
    results = mapped(pool, odd, range(COUNT))
    assert "could not be unpickled" in str(results.pop(ODD))
    assert results == [n for n in range(COUNT) if n != ODD]


def test_items_of_all_kinds_keep_their_order(pool):
    items = [1, "a", (2, [3]), "x" * 5000, range(3), b"", 1j, 10**5000, None, {1}] * 100
    assert mapped(pool, plain("def f(n): return n"), items) == items
    pairs = iter(range(2000))
    assert list(pool.map(divmod, pairs, pairs)) == [(0, n) for n in range(0, 2000, 2)]


def test_an_item_gets_the_helpers_and_globals_of_its_map(single):
    names = {"__name__": "__main__"}
    exec(
        "from math import sqrt\nK = (1,)\ndef g(n): return sqrt(n) * K[0]\nf = lambda n: g(n)",
        names,
    )
    for source, expected in [("", 3), ("K = (2,)", 6), ("def g(n): return -n", -9)]:
        exec(source, names)
        assert mapped(single, names["f"], [9] * 1000) == [expected] * 1000


def test_an_item_may_submit_jobs(single):
    parent = with_odd_item("return sexton.current_pool().submit(abs, -n).result()")
    assert mapped(single, parent, range(COUNT)) == list(range(COUNT))


def test_a_call_in_a_burst_may_report(pool):
    function = with_odd_item("sexton.report('half')")
    jobs = [pool.submit(function, n) for n in range(COUNT)]
    assert [(job.result(), job.progress) for job in jobs if job.wait() and job.progress] == [
        (ODD, "half")
    ]
    assert all(job.attempts == 1 and job.node and job.wall_time for job in jobs)


def test_a_service_keeps_each_item_as_a_job(service):
    service.up()
    odd = "print('odd'); open(os.environ['SEXTON_RESULT'], 'w').write('a=1')"
    with sexton.connect() as pool:
        assert mapped(pool.options(group="g"), with_odd_item(odd), range(COUNT))
        assert [job.result() for job in pool.jobs(group="g")] == list(range(COUNT))
    jobs = service.json("list --group g")
    assert [(job["id"], job["state"], job["params"]) for job in jobs] == [
        (n + 1, "done", {"1": str(n)}) for n in range(COUNT)
    ]
    assert {job["id"]: job["results"] for job in jobs if job["results"]} == {ODD + 1: {"a": 1}}
    assert [service.ok(f"logs {ODD + n}") for n in range(3)] == ["", "odd\n", ""]
    assert ids(service, "list --where 1=2222") == [2223]
    events = service.events()
    assert [each["seq"] for each in events] == list(range(1, len(events) + 1))
    for job in (900, 2500):
        story = service.events(job)
        assert story == [each for each in events if each.get("job") == job]
        assert [each["type"] for each in story[-5:]] == [
            "grant",
            "start",
            "finish",
            "done",
            "release",
        ]
        assert story[-3]["wall_time"] == jobs[job - 1]["wall_time"]
        assert service.job(job)["ended"] == story[-2]["time"]
    assert service.json("audit") == []


def test_an_item_of_a_range_can_be_retried_and_forgotten(service):
    service.up()
    with sexton.connect() as pool:
        assert mapped(pool.options(group="g"), abs, range(COUNT))
        before = service.events()
        (again,) = service.json("retry 900")
        assert (again, pool.job(again).result()) == (COUNT + 1, 899)
    service.ok("forget 2000-2100")
    forgotten = {*range(2000, 2101)}
    kept = [each for each in before if each.get("job") not in forgotten]
    assert service.events()[: len(kept)] == kept
    service.ok("down")
    left = [again if n == 900 else n for n in range(1, COUNT + 1) if n not in forgotten]
    assert ids(service, "list --group g") == left
    service.up()
    assert (service.counts("g"), service.json("audit")) == ({"done": len(left)}, [])
    service.ok("forget --all")
    assert [each for each in service.events() if "job" in each] == []


def test_queued_items_are_listed_and_cancelled_by_their_params(service):
    service.up("-j0")
    script = f"import sexton; sexton.connect().options(group='g').map(abs, range({COUNT}))"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
    assert service.job(900)["params"] == {"1": "899"}
    assert ids(service, f"cancel --group g --where 1={ODD}") == [ODD + 1]
    service.ok("down")
    assert service.counts("g") == {"queued": COUNT - 1, "cancelled": 1}
    service.up()
    service.ok(f"wait {COUNT}")
    with sexton.connect() as pool:
        assert pool.job(COUNT).result() == COUNT - 1


@pytest.mark.parametrize("victim", ["controller", "agent"])
def test_no_item_runs_twice_or_hangs_after_a_kill(service, tmp_path, each, victim):
    pool = sexton.Pool(2, state=service.state)
    assert pool.submit(abs, -1).result() == 1
    status, log = service.json("status"), tmp_path / "log"
    pid = status["controller"]["pid"] if victim == "controller" else pool.nodes()[0]["pid"]
    source = f"""def f(n):
        if not hasattr(os, "log"):
            os.log = os.open({str(log)!r}, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.write(os.log, b"%d\\n" % n)
        if n == {ODD}:
            os.kill({pid}, {signal.SIGKILL})
        return n"""
    with pool:
        results = each(pool, plain(source), range(10_000))
        assert pool.audit() == []
    ran = list(map(int, log.read_text().split()))
    lost = {n for n, result in enumerate(results) if result != n}
    assert all(isinstance(results[n], sexton.JobLost) for n in lost)
    assert len(ran) == len(set(ran)) and set(ran) | lost == set(range(10_000))
    assert victim == "agent" or not lost


def test_the_functions_that_a_worker_watches_act_as_before(single):
    class Closer:
        close = os.close

    def use():
        Closer().close(os.dup(0))
        return os.umask, signal.alarm(0)

    assert single.submit(use).result() == (os.umask, 0)


def test_a_map_whose_results_nobody_takes_still_runs(tmp_path):
    script = f"""import os, sexton
pool = sexton.Pool(2)
pool.map(os.mkdir, [f"{tmp_path}/d{{n}}" for n in range(1500)])"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
    assert len(list(tmp_path.glob("d*"))) == 1500


def test_a_module_that_is_registered_to_travel_by_value_does_so_from_then_on(single, monkeypatch):
    module = types.ModuleType("only_here")
    exec("def f(n): return n", vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    single.submit(module.f, 1).exception()
    cloudpickle.register_pickle_by_value(module)
    try:
        assert single.submit(module.f, 1).result() == 1
    finally:
        cloudpickle.unregister_pickle_by_value(module)
