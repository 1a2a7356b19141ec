"""Takes over a spool from the last agent, and ends the processes that that agent left."""

import os
import shutil
from contextlib import suppress
from functools import partial

from sexton.agent.agent import this_agent
from sexton.agent.spool import FORMAT, WORKER_LOG, Header, Spool, SpoolRecord
from sexton.contain import process, rundir
from sexton.model.nodes import AgentId, NodeSetup
from sexton.wire.loop import Callback, Loop, Timer

_RETRY_S = 2.0


def is_dead(agent: AgentId) -> bool:
    """Only if that can be proven from here."""
    is_here = list(agent.machine) == rundir.machine()
    return is_here and not process.is_alive(process.Process(agent.pid, agent.start))


def may_predate_boot(agent: AgentId) -> bool:
    """It proves nothing, as two machines may have one host name."""
    host, boot, _ = rundir.machine()
    return agent.machine[0] == host and agent.machine[1] != boot


class SpoolRecovery:
    def __init__(self, spool: Spool, service: str, run_dir: str, setup: NodeSetup) -> None:
        earlier = spool.earlier
        if earlier and earlier.service != service:
            spool.clear()
        self.records: list[SpoolRecord] = spool.read()
        same_machine = earlier is not None and list(earlier.agent.machine) == rundir.machine()
        self._run_dirs = earlier.run_dirs if earlier and same_machine else []
        self.survivors = self._sweep()
        # Holding its lock proves the earlier agent dead.
        self.replaces = earlier.agent.spool if earlier else None
        unbroken = earlier and same_machine and spool.whole and earlier.service == service
        self.agent = this_agent((unbroken and self.replaces) or os.urandom(8).hex())
        spool.claim(Header(FORMAT, service, self.agent, [*self._run_dirs, run_dir], setup))

    def _sweep(self) -> tuple[int, ...]:
        left = {path: rundir.clear_own(path) for path in self._run_dirs}
        self._run_dirs = [path for path, pids in left.items() if pids]
        return tuple(pid for pids in left.values() for pid in pids)

    def watch_survivors(self, loop: Loop, on_gone: Callback) -> None:
        def on_swept(survivors: tuple[int, ...]) -> None:
            if survivors:
                Timer(loop).set(_RETRY_S, partial(self.watch_survivors, loop, on_gone))
            else:
                on_gone()

        loop.in_thread(self._sweep, on_swept)


def remove_unowned(spool: str, held: set[int]) -> None:
    """Removes the files that no held attempt owns."""
    with suppress(FileNotFoundError):
        for name in os.listdir(spool):
            if WORKER_LOG.fullmatch(name):
                os.unlink(f"{spool}/{name}")
        for name in os.listdir(f"{spool}/blobs"):
            stem = name.partition(".")[0]
            if not (stem.isdigit() and int(stem) in held):
                os.unlink(f"{spool}/blobs/{name}")


def remove(spool: str) -> None:
    """Only what is ours, as the user may have named the directory."""
    shutil.rmtree(f"{spool}/blobs", ignore_errors=True)
    for name in ("log", "agent", "new", "lock"):
        with suppress(OSError):
            os.unlink(f"{spool}/{name}")
    with suppress(OSError):
        os.rmdir(spool)
