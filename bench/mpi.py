"""MPI on the test cluster. `mpi.py WORK RUNNER` prints its figures, as JSON."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from peers import timed

import sexton

CLUSTER = Path(__file__).parents[1] / "tests/bin/with-slurm"
JOBS = 200
PROGRAM = """
#include <mpi.h>
int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Barrier(MPI_COMM_WORLD);
    return MPI_Finalize();
}
"""
MPIRUN = ["mpirun.mpich", "./barrier"]


def jobs(runner):
    """One rank on each of two nodes, start included. Both may use all three nodes."""

    def with_sexton():
        pilot = "--pilot slurm --pilot-nodes 3 --pilot-cpus 2 --nodes 2 --launch once"
        words = ["-m", "sexton", "run", *pilot.split(), "--range", f"1-{JOBS}", "--", *MPIRUN, "{}"]
        subprocess.run([sys.executable, *words], check=True)

    def with_sbatch():
        script = f"{' '.join(MPIRUN)} && echo >>done"
        for _ in range(JOBS):
            flags = ["-Q", "-N2", "--ntasks-per-node=1", "-o/dev/null", "--wrap", script]
            subprocess.run(["sbatch", *flags], check=True)
        while subprocess.check_output(["squeue", "-h"]):
            time.sleep(0.2)
        assert Path("done").stat().st_size == JOBS

    return {"rate": JOBS / timed(with_sexton if runner == "sexton" else with_sbatch)}


def launch(runner):
    """The peer's launcher starts the second node's daemon at once, with no other step."""
    if runner != "sexton":
        Path("direct").write_text('#!/bin/sh\nshift 2; eval "exec $*"\n')
        Path("direct").chmod(0o755)
        flags = ["-launcher", "ssh", "-launcher-exec", "./direct", "-hosts", "head,node2"]
        argv = [MPIRUN[0], *flags, "-n", "2", *MPIRUN[1:]]
        times = [timed(lambda: subprocess.run(argv, check=True)) for _ in range(20)]
        return {"time": statistics.median(times)}
    with sexton.Pool(0) as pool:
        pool.add_pilot("slurm", nodes=2)
        once = pool.options(nodes=2, launch="once")
        times = [timed(lambda: once.command(MPIRUN).result()) for _ in range(20)]
    return {"time": statistics.median(times)}


if __name__ == "__main__":
    if sys.argv[-1] != "inside":
        os.execv(
            CLUSTER, [CLUSTER, sys.executable, os.path.abspath(__file__), *sys.argv[1:], "inside"]
        )
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        Path("barrier.c").write_text(PROGRAM)
        subprocess.run(["mpicc.mpich", "-o", "barrier", "barrier.c"], check=True)
        print(json.dumps(globals()[sys.argv[1]](sys.argv[2])))
