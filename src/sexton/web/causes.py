"""Says why a job failed, in words that are the same for jobs that failed alike."""

import re
from typing import Any

from sexton.model.units import printable, show_returncode

_REASONS = {
    "timeout": "ran out of time",
    "memory": "ran out of memory",
    "lost": "lost with its node",
    "prolog": "its node's prolog failed",
    "dependency": "a job that it needs did not succeed",
    "preempted": "preempted",
}
_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
# The program's own word comes first, as the others are often its launcher's.
_COMPLAINTS = (
    re.compile(r"(error|exception|fatal)\b", re.I),
    re.compile(r"abort|\bfault|not found|denied|no such", re.I),
)
# What differs from one input to the next: quoted text, paths and numbers.
_PARTICULAR = re.compile(
    r"""(?<!\w)'[^']*'|"[^"]*"|[\w.~-]*/[\w./-]+|\b0x[0-9a-f]+|[-+]?\d+(\.\d+)?(e[-+]?\d+)?""", re.I
)
_LINES = 15
_LONGEST = 200


def cause_of(job: dict[str, Any]) -> str | None:
    """None unless `--failed` would select it."""
    reason = job["reason"]
    if job["state"] != "failed" and reason != "preempted":
        return None
    if reason == "signal" and job["signal"]:
        return f"killed by {show_returncode(-job['signal'])}"
    if reason == "exception":
        return _general(job["error"] or reason, job)
    if reason != "exit":
        return _REASONS.get(reason, str(reason))
    line = _general(_telling_line(job.get("tail", "")), job)
    return f"exit {job['exit_code']}" + f": {line}" * bool(line)


def _telling_line(tail: str) -> str:
    """A launcher such as `mpirun` adds lines of its own after the program's last words."""
    lines = [line.strip() for line in _ESCAPES.sub("", tail).splitlines()]
    lines = [line for line in lines if any(map(str.isalpha, line))][-_LINES:]
    found = (line for words in _COMPLAINTS for line in reversed(lines) if words.search(line))
    return next(found, lines[-1] if lines else "")


def _general(line: str, job: dict[str, Any]) -> str:
    line = _PARTICULAR.sub("…", line)
    for value in job["params"].values():
        word = _PARTICULAR.sub("…", value)
        if len(word) > 2 and word in line:
            line = re.sub(rf"(?<!\w){re.escape(word)}(?!\w)", "…", line)
    return printable(line[:_LONGEST])
