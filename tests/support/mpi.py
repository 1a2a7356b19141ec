"""The three MPIs, and a program whose ranks say where they run."""

import json
import os
import sys
from glob import glob
from pathlib import Path

OPEN_MPI_5 = Path(__file__).resolve().parents[2] / ".venv-openmpi5"

# Each one's launcher and library.
KINDS = {
    "openmpi4": ("/usr/bin/mpirun.openmpi", "libmpi.so.40"),
    "openmpi5": (f"{OPEN_MPI_5}/bin/mpirun", f"{OPEN_MPI_5}/lib/libmpi.so.40"),
    "mpich": ("/usr/bin/mpirun.mpich", "libmpi.so.12"),
}

# Rank 0 prints a row for each rank. With `hang`, each then leaves a daemon, and stays. With `save`,
# they outlast SIGTERM until there is a file `saved`, and then ask to run again.
PROGRAM = """
import json, os, signal, subprocess, sys, time
from mpi4py import MPI

env = os.environ
row = {
    "node": env["SEXTON_NODE"],
    "cpus": sorted(os.sched_getaffinity(0)),
    "threads": env["OMP_NUM_THREADS"],
    "gpus": env["CUDA_VISIBLE_DEVICES"],
    "added": env.get("ADDED"),
    "files": os.listdir(),
}
rows = MPI.COMM_WORLD.gather(row)
if rows:
    print(json.dumps(rows), flush=True)
if "save" in sys.argv and env["SEXTON_ATTEMPT"] == "1":
    signal.signal(signal.SIGTERM, lambda *_: open(f"told{MPI.COMM_WORLD.rank}", "w").close())
    open(f"up{MPI.COMM_WORLD.rank}", "w").close()
    while not os.path.exists("saved"):
        time.sleep(0.02)
    MPI.COMM_WORLD.barrier()
    MPI.Finalize()
    sys.exit(85)
if "hang" in sys.argv:
    subprocess.run("trap '' TERM; setsid env -i sleep 600 >/dev/null 2>&1 &", shell=True)
    os.execvp("sleep", ["sleep", "600"])
"""


def set_up(monkeypatch, kind):
    """Returns the words that run the program, which is put into the working directory."""
    launcher, library = KINDS[kind]
    assert os.path.exists(launcher), f"needs {launcher}; see .ci/run"
    variables = {
        "MPI4PY_LIBMPI": library,
        "SEXTON_MPIEXEC": launcher,
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        # Looking for fast networks takes most of a second, and waiting for ranks to die another.
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "self,tcp,vader",
        "OMPI_MCA_osc": "^ucx",
        "OMPI_MCA_odls_base_sigkill_timeout": "0",
    }
    if kind == "mpich":  # mpi4py knows its library by a name that Debian does not give it
        (library,) = glob("/usr/lib/*/libmpich.so.12")
        Path("lib").mkdir()
        Path("lib/libmpi.so.12").symlink_to(library)
        variables["LD_LIBRARY_PATH"] = os.path.abspath("lib")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    Path("ranks.py").write_text(PROGRAM)
    return [launcher, sys.executable, "ranks.py"]


def ranks(job):
    return json.loads(job.result(60).stdout)
