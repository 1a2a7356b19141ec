"""Gives a new worker its client's environment, directory, import path and arguments."""

import os
import sys
import time

from sexton.contain import containment
from sexton.contain.messages import WorkerSetup
from sexton.worker.outcomes import refuse_breakpoint


def enter(setup: WorkerSetup, scratch: str, *, is_external: bool) -> None:
    env = setup.env | containment.marks() | {b"SEXTON_SCRATCH": os.fsencode(scratch)}
    for name in os.environb.keys() - env.keys():
        del os.environb[name]
    os.environb.update({name: env[name] for name in env if os.environb.get(name) != env[name]})
    time.tzset()
    # An external worker is there for its own packages, so those come before the client's.
    own = [os.path.abspath(entry) for entry in sys.path[1:]] if is_external else []
    os.chdir(setup.cwd)
    path = list(map(os.fsdecode, setup.path))
    sys.path[:] = dict.fromkeys([*path[:1], *own, *path[1:]])
    sys.argv[:] = map(os.fsdecode, setup.argv)
    if random := sys.modules.get("numpy.random"):
        random.seed()  # or every fork would draw the same numbers
    sys.breakpointhook = refuse_breakpoint
