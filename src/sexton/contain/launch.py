"""The command line that starts one of sexton's own processes."""

import os
from collections.abc import Sequence

import sexton

_HOME = os.path.dirname(os.path.dirname(os.path.abspath(sexton.__file__)))


def command(python: str, flags: Sequence[str], path: Sequence[str], call: str) -> list[str]:
    """Runs `call`, such as "sexton.x.main(1)", with this very copy of sexton.

    Dependencies are looked for on `path`, after the standard library, so that a user's `queue.py`
    shadows nothing.
    """
    module = call.partition("(")[0].rpartition(".")[0]
    script = (
        f"import sys; sys.path.insert(0, {_HOME!a}); import sexton; del sys.path[0]; "
        f"sys.path += {list(path)!a}; import {module}; {call}"
    )
    return [python, *flags, "-P", "-c", script]
