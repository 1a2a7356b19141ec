"""Reads what Grid Engine's commands print. The formats are those of sge_types(5)."""

import os
import pwd
import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

# Sites count memory under one of these. Those that also limit the address space come last.
MEMORY = ("m_mem_free", "mem_free", "virtual_free", "mem_req", "h_rss", "h_data", "h_vmem")


def user() -> str:
    return pwd.getpwuid(os.getuid()).pw_name


def xml(printed: str) -> "Element":
    """Raises ValueError."""
    from xml.etree import ElementTree  # every agent imports this module, and few need that

    try:
        # Grid Engine does not escape what XML forbids, which any job's name may hold.
        return ElementTree.fromstring(re.sub("[\0-\b\v-\x1f\ud800-\udfff]", "", printed))
    except ElementTree.ParseError as error:
        raise ValueError(str(error)) from None


def settings(printed: str) -> dict[str, str]:
    """Of one object, as `qconf -sp` shows it."""
    return dict(re.findall(r"^(\w+) +(.*?) *$", printed, re.MULTILINE))


def resources(printed: str) -> dict[str, str]:
    """From `qconf -sc`, those that can be requested, and how each is consumed: YES, JOB or NO."""
    rows = (line.split() for line in printed.splitlines() if not line.startswith("#"))
    return {row[0]: row[5] for row in rows if len(row) > 5 and row[4] != "NO"}


def size(text: str) -> int | None:
    """None for INFINITY. Small letters are powers of 1000."""
    if not (found := re.fullmatch(r"(\d+\.?\d*)([kmgtKMGT]?)", text)):
        return None
    power = " kmgt".index(found[2].lower() or " ")
    base: int = 1000 if found[2].islower() else 1024
    return int(float(found[1]) * base**power)


def seconds(text: str) -> float | None:
    """None for INFINITY. A part may be empty, as in `1::`, and `qstat` puts days in front."""
    if not re.fullmatch(r"(\d*:){0,3}\d*(\.\d+)?", text):
        return None
    parts = zip(text.split(":")[::-1], (1, 60, 3600, 86400), strict=False)
    return sum(float(part or 0) * unit for part, unit in parts)
