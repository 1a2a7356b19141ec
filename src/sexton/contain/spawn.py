"""The command line that starts one of sexton's own processes."""

import os
import sys
from collections.abc import Sequence

import sexton

_HOME = os.path.dirname(os.path.dirname(os.path.abspath(sexton.__file__)))
# Part of every script that `command` makes.
_IMPORT = "import sexton; del sys.path[0]"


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


def command(python: str, flags: Sequence[str], path: Sequence[str], call: str) -> list[str]:
    """Runs `call`, such as "sexton.x.main(1)", with this very copy of sexton.

    Dependencies are looked for on `path`, after the standard library, so that a user's `queue.py`
    shadows nothing. Raises NoInterpreter.
    """
    check_interpreter()
    module = call.partition("(")[0].rpartition(".")[0]
    script = (
        f"import sys; sys.path.insert(0, {_HOME!a}); {_IMPORT}; "
        f"sys.path += {list(path)!a}; import {module}; {call}"
    )
    return [python, *flags, "-P", "-c", script]
