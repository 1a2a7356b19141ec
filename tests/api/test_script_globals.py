"""What ProcessPoolExecutor cannot be asked about a script's globals: resets, refusals, warnings."""

from pathlib import Path

import pytest
from support.scripts import quietly, run, write

pytestmark = pytest.mark.usefixtures("here")

CACHES = {
    "global": """
model = None
def load():
    global model
    model = model or fetch()
    return model""",
    "dict": "cache = {}\ndef load(): return cache.get(0) or cache.setdefault(0, fetch())",
    "lru_cache": "@functools.cache\ndef load(): return fetch()",
    "default": "def load(cache=[]): return (cache or cache.append(fetch()) or cache)[0]",
    "class": """
class Model:
    one = None
def load():
    Model.one = Model.one or fetch()
    return Model.one""",
    "attribute": """
def load():
    if not hasattr(load, "one"):
        load.one = fetch()
    return load.one""",
}


@pytest.mark.parametrize("kind", CACHES)
def test_a_cache_lasts_until_anything_that_its_function_reads_changes(kind):
    quietly(f"""
        import functools, os
        PATH, OPTIONS, UNRELATED = "a", {{"depth": [1]}}, 0
        def fetch(): return PATH, OPTIONS["depth"][0], os.urandom(8)
        def other(): return UNRELATED, PATH
        exec(CELL := {CACHES[kind]!r})
        def work(): return load()
        with sexton.Pool(1) as pool:
            seen = [pool.submit(work).result()]
            def is_loaded_anew():
                now = pool.submit(work).result()
                assert now[:2] == (PATH, OPTIONS["depth"][0]) and pool.submit(work).result() == now
                seen.append(now)
                return now != seen[-2]
            UNRELATED = 1
            pool.submit(other).result()
            assert not is_loaded_anew()
            PATH = "b"
            pool.submit(other).result()
            assert is_loaded_anew()
            OPTIONS["depth"][0] = 2
            assert is_loaded_anew()
            exec(CELL)
            assert is_loaded_anew()
    """)


def test_a_reset_spares_what_the_initializer_set_and_follows_what_it_only_read():
    quietly("""
        model, SCALE, TABLE = None, 1, {"k": 1}
        class Net:
            weights = None
        def start():
            global model
            model, Net.weights = TABLE["k"], "loaded"
        def work():
            global model
            model = model or "lazily"
            return model, Net.weights, SCALE, TABLE["k"]
        with sexton.Pool(1, initializer=start) as pool:
            assert pool.submit(work).result() == (1, "loaded", 1, 1)
            SCALE, TABLE["k"] = 2, 3
            assert pool.submit(work).result() == (1, "loaded", 2, 3)
    """)


def test_a_global_that_the_client_deleted_is_gone():
    quietly("""
        X = 1
        def get(): return X
        with sexton.Pool(1) as pool:
            assert pool.submit(get).result() == 1
            del X
            assert isinstance(pool.submit(get).exception(), NameError)
    """)


def test_a_call_starts_from_the_clients_data():
    quietly("""
        rows = [1]
        def grow(): rows.append(2); return rows
        with sexton.Pool(1) as pool:
            assert [pool.submit(grow).result() for _ in "ab"] == [[1, 2], [1, 2]]
    """)


@pytest.mark.parametrize(
    "value",
    ["numpy.arange(1e6)", "bytearray(1 << 22)", "[str(n) for n in range(50_000)]"],
)
def test_a_large_global_is_stored_once_and_again_when_it_changes(value):
    quietly(f"""
        import os, numpy
        BIG = {value}
        ALIAS = [BIG]
        def first(): return BIG[0], ALIAS[0] is BIG, N
        def large(): return [each for each in os.scandir("s/blobs") if each.stat().st_size > 1e5]
        with sexton.Pool(1, state="s") as pool:
            for N in range(5):
                assert pool.submit(first).result() == (BIG[0], True, N)
                assert pool.submit(lambda n=N: len(BIG) + n).result() == len(BIG) + N
            assert len(large()) == 1, large()
            BIG[0] = 7
            assert pool.submit(first).result() == (7, True, N) and len(large()) == 2
    """)


@pytest.mark.parametrize(
    ("top", "submit", "label"),
    [
        ("rng = random.Random(1)", "pool.submit(lambda: rng.random())", "global 'rng'"),
        ("", "pool.submit(own.draw)", "own.rng"),
        ("rng = random.Random(1)", "pool.submit(random.Random.random, rng)", "their arguments"),
    ],
)
def test_copies_of_a_generator_that_draw_alike_are_reported(top, submit, label):
    write("own.py", "import random\nrng = random.Random(1)\ndef draw(): return rng.random()")
    stdout, stderr = run(f"""
        import random, own
        {top}
        with sexton.Pool(1, max_tasks_per_child=1) as pool:
            print(len({{{submit}.result() for _ in "ab"}}))
    """)
    assert stdout == "1\n" and "drew the same numbers" in stderr and label in stderr


