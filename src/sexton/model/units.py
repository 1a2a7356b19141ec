"""Reads numbers and times as users write them, and writes them back."""

import math
import re
import signal
from typing import SupportsFloat

from sexton.model.jobs import UNIT

_NUMBER = r"(?:\d+\.?\d*|\.\d+)"
_PART = rf"({_NUMBER})\s*([a-z]+)\s*"
_SECONDS = {
    name: seconds
    for seconds, names in {
        0.001: "ms",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
    }.items()
    for name in names.split()
}
MAX_S = 3650 * 86400
MOST = 1_000_000
MAX_NAME = 200


def _number(name: str, value: object, expected: str, *, signed: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, str | SupportsFloat):
        raise TypeError(f"{name} is {value!r}, but must be {expected}")
    try:
        number = float(value)
    except (ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{name} is {value!r}, but must be {expected}")
    if number < 0 and not signed:
        raise ValueError(f"{name} is {value!r}, but cannot be negative")
    return number


def seconds(name: str, value: object, *, zero: bool = True) -> float:
    """Takes seconds, a timedelta, or text such as "90s", "1h30m", "1:30:00" and "2-12:00:00"."""
    text = value.strip().lower() if isinstance(value, str) else ""
    parts = re.findall(_PART, text) if re.fullmatch(f"(?:{_PART})+", text) else []
    if parts and all(unit in _SECONDS for _, unit in parts):
        result = sum(float(number) * _SECONDS[unit] for number, unit in parts)
    elif re.fullmatch(r"\d+-\d+(:[0-5]?\d){0,2}", text):  # Slurm's: hours follow the days
        fields = zip(re.split("[-:]", text), (86400, 3600, 60, 1), strict=False)
        result = sum(float(field) * unit for field, unit in fields)
    elif re.fullmatch(r"\d+(:[0-5]?\d|:\d+:[0-5]?\d)(\.\d+)?", text):
        result = sum(float(part) * 60**power for power, part in enumerate(text.split(":")[::-1]))
    elif re.match(r"-[\d.]", text):
        raise ValueError(f"{name} is {value!r}, but cannot be negative")
    else:
        number = value.total_seconds() if hasattr(value, "total_seconds") else value
        result = _number(name, number, "a time such as 90, 90s, 5m, 2h, 1:30:00 or 2-00:00:00")
    if result > MAX_S:
        raise ValueError(f"{name} is {value!r}, but can be at most 10 years")
    if result == 0 and not zero:
        raise ValueError(f"{name} is {value!r}, but must be more than zero")
    return result


def count(name: str, value: object, *, least: int = 0, most: int = MOST) -> int:
    expected = f"a whole number from {least:,} to {most:,}"
    number = _number(name, value, expected, signed=least < 0)
    if number != int(number) or not least <= number <= most:
        raise ValueError(f"{name} is {value!r}, but must be {expected}")
    return int(number)


def amount(name: str, value: object, *, zero: bool = False) -> int:
    """A resource that may be split, such as CPUs."""
    expected = f"a number from 0.01 to {MOST:,}"
    number = _number(name, value, expected)
    if not (0.01 <= number <= MOST or (zero and number == 0)):
        raise ValueError(f"{name} is {value!r}, but must be {expected}")
    # Rounded down, so that three thirds fit into one.
    return int(number * UNIT + 1e-6)


def size(name: str, value: object) -> int:
    """Takes bytes, or text such as "512M" and "2GiB". Every prefix is a power of 1024."""
    expected = "a size such as 512M or 2GiB"
    text = value.strip().lower() if isinstance(value, str) else ""
    if found := re.fullmatch(rf"(-?{_NUMBER})\s*([kmgtp]?)(?:(?<=[kmgtp])i)?b?", text):
        if found[1].startswith("-"):
            raise ValueError(f"{name} is {value!r}, but cannot be negative")
        number = float(found[1]) * 1024 ** " kmgtp".index(found[2] or " ")
    else:
        number = _number(name, value, expected)
    if not 1 << 20 <= number <= 1 << 60:
        raise ValueError(f"{name} is {value!r}, but must be {expected}, from 1M to 1024P")
    return int(number)


def label(name: str, value: object) -> str:
    """The name of a node or a resource."""
    if not isinstance(value, str) or not re.fullmatch(r"\w[\w.@:+-]{0,99}", value):
        raise ValueError(
            f"{name} is {value!r}, but must be up to 100 letters, digits and . _ - + : @"
        )
    return value


def is_id(text: str) -> bool:
    """Whether it reads as a job's id or a range of them, and so not as a group's name."""
    return bool(re.fullmatch(r"\s*[-+]?[\d_.]+([eE][-+]?\d+|-\d*)?\s*", text))


def group_name(name: str, value: object) -> str:
    if isinstance(value, int) or is_id(label(name, value)):
        raise ValueError(f"{name} is {value!r}, which reads as a job's id; put a letter before it")
    return str(value)


def signal_number(name: str, value: object) -> int:
    """Takes 10, "10", "USR1" or "sigusr1"."""
    text = str(int(value) if isinstance(value, int) else value).strip().upper()
    named = signal.Signals.__members__.get("SIG" + text.removeprefix("SIG"))
    number = named or (int(text) if re.fullmatch("[0-9]{1,3}", text) else 0)
    if number not in signal.valid_signals():
        raise ValueError(f"{name} is {value!r}, but must be a signal such as USR1 or 10")
    return int(number)


def show_size(count: int) -> str:
    power = min(5, max(0, (count.bit_length() - 1) // 10))
    return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB')[power]}"


def show_amount(units: int) -> str:
    return f"{units / UNIT:.4f}".rstrip("0").rstrip(".")


def show_returncode(returncode: int) -> str:
    if returncode >= 0:
        return f"exit status {returncode}"
    try:
        return signal.Signals(-returncode).name
    except ValueError:
        return f"signal {-returncode}"


def printable(text: str) -> str:
    """Makes a file name or a message safe for a message or a terminal: one line of valid text."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def short_name(text: str) -> str:
    text = printable(text[: MAX_NAME + 1])
    return text if len(text) <= MAX_NAME else text[: MAX_NAME - 3] + "..."


def job_name(text: str) -> str:
    """A long one keeps its end too, which is often all that sets it apart."""
    text = printable(text if len(text) <= 2 * MAX_NAME else text[:MAX_NAME] + text[-MAX_NAME:])
    end = MAX_NAME // 3
    return text if len(text) <= MAX_NAME else f"{text[: MAX_NAME - end - 3]}...{text[-end:]}"
