"""joblib, scikit-learn, asyncio and Jupyter drive a pool, and the examples run."""

import asyncio
import importlib
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import cli, procs, state_dirs

EXAMPLES = {
    "compress.py": "is gone",
    "inference.py": "of the labels are right",
    "pipeline.py": "a variance of 0.50",
    "tuning.py": "of 12 trials were pruned",
    "merge_sort.py": "sorted: True",
    "search.py": "4 searches were stopped",
    "word_counts.py": "counts/os.py.txt",
}


@pytest.fixture
def joblib():
    importlib.import_module("sexton.joblib")
    return importlib.import_module("joblib")


def test_a_grid_search_gives_what_it_gives_serially(joblib):
    from sklearn.datasets import load_iris
    from sklearn.model_selection import GridSearchCV
    from sklearn.svm import SVC

    def score(model, x, y):
        return {"accuracy": model.score(x, y), "in_job": "SEXTON_JOB" in os.environ}

    def search(n_jobs):
        grid = GridSearchCV(SVC(), {"C": [0.01, 1, 100]}, scoring=score, refit=False, n_jobs=n_jobs)
        return grid.fit(*load_iris(return_X_y=True)).cv_results_

    with joblib.parallel_config(backend="sexton"):
        found = search(2)
    assert list(found["mean_test_accuracy"]) == list(search(1)["mean_test_accuracy"])
    assert found["mean_test_in_job"].all()
    assert procs.below() == []


def test_a_failure_in_joblib_stops_the_rest_and_spares_a_given_pool(joblib, pool):
    calls = [joblib.delayed(time.sleep)(600), joblib.delayed(int)("x")]
    for given in ({}, {"pool": pool}):
        with joblib.parallel_config(backend="sexton", n_jobs=2, **given):
            with pytest.raises(ValueError, match="invalid literal"):
                joblib.Parallel()(calls)
            lazy = joblib.Parallel(return_as="generator")(joblib.delayed(abs)(-n) for n in range(9))
            assert list(lazy) == list(range(9))
    procs.until(lambda: not pool.jobs())


def test_a_job_can_be_awaited_and_a_cancelled_task_cancels_it(pool):
    async def main():
        assert await asyncio.gather(*(pool.submit(abs, -n) for n in range(3))) == [0, 1, 2]
        with pytest.raises(ValueError):
            await pool.submit(int, "x")
        job = pool.command("sleep 600")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(job, 0.1)
        return job

    assert asyncio.run(main()).wait() == "cancelled"


def test_a_notebook_is_interrupted_and_restarted_and_leaves_nothing(tmp_path, temporary):
    script = """
from support import procs, cli
from jupyter_client import KernelManager
manager = KernelManager(transport="ipc", ip="kernel", connection_file="kernel.json")
manager.start_kernel()
client = manager.client()
client.start_channels()
def run(cell):
    client.wait_for_ready(60)
    reply = client.execute_interactive(cell, timeout=60)["content"]
    assert reply["status"] == "ok", reply
for now in (False, True):
    run("import os, sexton; pool = sexton.Pool(2)")
    run("def f(x): return x + 1\\nassert pool.submit(f, 1).result() == 2")
    client.execute("job = pool.submit(os.system, 'setsid sleep 600'); job.result()")
    cli.sleepers(1)
    manager.interrupt_kernel()
    assert client.get_shell_msg(timeout=60)["content"]["ename"] == "KeyboardInterrupt"
    run("def f(x): return x + 2\\nassert await pool.submit(f, 1) == 3 and not job.done()")
    old = procs.below()
    manager.restart_kernel(now=now)
    procs.until(lambda: not any(map(procs.alive, old)))
client.stop_channels()
manager.shutdown_kernel(now=True)
"""
    path = os.pathsep.join(sys.path)
    env = os.environ | {"PYTHONPATH": path, "HOME": str(tmp_path)}
    argv = [sys.executable, "-c", script]
    subprocess.run(argv, cwd=tmp_path, env=env, check=True, preexec_fn=cli.reset_signals)
    procs.until(lambda: not procs.below() and not os.listdir(temporary))


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[2].glob("examples/*.py")), ids=lambda path: path.name
)
def test_an_example_runs(path, tmp_path):
    done = subprocess.run([sys.executable, path], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert EXAMPLES[path.name] in done.stdout


def test_the_tuning_example_resumes_after_sigkill(here):
    argv = [sys.executable, Path(__file__).parents[2] / "examples/tuning.py"]
    with subprocess.Popen(argv) as first:
        procs.until(lambda: len(state_dirs.lines("trained.txt")) >= 6, 60)
        first.kill()
    printed = subprocess.check_output(argv, text=True)
    trained = state_dirs.lines("trained.txt")
    assert not printed.startswith("0 of") and len(set(trained)) == 12 and len(trained) <= 13
