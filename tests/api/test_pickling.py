"""Functions and values reach workers and come back, or that job alone says why not."""

import os
import pickle
import subprocess
import sys
import textwrap
import threading

import numpy
import pytest
from support import procs

import sexton


def run(source, *argv):
    """Runs a script that has imported sexton, and returns what it printed."""
    source = f"import sexton\n{textwrap.dedent(source)}"
    command = [sys.executable, *(argv or ["-c", source])]
    with procs.outwaiting_multiprocessing():
        done = subprocess.run(command, input=source, capture_output=True, text=True, timeout=60)
    assert (done.stderr, done.returncode) == ("", 0)
    return done.stdout


def test_lambdas_and_closures_are_taken_as_they_were_at_submit(pool):
    items = [1]
    first = pool.submit(lambda more: items + more, items)
    items.append(2)
    assert first.result() == [1, 1]
    assert pool.submit(lambda: lambda: items).result()() == [1, 2]


@pytest.mark.parametrize("how", ["-c", "stdin", "file"])
def test_a_script_with_no_main_guard_runs_once(how, tmp_path):
    source = textwrap.dedent("""
        print("top", flush=True)
        def factorial(n):
            return n * factorial(n - 1) if n else 1
        with sexton.Pool(2) as pool:
            print(*pool.map(factorial, [3, 4]))
    """)
    (tmp_path / "script.py").write_text(f"import sexton\n{source}")
    argv = {"-c": [], "stdin": ["-"], "file": [tmp_path / "script.py"]}[how]
    assert run(source, *argv) == "top\n6 24\n"


def test_the_newest_definition_and_globals_run():
    run("""
        pool = sexton.Pool(1)
        for n in range(3):
            exec(f"def f(): return {n}")
            assert pool.submit(f).result() == n
        def get(): return VALUE
        for VALUE in (1, 2, 1, True, 1.0, 0.0, -0.0, "a", None, [], [1], [], {}, (), (1,), 1):
            assert repr(pool.submit(get).result()) == repr(VALUE), VALUE
        VALUE = []
        for n in range(3):
            assert pool.submit(get).result() == VALUE
            VALUE.append(n)
        def outer(): return inner()
        for n in range(3):
            exec(f"def inner(): return {n}")
            assert pool.submit(outer).result() == n
        def default(n=1): return n
        assert pool.submit(default).result() == 1
        default.__defaults__ = (2,)
        assert pool.submit(default).result() == 2
    """)


def test_a_change_in_the_client_wins_over_one_in_the_worker():
    run("""
        def bump():
            global N
            N += 1
            return N - 1
        with sexton.Pool(1) as pool:
            for N in (1, 2, 1, 5):
                assert pool.submit(bump).result() == N, N
    """)


def test_globals_that_the_initializer_set_stay():
    run("""
        import threading
        number, table, filled, handler, indirect = None, {}, {"a": 1}, print, None
        def start(n):
            global number, lock, handler
            number, lock, handler = n, threading.Lock(), abs
            table["key"] = filled["b"] = n
            globals()["indirect"] = n
        def look():
            with lock:
                return number, table, filled, handler, indirect
        with sexton.Pool(1, initializer=start, initargs=(7,)) as pool:
            for _ in range(3):
                seen = pool.submit(look).result()
                assert seen == (7, {"key": 7}, {"a": 1, "b": 7}, abs, 7), seen
        assert number is None
    """)


def test_a_helper_of_the_initializer_can_be_redefined():
    run("""
        def helper(): return 1
        with sexton.Pool(1, initializer=lambda: helper()) as pool:
            assert pool.submit(lambda: helper()).result() == 1
            def helper(): return 2
            assert pool.submit(lambda: helper()).result() == 2
    """)


def test_a_cache_in_a_global_lasts_between_calls():
    run("""
        cache = {}
        def fill(key):
            cache[key] = True
            return len(cache)
        with sexton.Pool(1) as pool:
            assert [pool.submit(fill, key).result() for key in "abc"] == [1, 2, 3]
    """)


def test_classes_and_exceptions_of_a_script_come_back_as_themselves():
    run("""
        import collections, dataclasses, enum
        @dataclasses.dataclass
        class Point:
            x: int
            def scaled(self): return self.x * SCALE
            class Inner:
                def scaled(self): return SCALE
        class Colour(enum.Enum):
            RED = 1
        class Refused(Exception): pass
        Pair = collections.namedtuple("Pair", "a b")
        def refuse(): raise Refused(Point(1))
        SCALE = 1
        with sexton.Pool(1) as pool:
            for padding in (b"", bytes(1 << 20)):
                sent = [Point(2), Colour.RED, Pair(1, 2), padding]
                assert pool.submit(list, sent).result() == sent
            assert type(pool.submit(Point.Inner).result()) is Point.Inner
            error = pool.submit(refuse).exception()
            assert type(error) is Refused and error.args == (Point(1),)
            SCALE = 10
            assert Point(2).scaled() == pool.submit(Point(2).scaled).result() == 20
            assert Point.Inner().scaled() == 10
            assert dataclasses.asdict(pool.submit(Point, 3).result()) == {"x": 3}
    """)


