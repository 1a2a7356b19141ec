"""`cache=True` runs the same code on the same data once, from one process to the next."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from support.state_dirs import lines

import sexton
from sexton.client.digest import digest

SCRIPT = """
import dataclasses, functools, numpy, sexton
import helper
SCALE, WORDS = 2, {"a", "b", "c"}

@dataclasses.dataclass
class Model:
    size: int
    def predict(self):
        return self.size + 1

@functools.lru_cache
def cached(n):
    return n + 10

def load(names, array, model, offset=0):
    import lazy
    print("load", file=open("runs", "a"))
    return SCALE * array.sum() + helper.twice(cached(1)) + model.predict() + len(WORDS) + lazy.N

def fit(loaded, table):
    print("fit", file=open("runs", "a"))
    return loaded + len(table)

with sexton.Pool(1, state="state") as pool:
    view = pool.options(cache=True)
    loaded = view.submit(load, {"x", "y", "z"}, numpy.ones(50_000), Model(1))
    print(view.submit(fit, loaded, table=pool.share(bytes(100))).result())
"""
BOTH = ["load", "fit"]
CHANGES = [
    ("main.py", "import helper", "# moved down\n\nimport helper", []),
    ("helper.py", "unused = 1", "unused = 2", []),
    ("main.py", "loaded + len", "loaded - len", ["fit"]),
    ("main.py", "bytes(100)", "b'x' * 100", ["fit"]),
    ("main.py", "SCALE, WORDS = 2", "SCALE, WORDS = 3", BOTH),
    ("main.py", "n + 10", "n + 11", BOTH),
    ("main.py", "self.size + 1", "self.size + 2", BOTH),
    ("main.py", "numpy.ones", "numpy.zeros", BOTH),
    ("helper.py", "2 * n", "20 * n", BOTH),
    ("lazy.py", "N = 1", "N = 10", BOTH),
]


def test_only_changed_code_or_data_runs_again(here):
    def run(seed):
        Path("runs").write_text("")
        env = os.environ | {"PYTHONHASHSEED": str(seed), "PYTHONDONTWRITEBYTECODE": "1"}
        done = subprocess.run([sys.executable, "main.py"], env=env, capture_output=True)
        assert (done.returncode, done.stderr) == (0, b"")
        return lines("runs")

    Path("main.py").write_text(SCRIPT)
    Path("helper.py").write_text("unused = 1\ndef twice(n):\n    return 2 * n\n")
    Path("lazy.py").write_text("N = 1")
    assert run(0) == BOTH
    for seed, (name, old, new, expected) in enumerate(CHANGES, 1):
        Path(name).write_text(Path(name).read_text().replace(old, new))
        assert run(seed) == expected, new


def test_values_that_differ_have_digests_that_do():
    cycle = []
    cycle.append(cycle)
    values = [
        1,
        1.0,
        True,
        "1",
        b"1",
        None,
        [1],
        (1,),
        {1},
        {1: 1},
        [[1]],
        ["a", "b"],
        ["ab"],
        cycle,
    ]
    values += [lambda x: x, lambda x: -x, lambda x=1: x, int, float, "a".upper, "b".upper]
    assert len(set(map(digest, values))) == len(values)
    row = [1]
    assert digest([row, row]) == digest([[1], [1]])


def test_maps_and_commands_and_what_is_refused(here, pool):
    with pytest.raises(ValueError, match="needs a state directory"):
        pool.options(cache=True)
    with sexton.Pool(1, state="state") as journalled:
        view = journalled.options(cache=True)
        assert list(view.map(abs, [1, -2, 1])) + list(view.map(abs, [-2, 3])) == [1, 2, 1, 2, 3]
        assert len(journalled.jobs()) == 3
        assert view.command("true").id == view.command("true").id == 4
        assert view.options(env={"A": "1"}).command("true").id == 5
        assert view.options(key="second try").command("true").id == 6
        with pytest.raises(ValueError, match="cache=True or a key too"):
            view.submit(abs, journalled.submit(abs, 1))
        with pytest.raises(ValueError, match="cannot take a lock"):
            view.submit(abs, threading.Lock())
