"""Jobs, resources and times in a few words."""

import time
from typing import Any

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
