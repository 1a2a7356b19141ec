"""One MPI rank of a call that has `mpi`: a worker that runs that call, for `mpi_node.py`."""

import os
import signal
import socket
import sys
from importlib import import_module
from typing import Any, NoReturn

from sexton.contain.channel import Frame
from sexton.contain.containment import KINDS
from sexton.contain.directories import make_directory
from sexton.contain.keeper import KeeperConfig
from sexton.contain.messages import WorkerSetup
from sexton.wire.stream import short_path
from sexton.wire.values import Stored
from sexton.worker import outcomes
from sexton.worker.main import WorkerProcess
from sexton.worker.outcomes import Failure


class _RankProcess(WorkerProcess):
    def __init__(self, config: KeeperConfig, channel: int) -> None:
        super().__init__(config, -1, channel)
        self._scratch = self.running.directory = f"{config.scratch}/rank-{os.getpid()}"
        make_directory(self._scratch)
        self._rank: int | None = None
        self._has_failed = True

    def run(self) -> NoReturn:
        self._handle_signals()
        frames = self._frames()
        setup = WorkerSetup(*next(frames))
        self._size = setup.mpi_ranks
        if self._set_up(setup._replace(env=dict(os.environb))):
            self._serve(*next(frames))
        while self._has_failed and not self.is_terminated:
            signal.pause()  # to exit would make MPI fail the others, perhaps before our report
        self._clean_up()
        if not self._has_failed and not (mpi := sys.modules["mpi4py.MPI"]).Is_finalized():
            mpi.Finalize()
        os._exit(self._has_failed)

    def _call(self, *call: Any) -> object:
        try:
            world = import_module("mpi4py.MPI").COMM_WORLD
        except (ImportError, RuntimeError) as error:
            node = os.environ.get("SEXTON_NODE")
            raise Failure(f"it has mpi, but mpi4py cannot be loaded on node {node}") from error
        if world.size != self._size:
            cause = RuntimeError(f"COMM_WORLD has {world.size} ranks, and not {self._size}")
            hint = "put the right one first on PATH, or name it in SEXTON_MPIEXEC"
            raise Failure(f"mpiexec is of another MPI than mpi4py's; {hint}") from cause
        self._rank = world.rank
        self.baseline.take()
        return super()._call(*call)

    def _store(self, attempt: int, ok: bool, value: Any) -> tuple[bool, Stored | None, str]:
        if ok:
            stored = super()._store(attempt, True, None if self._rank else value)
        else:
            if self._rank is not None:
                value.add_note(f"(in MPI rank {self._rank}, on node {os.environ['SEXTON_NODE']})")
            stored = outcomes.store(os.getpid(), False, value, self._config.scratch)
        self._has_failed = not stored[0]
        return stored

    def _send_result(self, result: Frame) -> None:
        if self._has_failed or not self._rank:
            super()._send_result(result)

    def _send_progress(self, attempt: int, value: bytes) -> None:
        if not self._rank:
            super()._send_progress(attempt, value)


def main(path: str, run_dir: str, blobs: str, mark: str, containment: str) -> NoReturn:
    sock = socket.socket(socket.AF_UNIX)
    with short_path(path) as short:
        sock.connect(short)
    _RankProcess(KeeperConfig(run_dir, blobs, mark, KINDS[containment]), sock.detach()).run()
