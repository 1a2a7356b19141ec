"""Asks a scheduler from inside one of its jobs, where no answer must stop an agent."""

import os
import subprocess
from functools import partial

from sexton.contain import shortage

_TIMEOUT_S = 20


def number(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else None


def ask(*argv: str, **variables: str) -> str:
    """What the command printed, or nothing if it could not be run."""
    # The user's defaults for squeue may filter our job out.
    env = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    run = partial(subprocess.run, argv, stdin=subprocess.DEVNULL, capture_output=True)
    try:
        return os.fsdecode(shortage.retry(run, env=env | variables, timeout=_TIMEOUT_S).stdout)
    except (OSError, ValueError, subprocess.SubprocessError):
        return ""
