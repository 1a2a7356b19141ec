"""Runs sexton and its peers in turn, and prints medians, spread and ratios as a Markdown table.

A peer that cannot run here is no error; its cell says so.
"""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import plot
from cases import GROUPS
from peers import RELEASED

RELEASED_COMMIT = "5138886"


@cache
def released_source():
    """A directory that holds the last release's `src`, for as long as this program runs."""
    directory = tempfile.TemporaryDirectory()
    archive = ["git", "-C", Path(__file__).parents[1], "archive", RELEASED_COMMIT, "src"]
    source = subprocess.run(archive, stdout=subprocess.PIPE, check=True).stdout
    subprocess.run(["tar", "-x", "-C", directory.name], input=source, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", directory.name], check=True)
    return directory


def measure(work, runner):
    module, function = work.split(".")
    env = dict(os.environ)
    if runner == RELEASED:
        runner, env["PYTHONPATH"] = "sexton", f"{released_source().name}/src"
    argv = [sys.executable, Path(__file__).with_name(f"{module}.py"), function, runner]
    done = subprocess.run(argv, capture_output=True, text=True, env=env)
    if done.returncode:
        print(f"{work} failed for {runner}: {done.stderr[-500:]}", file=sys.stderr)
    return None if done.returncode else json.loads(done.stdout.splitlines()[-1])


def measure_all(cases, rounds):
    runs = {(case.work, who): [] for case in cases for who in [case.ours, *case.peers]}
    for work in dict.fromkeys(work for work, _ in runs):
        print(f"measuring {work}", file=sys.stderr)
        for key in [key for key in runs if key[0] == work] * rounds:
            runs[key] += filter(None, [measure(*key)])
    return runs


def show(figure):
    return f"{figure:,.0f}" if figure >= 100 else f"{figure:.3g}"


def spread(name, figures):
    if not figures:
        return f"{name}: did not run"
    ends = f" ({show(min(figures))} to {show(max(figures))})" if len(set(figures)) > 1 else ""
    return f"{name}: {show(statistics.median(figures))}{ends}"


def report(case, runs, bars):
    ours = [run[case.figure] for run in runs[case.work, case.ours]]
    cells = [f"{case.title} ({case.unit})", spread(case.ours, ours)]
    if not case.peers:
        print(f"| {' | '.join(cells)} | | |")
    for peer in case.peers:
        theirs = [run[case.figure] for run in runs[case.work, peer]]
        ratio = ""
        if ours and theirs and statistics.median(theirs) > 0:
            factor = statistics.median(ours) / statistics.median(theirs)
            ratio = f"{factor:.3g}x"
            is_plotted = peer != RELEASED and case.unit not in ("%", "µs")
            if case.ours in ("sexton", "journalled") and is_plotted:
                bars.append(
                    (f"{case.title}: {peer}", factor if case.more_is_better else 1 / factor)
                )
        print(f"| {' | '.join([*cells, spread(peer, theirs), ratio])} |", flush=True)
        cells = ["", ""]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help=f"groups ({', '.join(GROUPS)}), or as pools.calls")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", type=Path, help="an SVG file to write")
    given, bars = parser.parse_args(), []
    print(f"Python {platform.python_version()}, {os.cpu_count()} CPUs, {given.rounds} rounds")
    for group, cases in GROUPS.items():
        if cases := [c for c in cases if not given.only or {group, c.work} & {*given.only}]:
            runs = measure_all(cases, given.rounds)
            print("\n| Work | Ours | Compared with | Ratio |\n|---|---|---|---|")
            for case in cases:
                report(case, runs, bars)
    if given.plot:
        given.plot.write_text(plot.draw(bars))
