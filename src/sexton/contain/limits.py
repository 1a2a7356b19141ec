"""Gives a job its submitter's soft limits. Only the job's own process ever takes them."""

import errno
import resource
from contextlib import suppress

Limits = tuple[tuple[str, int], ...]  # by name; -1 is none
LimitChanges = list[tuple[int, tuple[int, int]]]  # the arguments of each `setrlimit`

ON_ANY_NODE = ("CORE", "FSIZE", "NOFILE", "STACK")
# A login node sets these to protect itself, and NPROC counts the user's processes on one machine.
_LOCAL_ONLY = ("AS", "CPU", "DATA", "NPROC")
# Not MEMLOCK: a submitter's is small, and MPI and InfiniBand need the one that the node has.
_KINDS = {name: getattr(resource, f"RLIMIT_{name}") for name in (*ON_ANY_NODE, *_LOCAL_ONLY)}


def read() -> list[tuple[int, int]]:
    """This process's, in the form that is cheapest to compare."""
    return list(map(resource.getrlimit, _KINDS.values()))


def by_name(found: list[tuple[int, int]]) -> Limits:
    softs = (-1 if soft == resource.RLIM_INFINITY else soft for soft, _ in found)
    return tuple(zip(_KINDS, softs, strict=True))


def changes(wanted: Limits) -> LimitChanges:
    """Where this process's limits differ from those wanted, as far as its hard limits allow."""
    found = []
    for name, soft in wanted:
        if name in _KINDS:  # a later version may send more
            now, hard = resource.getrlimit(_KINDS[name])
            capped = hard if soft < 0 or 0 <= hard < soft else soft
            if capped != now:
                found.append((_KINDS[name], (capped, hard)))
    return found


def may_have_caused(applied: LimitChanges, error: OSError) -> bool:
    kinds = {errno.EMFILE: ("NOFILE",), errno.ENOMEM: ("AS", "DATA")}.get(error.errno or 0, ())
    return any(_KINDS[name] in dict(applied) for name in kinds)


def apply(wanted: LimitChanges) -> None:
    for kind, values in wanted:
        with suppress(ValueError, OSError):  # macOS refuses some values below the hard limit
            resource.setrlimit(kind, values)
