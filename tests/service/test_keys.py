"""A key decides what is returned, and a warning says when that is plainly other work."""

import dataclasses
import datetime
import functools
import pickle
import subprocess
import sys
import warnings
from decimal import Decimal
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
from support import cli

import sexton
from sexton.client import pickle_diff


@pytest.fixture
def kept(tmp_path):
    with sexton.Pool(1, state=tmp_path / "state") as pool:
        yield pool


@pytest.fixture
def told():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: [str(each.message) for each in caught if each.category is RuntimeWarning]


def test_other_arguments_or_another_function_under_one_key(kept, told):
    view = kept.options(key="k")
    jobs = [view.submit(abs, -1), view.submit(abs, -1), view.submit(abs, -2), view.submit(str, -1)]
    assert [job.result() for job in jobs] == [1] * 4
    arguments, function = told()
    assert "the key 'k' belongs to job 1 (abs), which has other arguments" in arguments
    assert "another function" in function


def test_a_label_is_no_function_name(kept, told):
    for name in ("one", "two", None):
        kept.options(key="k", name=name).submit(abs, -1).result()
    assert told() == []


@pytest.mark.parametrize("chunksize", [1, 7])
def test_a_map_with_other_input_warns_once_for_each_pass(kept, told, chunksize):
    for start, count in [(0, 0), (0, 0), (1, 1), (2, 2)]:
        results = kept.options(key="m").map(abs, range(start, start + 50), chunksize=chunksize)
        assert (list(results), len(told())) == (list(range(50)), count)


def test_large_arguments_go_by_their_contents(kept, told):
    view, array = kept.options(key="k"), np.arange(100_000)
    for value in (array, array.copy(), kept.share(array)):
        view.submit(len, value).result()
    assert told() == []
    view.submit(len, array[::-1].copy()).result()
    assert len(told()) == 1


def test_commands(kept, told):
    for words in ("echo a", "echo a", "echo b"):
        assert kept.options(key="k").command(words).result().stdout == b"a\n"
    assert ["another command" in text for text in told()] == [True]


def test_a_filter_that_makes_it_an_error_fails_only_that_job(kept):
    view = kept.options(key="k")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        view.submit(abs, -1).result()
        with pytest.raises(RuntimeWarning, match="other arguments"):
            view.submit(abs, -2).result()
    assert view.submit(abs, -1).result() == 1


SCRIPT = """
import dataclasses, sys, sexton

@dataclasses.dataclass
class Config:
    names: set

def fit(config, names, rate):
    return rate

with sexton.Pool(1, state=sys.argv[1]) as pool:
    names = set("abcdefgh")
    print(pool.options(key="k").submit(fit, Config(names), names, rate=1).result())
    print(pool.options(key="l").submit(fit, None, names, rate=float(sys.argv[2])).result())
"""


def test_across_runs_whose_pickles_differ(tmp_path, monkeypatch):
    def run(seed, rate):
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        argv = [sys.executable, "-c", SCRIPT, tmp_path / "state", rate]
        done = subprocess.run(argv, capture_output=True, text=True, check=True)
        return done.stdout.split(), done.stderr.count("RuntimeWarning: the key")

    assert run("1", "0.1") == run("2", "0.1") == (["1", "0.1"], 0)
    assert run("3", "0.2") == (["1", "0.1"], 1)


def test_submit_says_it_once_and_run_lets_its_command_change(service, tmp_path):
    service.up("-j0")
    lines = [f"submit --key k --range 1-20 -- echo {word} {{}}" for word in "aab"]
    said = [cli.sexton(line).stderr.count(b"another command") for line in lines]
    assert said == [0, 0, 1]
    for word in "ab":
        done = cli.sexton(f"run --state {tmp_path}/run --key k -- echo {word} {{}} ::: 1")
        assert (done.stdout, b"key" in done.stderr) == (b"a 1\n", False)


def differ(one, other):
    return pickle_diff.arguments_differ(
        *(cloudpickle.dumps(((x,), {})) for x in (one, other)), None
    )


def instance(rate, cache=None):
    """Of a new class each time, as in another run."""
    made = dataclasses.make_dataclass("Config", ["rate", "_cache"])
    return made(rate, cache)


def cycle(item):
    made = [item]
    made.append(made)
    return made


@pytest.mark.parametrize(
    "make",
    [
        lambda n: {"a": [n, float("nan")], "b": {n, "x"}},
        lambda n: Path(f"data/{n}.csv"),
        lambda n: datetime.date(2020, 1, n),
        lambda n: (Decimal(n), range(n), slice(n)),
        lambda n: np.full(3, n),
        lambda n: np.full((4, 4), n)[::2, ::2],
        lambda n: np.array([n, None]),
        lambda n: functools.partial(pow, n),
        lambda n: [abs, str][n - 1],
        np.float64,
        instance,
        cycle,
    ],
)
def test_values_that_plainly_differ(make):
    assert (differ(make(1), make(1)), differ(make(1), make(2))) == (False, True)


def test_values_that_only_pickle_differently():
    text, square = "a" * 9, np.arange(4).reshape(2, 2)
    assert not differ([text, text], [text, "".join(text)])
    assert not differ({"a": 1, "b": 2.0}, {"b": 2, "a": 1})
    assert not differ({0, 8}, {8, 0})
    assert not differ(square, np.asfortranarray(square))
    assert not differ(instance(1, "cold"), instance(1, "warm"))
    by_place, by_name = pickle.dumps(((1, 2), {})), pickle.dumps(((1,), {"b": 2}))
    assert not pickle_diff.arguments_differ(by_place, by_name, None)


def test_comparing_runs_nothing(tmp_path):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    assert not differ(Touches(), 1)
    assert not (tmp_path / "touched").exists()
