"""Runs sexton and its peers in turn, and prints medians, spread and ratios.

`run.py [CASE...]` runs some cases, or all. A missed target is printed, and is no error.
"""

import os
import platform
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROUNDS = 5
PPE = "ProcessPoolExecutor"


class Case(NamedTuple):
    title: str
    unit: str
    more_is_better: bool
    targets: dict[str, float | None]  # for each peer, a bound on sexton's figure over the peer's


CASES = {
    "calls": Case("20,000 no-op calls, each by submit", "/s", True, {PPE: 1.5}),
    "commands": Case("2,000 /bin/true, start included", "/s", True, {"xargs": 0.7}),
    "start": Case("Import, start, first result, shutdown", "s", False, {"loky": 1.25, PPE: None}),
    "memory": Case("Idle memory, PSS of all processes", "MiB", False, {"loky": 1.25, PPE: None}),
    "array": Case("A 100 MB array there and back", "s", False, {PPE: 1 / 3}),
    "fresh": Case("Calls that use numpy, each in a new process", "/s", True, {PPE: 10}),
    "shared": Case("1,000 calls on one shared 50 MB array", "s", False, {}),
}


def measure(case, runner):
    argv = [sys.executable, Path(__file__).with_name("work.py"), case, runner]
    return float(subprocess.run(argv, stdout=subprocess.PIPE, check=True).stdout.split()[-1])


def show(figure):
    return f"{figure:,.0f}" if figure >= 100 else f"{figure:.3g}"


def compare(name, case):
    figures = {runner: [] for runner in ["sexton", *case.targets]}
    for _ in range(ROUNDS):
        for runner, runs in figures.items():
            runs.append(measure(name, runner))
    print(f"\n{case.title} ({case.unit})")
    ours = statistics.median(figures["sexton"])
    for runner, runs in figures.items():
        median = statistics.median(runs)
        line = f"  {runner:22}{show(median):>9}   {f'{show(min(runs))} to {show(max(runs))}':20}"
        if runner != "sexton":
            line += f"sexton is {ours / median:.2f}x"
        if target := case.targets.get(runner):
            met = ours / median >= target if case.more_is_better else ours / median <= target
            bound = "at least" if case.more_is_better else "at most"
            line += f"; target {bound} {target:.3g}x: {'met' if met else 'MISSED'}"
        print(line.rstrip(), flush=True)


if __name__ == "__main__":
    print(f"Python {platform.python_version()}, {os.cpu_count()} CPUs, medians of {ROUNDS} runs")
    for name in sys.argv[1:] or CASES:
        compare(name, CASES[name])
