"""Run Python functions and shell commands in parallel, and leave nothing behind.

with sexton.Pool(4) as pool:
    print(pool.submit(pow, 2, 10).result())
"""

# The names are imported on first use, as keepers and workers import this package too.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from sexton.client.actor import Actor
    from sexton.client.errors import (
        CommandFailed,
        JobCrashed,
        JobError,
        JobLost,
        JobTimeout,
        OutOfMemory,
    )
    from sexton.client.job import Job
    from sexton.client.nested import current_pool
    from sexton.client.pilot import Pilot
    from sexton.client.pool import Pool, connect
    from sexton.client.stream import Stream
    from sexton.worker.cancelled import Cancelled
    from sexton.worker.current import report

__all__ = [
    "Actor",
    "Cancelled",
    "CommandFailed",
    "Job",
    "JobCrashed",
    "JobError",
    "JobLost",
    "JobTimeout",
    "OutOfMemory",
    "Pilot",
    "Pool",
    "Stream",
    "connect",
    "current_pool",
    "report",
]

_HOMES = {
    "Actor": "client.actor",
    "Cancelled": "worker.cancelled",
    "Job": "client.job",
    "Pilot": "client.pilot",
    "Pool": "client.pool",
    "Stream": "client.stream",
    "connect": "client.pool",
    "current_pool": "client.nested",
    "report": "worker.current",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'sexton' has no attribute {name!r}")
        import os

        if os.name != "posix":
            raise ImportError("sexton needs Linux, macOS or a BSD. On Windows, run it in WSL")
        home = __import__(f"sexton.{_HOMES.get(name, 'client.errors')}", fromlist=[name])
        globals()[name] = getattr(home, name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