def test_a_local_class_is_not_changed_by_its_return(pool):
    calls = []

    class Local:
        def note(self):
            calls.append(1)

    pool.submit(Local).result().note()
    assert calls == [1]


def test_a_class_made_in_a_worker_arrives_whole(pool):
    def make():
        class Made:
            def answer(self):
                return 42

        return Made()

    assert pool.submit(make).result().answer() == 42


def test_what_will_not_travel_fails_its_job_and_is_named(pool):
    class Unloadable:
        def __reduce__(self):
            return int, ("poison",)

        def __call__(self):
            pass

    def throw(make):
        raise ValueError(make())

    lock = threading.Lock()
    jobs = {
        "function could not be pickled": pool.submit(lambda: lock),
        "arguments could not be pickled": pool.submit(id, lock),
        "result could not be pickled": pool.submit(lambda: threading.Lock()),
        "exception, a ValueError, could not be pickled": pool.submit(
            throw, lambda: threading.Lock()
        ),
        "function could not be unpickled": pool.submit(Unloadable()),
        "arguments could not be unpickled": pool.submit(id, Unloadable()),
        "result could not be unpickled": pool.submit(Unloadable),
        "exception could not be unpickled": pool.submit(throw, Unloadable),
    }
    for words, job in jobs.items():
        cause = "poison" if "unpickled" in words else "lock"
        with pytest.raises(sexton.JobError, match=f"its {words}.*{cause}") as caught:
            job.result()
        assert isinstance(caught.value, pickle.PicklingError) == (cause == "lock")
        assert (job.state, job.reason) == ("failed", "exception")
    assert pool.submit(abs, -1).result() == 1


def test_an_exception_that_will_not_load_keeps_its_traceback(pool):
    class Picky(Exception):
        def __init__(self, one, two):
            super().__init__(f"{one} and {two}")

    def throw():
        raise Picky("this", "that")

    assert "Picky: this and that" in str(pool.submit(throw).exception().__cause__)


def test_an_initializer_that_will_not_pickle_is_refused():
    with pytest.raises(TypeError, match="lock"):
        sexton.Pool(1, initializer=id, initargs=(threading.Lock(),))


def test_arrays_go_there_and_back_and_are_writable(pool):
    def change(array):
        array += 1
        return array

    large = numpy.arange(2_000_000.0).reshape(1000, -1)
    for array in (large, large.T, large[::2, ::3], large[0, :5], large[:0], large.astype(">i4")):
        before = array.copy()
        result = pool.submit(change, array).result()
        result -= 1
        assert result.flags.aligned
        assert numpy.array_equal(result, before) and numpy.array_equal(array, before)


def test_bytes_of_any_size_go_there_and_back(pool):
    for size in (0, 32 << 10, (64 << 10) + 1, 10 << 20):
        data = os.urandom(size)
        sent = [data, bytearray(data), data.hex()]
        result = pool.submit(list, sent).result()
        assert result == sent and type(result[1]) is bytearray


def test_text_and_numbers_of_any_size_go_there_and_back(pool):
    # The last three would not fit a message, were they taken for small values.
    small = ["", "\udcff", "_class_setstate _function_setstate", 1j, 1 << 70, "é" * 8000]
    for value in [*small, "é" * 9_000_000, 1 << 140_000_000, ("x" * 9_000_000, b"y" * 9_000_000)]:
        assert pool.submit(lambda given: given, value).result() == value
        assert pool.submit(lambda given: (given, 1), given=value).result() == (value, 1)


def test_a_retry_gets_the_argument_unchanged(pool):
    def spoil(array):
        array += 1
        assert os.environ["SEXTON_ATTEMPT"] == "2"
        return array.max()

    assert pool.options(retries=1).submit(spoil, numpy.zeros(1 << 17)).result() == 1


def test_a_large_function_serves_a_whole_map(pool):
    table = os.urandom(1 << 20)
    assert bytes(pool.map(lambda n: table[n], range(20), buffersize=2)) == table[:20]


def test_the_proxies_of_a_manager_work():
    run("""
        import multiprocessing
        with sexton.Pool(1) as pool:
            pool.submit(abs, 0).result()
            with multiprocessing.Manager() as manager:
                seen = manager.list()
                pool.submit(seen.append, 7).result()
                assert list(seen) == [7]
    """)
