"""Pilots against the engines' own ways to run small tasks. `make bench-pilots` runs it.

It uses the throwaway cluster of tests/bin/with-slurm, and starts Ray only under tests/bin/offline.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import sexton

sys.path += [str(Path(__file__).parents[1] / each) for each in ("tests", "tests/pilots")]
import clusters

ROUNDS = 3
COMMANDS, ARRAY_TASKS, CALLS = 1000, 100, 5000


def rate(count, work):
    began = time.perf_counter()
    work()
    return count / (time.perf_counter() - began)


def commands_through_a_pilot():
    run = [sys.executable, "-m", "sexton", "run", "--range", f"1-{COMMANDS}"]
    run += ["--pilot=slurm", "--pilot-nodes=3", "--pilot-cpus=2", "--", "/bin/true", "{}"]
    return rate(COMMANDS, lambda: subprocess.run(run, check=True, capture_output=True))


def commands_as_an_array():
    def work():
        array = ["sbatch", f"--array=1-{ARRAY_TASKS}", "--output=/dev/null", "--wrap=/bin/true"]
        subprocess.run(array, check=True, capture_output=True)
        while clusters.queue():  # `sbatch --wait` looks too rarely to be fair
            time.sleep(0.1)

    return rate(ARRAY_TASKS, work)


def calls_through_a_pilot():
    with sexton.Pool(0) as pool:
        pool.add_pilot("ray", nodes=2, cpus=2, address=clusters.RAY_ADDRESS)

        def work():
            for job in [pool.submit(int) for _ in range(CALLS)]:
                job.result()

        work()
        return rate(CALLS, work)


def calls_as_ray_tasks():
    import ray

    with ray.init(clusters.RAY_ADDRESS, logging_level="ERROR"):
        task = ray.remote(lambda: 0)

        def work():
            ray.get([task.remote() for _ in range(CALLS)])

        work()
        return rate(CALLS, work)


def compare(title, ours, peer, theirs, target):
    runs = list(zip(*((ours(), theirs()) for _ in range(ROUNDS)), strict=True))
    print(f"\n{title} (/s)")
    for runner, each in zip(("sexton", peer), runs, strict=True):
        print(
            f"  {runner:22}{statistics.median(each):9,.1f}   {min(each):,.1f} to {max(each):,.1f}"
        )
    ratio = statistics.median(runs[0]) / statistics.median(runs[1])
    verdict = "met" if ratio >= target else "MISSED"
    print(f"  sexton is {ratio:.1f}x; target at least {target}x: {verdict}", flush=True)


if __name__ == "__main__":
    if not clusters.HAS_SLURM:
        print("The pilots' benchmarks are left out: they need root and tests/bin/with-slurm.")
        sys.exit()
    print(f"Pilots, on {os.cpu_count()} CPUs, medians of {ROUNDS} runs")
    with tempfile.TemporaryDirectory(prefix="ray") as home:
        os.environ["HOME"] = home
        title = f"{COMMANDS:,} /bin/true on Slurm, start included"
        compare(title, commands_through_a_pilot, "job array", commands_as_an_array, 20)
        with clusters.ray_cluster(home, []) as env:
            os.environ.update(env)
            title = f"{CALLS:,} no-op calls on Ray, warm"
            compare(title, calls_through_a_pilot, "Ray tasks", calls_as_ray_tasks, 5)
