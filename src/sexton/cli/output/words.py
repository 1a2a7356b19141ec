"""Jobs, resources and times in a few words."""

import time
from typing import Any

from sexton.model.jobs import FINAL
from sexton.model.units import printable, show_returncode, show_size

JsonView = dict[str, Any]  # of a job, a node or the like, as `--json` prints it


def state(job: JsonView) -> str:
    """Such as "failed (exit 3)"."""
    reason = job["reason"]
    if reason == "exit":
        reason = f"exit {job['exit_code']}"
    elif reason == "signal" and job["signal"]:
        reason = show_returncode(-job["signal"])
    return f"{job['state']} ({reason})" if reason else str(job["state"])


def amounts(resources: dict[str, Any]) -> str:
    shown = {name: show_size(n) if name == "memory" else n for name, n in resources.items() if n}
    return " ".join(f"{name}={amount}".replace(" ", "") for name, amount in shown.items())


def pairs(values: dict[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items())


def counts(of: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in of.items() if count) or "none"


def ended(group: JsonView) -> str:
    """Such as "40/160 (25%)"."""
    count = sum(group["jobs"][state] for state in FINAL)
    total = group["total"] + group["unsubmitted"]
    return f"{count:,}/{total:,} ({count * 100 // (total or 1)}%)"


def cell(value: object) -> str:
    if isinstance(value, list):
        value = ",".join(map(str, value))
    return "-" if value is None or value == "" else printable(str(value))


def when(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def duration(seconds: float | None) -> str | None:
    if seconds is None or seconds < 60:
        return None if seconds is None else f"{seconds:.2f}s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def span(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    minutes, rest = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 48:
        return f"{hours // 24}d {hours % 24}h"
    return f"{hours}:{minutes:02}:{rest:02}" if hours else f"{minutes}:{rest:02}"