def test_a_write_into_the_copy_of_a_mapped_argument_is_reported():
    _, stderr = run("""
        import numpy, sys
        out = numpy.memmap("out", "i8", "w+", shape=4)
        with sexton.Pool(1) as pool:
            pool.submit(numpy.sum, out).result()
            print("then", file=sys.stderr)
            pool.submit(numpy.copyto, out[1:], 1).result()
    """)
    assert stderr.startswith("then\n") and "had only a copy" in stderr


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("multiprocessing.Pipe()[0]", "Manager"),
        ("multiprocessing.get_context('fork').Value('i')", "Manager"),
        ("multiprocessing.get_context('fork').RawArray('i', 2)", "Manager"),
        ("open('out', 'w+')", "open for writing"),
        ("memoryview(bytes(8)).cast('d')", "plain bytes"),
    ],
)
def test_what_would_arrive_as_a_lookalike_is_refused_even_under_a_guard(value, words):
    stdout = quietly(f"""
        import multiprocessing
        print("top")
        thing = {value}
        def work(): return id(thing)
        if __name__ == "__main__":
            with sexton.Pool(1) as pool:
                print(pool.submit(work).exception())
                print(pool.submit(dict, a=1, b=[thing]).exception())
    """)
    top, as_global, as_argument = stdout.splitlines()
    assert top == "top" and words in as_global and "the global 'thing'" in as_global
    assert words in as_argument and "argument 'b'" in as_argument


def test_what_cannot_be_pickled_is_named_with_the_way_round():
    stdout = quietly("""
        import threading
        lock = threading.Lock()
        def helper(): return lock
        def early(): return helper()
        def late(): return made_in_guard
        with sexton.Pool(1) as pool:
            print(pool.submit(early).exception())
        if __name__ == "__main__":
            made_in_guard = threading.Lock()
            with sexton.Pool(1) as pool:
                print(pool.submit(late).exception())
    """)
    early, late = stdout.splitlines()
    assert "the global 'lock'" in early and "initializer" in early and "__main__" in early
    assert "the global 'made_in_guard'" in late and "outside the main guard" in late


def test_the_script_is_imported_only_once_a_call_needs_it():
    quietly("""
        import threading
        print("ran", file=open("tops", "a"), flush=True)
        lock, N, db = threading.Lock(), 1, None
        def connect():
            global db
            db = threading.Lock()
        def locked():
            with lock: return N
        def tops(): return len(open("tops").readlines())
        if __name__ == "__main__":
            N = 2
            with sexton.Pool(1) as pool:
                assert pool.submit(tops).result() == 1
                assert pool.submit(locked).result() == 2 and tops() == 2
                connect()
                assert "'db'" in str(pool.submit(lambda: db and 1).exception())
            with sexton.Pool(1, initializer=connect) as pool:
                assert pool.submit(lambda: db.locked()).result() is False and tops() == 2
    """)


def test_import_main_refuses_a_script_that_submits_as_it_is_imported():
    stdout = quietly("""
        with sexton.Pool(1, import_main=True) as pool:
            error = pool.submit(abs, -1).exception()
        print(error.__cause__)
    """)
    assert 'submit them under `if __name__ == "__main__":`' in stdout


def test_a_global_that_is_named_only_in_a_computed_text_is_explained():
    stdout = quietly("""
        ROWS = [1]
        with sexton.Pool(1) as pool:
            print(*pool.submit(lambda name: eval(name), "ROWS").exception().__notes__)
    """)
    assert "'ROWS'" in stdout and "import_main=True" in stdout


def test_a_resumed_run_gets_results_of_its_own_classes():
    source = """
        import dataclasses
        @dataclasses.dataclass
        class Point:
            x: int
        def make():
            print("made", file=open("calls", "a"), flush=True)
            return Point(1)
        with sexton.Pool(1, state="s") as pool:
            assert pool.options(key="k").submit(make).result() == Point(1)
    """
    quietly(source), quietly(source)
    assert Path("calls").read_text() == "made\n"
    assert quietly("print(sexton.Pool(1, state='s').job(1).result())") == "Point(x=1)\n"


def test_nested_jobs_get_the_scripts_globals_and_settings():
    quietly("""
        import decimal, threading
        decimal.getcontext().prec = 3
        lock, SCALE, handle = threading.Lock(), [2], None
        def start():
            global handle
            handle = threading.Lock()
        def child(n):
            with lock, handle: return str(decimal.Decimal(n * SCALE[0]) / 3)
        def parent(): return list(sexton.current_pool().map(child, [1, 2]))
        if __name__ == "__main__":
            with sexton.Pool(1, initializer=start) as pool:
                assert pool.submit(parent).result() == ["0.667", "1.33"]
    """)


def test_a_script_may_have_imported_what_only_poses_as_a_module():
    stdout, _ = run("""
        import sys, types
        class Library:
            __slots__ = ()
            __class__ = types.ModuleType
        sys.modules["posing"] = Library()
        print(sexton.Pool(1).submit(abs, -1).result())
    """)
    assert stdout == "1\n"
