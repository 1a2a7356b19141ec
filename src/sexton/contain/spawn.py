"""The table of sexton's own processes, and the command line that starts each.

A running agent starts its fork servers from the disk, and a journal holds the commands of pilots.
So an entry's path and its arguments must stay as they were released.
"""

import os
import sys
from collections.abc import Sequence
from typing import NamedTuple

import sexton

_HOME = os.path.dirname(os.path.dirname(os.path.abspath(sexton.__file__)))
# Part of every script that `argv` makes.
_IMPORT = "import sexton; del sys.path[0]"
# The list of files in a copy that an ssh pilot has installed. The dependencies are in that copy
# too, and must come before whatever versions the host has.
COPY_MANIFEST = "sexton-files"
_KEEP_HOME = f"sys.path.insert(0, {_HOME!a}); " * os.path.isfile(f"{_HOME}/{COPY_MANIFEST}")


class OwnProcess(NamedTuple):
    entry: str  # the function that it runs
    flags: tuple[str, ...] = ("-S",)  # `site` is slow, so only those that load plug-ins have it


PRIVATE_POOL = OwnProcess("sexton.mains.early.private")
CONTROLLER = OwnProcess("sexton.mains.controller.main")
JOURNAL_READER = OwnProcess("sexton.mains.reader.main")
LOCAL_AGENT = OwnProcess("sexton.mains.agent.local")
COMMAND_FORK_SERVER = OwnProcess("sexton.contain.forkserver.serve")
WORKER_FORK_SERVER = OwnProcess("sexton.worker.main.serve_forks", ())
NAMESPACE_PROBE = OwnProcess("sexton.contain.namespaces.probe")
ENGINE_HOST = OwnProcess("sexton.mains.engines.main", ())
PILOT_LAUNCHER = OwnProcess("sexton.engines.tended.tend")
RAY_DRIVER = OwnProcess("sexton.engines.ray.drive", ())
PILOT_GUARD = OwnProcess("sexton.mains.pilot.main", ())
PILOT_AGENT = OwnProcess("sexton.mains.agent.pilot", ())
MPI_RANK = OwnProcess("sexton.worker.mpi_rank.main", ())
# It is run as a file, by `script_argv`.
MPI_CLIENT = os.path.join(_HOME, "sexton", "agent", "mpi", "client.py")


class NoInterpreter(RuntimeError, ValueError):
    """Its text is for the user."""


def check_interpreter() -> None:
    """Where `sys.executable` is the program itself, each copy that we start would start another."""
    python, arguments = sys.executable, sys.argv[1:20]
    if not python:
        why = "Python does not know where its interpreter is (sys.executable is empty)"
    elif getattr(sys, "frozen", False) and not os.path.basename(python).startswith("python"):
        why = f"{python} is a frozen program, and no Python interpreter"
    elif "-P" in arguments and any(_IMPORT in str(word) for word in arguments):
        # An interpreter would have run the script, and not handed it to the program.
        why = f"{python} is no Python interpreter, and has started this program again"
    else:
        return
    raise NoInterpreter(
        f"sexton cannot start its processes: {why}. Run the program under an ordinary Python, "
        "or give commands to a service, with sexton.connect().command(...)"
    )


def script_argv(path: str, *arguments: str) -> list[str]:
    """For one that needs only the standard library, whatever a job has put into its environment."""
    return [sys.executable, "-IS", path, *arguments]


def argv(
    process: OwnProcess,
    *arguments: object,
    python: str = "",
    flags: Sequence[str] = (),
    first_on_path: Sequence[str] = (),
) -> list[str]:
    """Runs it with this very copy of sexton. The arguments must be literals. Raises NoInterpreter.

    Dependencies are looked for on our own path, but after the standard library, so that a user's
    `queue.py` shadows nothing.
    """
    check_interpreter()
    ours = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
    script = (
        f"import sys; sys.path.insert(0, {_HOME!a}); {_IMPORT}; {_KEEP_HOME}"
        f"sys.path += {[*first_on_path, *ours]!a}; "
        "from sexton.contain.shortage import import_main; "
        f"import_main({process.entry.rpartition('.')[0]!a}); {process.entry}{arguments!a}"
    )
    return [python or sys.executable, *process.flags, *flags, "-P", "-c", script]
