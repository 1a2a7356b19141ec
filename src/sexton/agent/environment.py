"""The environment that a job gets."""

import math
import os

from sexton.model.jobs import UNIT, Context, Options
from sexton.model.units import show_amount

_OPENMP = b"OMP_NUM_THREADS"
# These fall back on OpenMP's, so they are left unset when the user has chosen that.
_FOLLOWERS = (b"OPENBLAS_NUM_THREADS", b"MKL_NUM_THREADS", b"BLIS_NUM_THREADS")
_OTHERS = (b"NUMEXPR_NUM_THREADS", b"NUMBA_NUM_THREADS", b"VECLIB_MAXIMUM_THREADS")
# Names the thread variables that are our choice, which a job's own pool may choose anew.
_CHOSEN = b"SEXTON_THREAD_VARIABLES"
# Read only while an interpreter starts, so a worker needs a fork server that started with them.
_AT_STARTUP = (b"PYTHON", b"LD_", b"DYLD_", b"LC_", b"LANG", b"MALLOC_", b"GLIBC_", b"HOME")


def for_jobs(context: Context, options: Options, node: str) -> dict[bytes, bytes]:
    """All but the variables that name the attempt."""
    ours = context.env.get(_CHOSEN, b"").split()
    env = {name: value for name, value in context.env.items() if name not in ours}
    env.update(options.env)
    names = _OTHERS if _OPENMP in env else (_OPENMP, *_FOLLOWERS, *_OTHERS)
    chosen = [name for name in names if name not in env]
    env |= dict.fromkeys(chosen, b"%d" % math.ceil(options.cpus / UNIT))
    env[_CHOSEN] = b" ".join(chosen)
    env[b"SEXTON_NODE"] = os.fsencode(node)
    env[b"SEXTON_CPUS"] = show_amount(options.cpus).encode()
    return env


def at_startup(env: dict[bytes, bytes]) -> frozenset[tuple[bytes, bytes]]:
    return frozenset(item for item in env.items() if item[0].startswith(_AT_STARTUP))
