"""Jobs and resources in a few words."""

from typing import Any

from sexton.model.units import show_returncode, show_size


def state(job: dict[str, Any]) -> str:
    """Such as "failed (exit 3)"."""
    reason = job["reason"]
    if reason == "exit":
        reason = f"exit {job['exit_code']}"
    elif reason == "signal" and job["signal"]:
        reason = show_returncode(-job["signal"])
    return f"{job['state']} ({reason})" if reason else str(job["state"])


def amounts(stock: dict[str, Any]) -> str:
    shown = {name: show_size(n) if name == "memory" else n for name, n in stock.items() if n}
    return " ".join(f"{name}={amount}".replace(" ", "") for name, amount in shown.items())
