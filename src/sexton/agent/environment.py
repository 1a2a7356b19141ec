"""The environment, limits and output paths that a job gets."""

import math
import os
import re
import sys
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING

from msgspec import structs

from sexton.contain import capacity, limits
from sexton.contain.directories import make_directory
from sexton.contain.output_files import OutputPaths
from sexton.contain.startup import say
from sexton.model import units
from sexton.model.jobs import UNIT, Context, Options
from sexton.protocol.agent import Assign

if TYPE_CHECKING:
    from sexton.agent.node_environment import NodeEnvironment

_OPENMP = b"OMP_NUM_THREADS"
# These fall back on OpenMP's, so they are left unset when the user has chosen that.
_LIKE_OPENMP = (b"OPENBLAS_NUM_THREADS", b"MKL_NUM_THREADS", b"BLIS_NUM_THREADS")
# Arrow and PyTorch read OpenMP's.
_THREAD_VARIABLES = (
    b"NUMEXPR_NUM_THREADS",
    b"NUMBA_NUM_THREADS",
    b"VECLIB_MAXIMUM_THREADS",
    b"POLARS_MAX_THREADS",
    b"RAYON_NUM_THREADS",
    b"TF_NUM_INTRAOP_THREADS",
    b"OPENCV_FOR_THREADS_NUM",
    b"DASK_NUM_WORKERS",
    b"LOKY_MAX_CPU_COUNT",  # what joblib's n_jobs=-1 means, with any backend
    b"PYTHON_CPU_COUNT",  # os.cpu_count and os.process_cpu_count, from Python 3.13
)
# Names the thread variables that are our choice, which a job's own pool may choose anew.
_CHOSEN = b"SEXTON_THREAD_VARIABLES"
_DEVICES = b"CUDA_VISIBLE_DEVICES"
_ROCR_DEVICES, _HIP_DEVICES = b"ROCR_VISIBLE_DEVICES", b"HIP_VISIBLE_DEVICES"
_OPENCL_DEVICES, _ONEAPI_DEVICES = b"GPU_DEVICE_ORDINAL", b"ZE_AFFINITY_MASK"
_GRANT_VARIABLES = [b"SEXTON_RANK", b"SEXTON_HOSTS", b"SEXTON_SCRATCH", b"SEXTON_RESULT"]


def seconds(name: str, default: float) -> float:
    """A setting of the agent's own. One that is not a time is ignored, with a warning."""
    try:
        return units.seconds(name, os.environ.get(name) or default)
    except ValueError as error:
        say(str(error))
        return default


@cache
def _has_amd_gpus() -> bool:
    return bool(capacity.amd_gpus())


def _device_variables(granted: list[str]) -> dict[bytes, bytes]:
    """On AMD, the variables of HIP and CUDA choose among the devices that ROCr's leaves."""
    names = os.fsencode(",".join(granted))
    if not _has_amd_gpus():
        # A scheduler that does not know the make of the devices names them in all the variables.
        others = _ROCR_DEVICES, _HIP_DEVICES, _OPENCL_DEVICES, _ONEAPI_DEVICES
        own = os.environb.get(_DEVICES)
        alike = [name for name in others if own and os.environb.get(name) == own]
        return dict.fromkeys([_DEVICES, *alike], names)
    positions = b",".join(b"%d" % at for at in range(len(granted)))
    counting = [_HIP_DEVICES, _DEVICES] + [_OPENCL_DEVICES] * (_OPENCL_DEVICES in os.environb)
    return {_ROCR_DEVICES: names} | dict.fromkeys(counting, positions)


@cache
def _node_environment() -> "NodeEnvironment":
    from sexton.agent.node_environment import NodeEnvironment  # a local agent starts without it

    # A node's thread counts are for the whole allocation.
    return NodeEnvironment(os.environb, (_OPENMP, *_LIKE_OPENMP, *_THREAD_VARIABLES))


def for_jobs(context: Context, options: Options, node: str, remote: bool) -> dict[bytes, bytes]:
    """All but the variables that name the attempt."""
    ours = context.env.get(_CHOSEN, b"").split() + _GRANT_VARIABLES
    env = {name: value for name, value in context.env.items() if name not in ours}
    if remote:
        env = _node_environment().merge(env)
    env |= _device_variables([])
    env.update(options.env)
    names = _THREAD_VARIABLES if _OPENMP in env else (_OPENMP, *_LIKE_OPENMP, *_THREAD_VARIABLES)
    chosen = [name for name in names if name not in env]
    env |= dict.fromkeys(chosen, b"%d" % math.ceil(options.cpus / UNIT))
    env[_CHOSEN] = b" ".join(chosen)
    env[b"SEXTON_NODE"] = os.fsencode(node)
    env[b"SEXTON_CPUS"] = units.show_amount(options.cpus).encode()
    return env


def set_threads(env: dict[bytes, bytes], count: int) -> None:
    """Changes the thread variables that were our choice."""
    env |= dict.fromkeys(env[_CHOSEN].split(), b"%d" % count)


def limits_for(context: Context, remote: bool) -> limits.Limits:
    return tuple(each for each in context.limits if not remote or each[0] in limits.ON_ANY_NODE)


def output_paths(assign: Assign) -> OutputPaths | None:
    options = assign.options
    return (
        (options.stdout, options.stderr, assign.rank) if options.stdout or options.stderr else None
    )


def with_grant(assign: Assign, devices: tuple[str, ...]) -> Assign:
    env = dict(assign.options.env)
    if assign.devices:
        env |= _device_variables([devices[index] for index in assign.devices])
    if assign.hosts:
        env[b"SEXTON_RANK"] = b"%d" % assign.rank
        env[b"SEXTON_HOSTS"] = os.fsencode(",".join(assign.hosts))
    return structs.replace(assign, options=structs.replace(assign.options, env=tuple(env.items())))


def remote_context(context: Context, fallback: str, *, own_path: bool = True) -> Context:
    """On another machine, workers use the agent's interpreter, and so its standard library."""
    own = list(map(os.fsencode, sys.path)) if own_path else []
    library = re.compile(rb"/python3\.?\d+t?(\.zip|/lib-dynload)?/?\Z")
    theirs = [entry for entry in context.path if entry in own or not library.search(entry)]
    if own_path:  # behind the script's directory, where PYTHONPATH has its place
        theirs[1:1] = _node_environment().first_on_python_path(context.env)
    cwd = context.cwd
    if not os.path.isdir(cwd):
        cwd = os.fsencode(f"{fallback}/elsewhere")
        with suppress(OSError):  # its job then fails, as it cannot enter it
            make_directory(os.fsdecode(cwd))
    path = list(dict.fromkeys(theirs + own))
    return structs.replace(context, python=os.fsencode(sys.executable), path=path, cwd=cwd)
