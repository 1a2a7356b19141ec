"""Importing this makes sexton's backend the one that joblib calls "loky", its default.

It is also the pytest plugin for joblib's tests: it picks those that concern a default backend, and
records how each ended and whether it ran a batch on sexton.
"""

import json
import os

import joblib._parallel_backends
import joblib.parallel

import sexton.joblib
from sexton.joblib.batches import Batches

Backend = sexton.joblib._Backend
Backend.default_n_jobs = 1  # as loky's; ours is released as -1
joblib.parallel.BACKENDS["loky"] = joblib._parallel_backends.LokyBackend = Backend
del joblib.parallel.BACKENDS["sexton"]  # or tests for every backend would run twice

_outcomes = {}
_batches = []


def pytest_configure():
    # The tests count on workers that outlive a `Parallel`, so all run as if inside one block.
    pools = sexton.joblib.backend.Pools()
    pools.hold()
    sexton.joblib.backend.Pools = lambda: pools
    submit = Batches.submit
    Batches.submit = lambda *args: _batches.append(None) or submit(*args)


def _is_about_ours(params):
    named = [value for name, value in params.items() if "backend" in name]
    return "factory" not in params and (not named or "loky" in named)  # one of joblib's executors


def _is_a_repeat(params):
    """Many tests are run again with each `n_jobs`, and with the older name of `parallel_config`."""
    context = params.get("context", joblib.parallel_config)
    return params.get("n_jobs", 2) != 2 or context is not joblib.parallel_config


def pytest_collection_modifyitems(items):
    by_test = {}
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        if _is_about_ours(params):
            by_test.setdefault(item.function, []).append((item, _is_a_repeat(params)))
    items.clear()
    for cases in by_test.values():
        firsts = [item for item, is_a_repeat in cases if not is_a_repeat]
        items += firsts if firsts and "ALL_JOBLIB_TESTS" not in os.environ else dict(cases)


def pytest_runtest_logreport(report):
    if report.when == "call" or report.failed:
        name = report.nodeid.partition("::")[2]
        _outcomes[name] = {"failed": report.failed, "batches": len(_batches)}
        _batches.clear()


def pytest_sessionfinish():
    with open(os.environ["OUTCOMES"], "w") as file:
        json.dump(_outcomes, file)
