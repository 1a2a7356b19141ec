"""What a worker does in place of a call that has `mpi`: it looks after the ranks on its node.

On the job's first node it runs `mpiexec`, and on the others the server through which that reaches
them. Each rank is a worker of its own (`mpi_rank.py`), to which this one plays the agent.
"""

import os
import selectors
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NoReturn

from sexton.contain import containment, limits, messages, output_files, shortage, spawn, startup
from sexton.contain.channel import Channel, ClaimPipe, Frame
from sexton.contain.keeper import KeeperConfig
from sexton.contain.messages import RESULT, WorkerSetup
from sexton.wire.stream import BACKLOG, short_path
from sexton.worker import output

# MPI starts the same words on every node, so what differs between nodes comes in a variable.
_RANK_COMMAND = b"SEXTON_MPI_RANK"
_IN_EACH_RANK = [b"/bin/sh", b"-c", b'eval "exec $%s"' % _RANK_COMMAND]
_OUTPUT_PATHS = 9  # its place in a call's frame


def _mpiexec(env: dict[bytes, bytes]) -> list[str]:
    """One that was installed beside this Python belongs to the MPI that its mpi4py finds."""
    if chosen := env.get(b"SEXTON_MPIEXEC"):
        return shlex.split(os.fsdecode(chosen))
    path = f"{sys.prefix}/bin:" * (sys.prefix != "/usr") + os.fsdecode(env.get(b"PATH", b""))
    return [shutil.which("mpiexec", path=path) or shutil.which("mpirun", path=path) or "mpiexec"]


class MpiNode:
    def __init__(self, config: KeeperConfig, setup: WorkerSetup, agent: Channel) -> None:
        self._config = config
        self._setup = setup
        self._agent = agent
        self._selector = selectors.DefaultSelector()
        self._first_result: Frame | None = None  # of rank 0, if that is here
        self._began = time.monotonic()
        self._logs = output.Logs(setup.logs, config.blobs) if setup.logs else None

    def run(self, frames: Iterator[Frame], claims: ClaimPipe) -> NoReturn:
        self._agent.send(messages.encode(messages.WorkerReady()))
        for call in frames:
            if claims.claim(call[0]):
                self._call, self._began = call, time.monotonic()
                self._serve()
        os._exit(0)

    def _serve(self) -> NoReturn:
        """The ranks get their own SIGTERM, and may still have something to say."""
        wakeup, _ = startup.signal_pipe()
        for signum in (signal.SIGTERM, signal.SIGCHLD):
            signal.signal(signum, lambda *_: None)
        try:
            listener, path = socket.socket(socket.AF_UNIX), f"{self._config.scratch}/.ranks"
            with short_path(path) as short:
                listener.bind(short)
            listener.listen(BACKLOG)
            child = shortage.retry(self._start, path)
        except (OSError, ValueError, output_files.OutputFileError) as error:
            hint = "install MPI and mpi4py on the nodes, or name the launcher in SEXTON_MPIEXEC"
            is_missing = isinstance(error, FileNotFoundError) and error.filename != self._setup.cwd
            self._fail(f"its MPI ranks cannot start: {error}" + f"; {hint}" * is_missing)
        self._selector.register(listener, selectors.EVENT_READ)
        self._selector.register(wakeup, selectors.EVENT_READ)
        while ready := self._selector.select(None if child.poll() is None else 0):
            for key, _ in ready:
                if key.fileobj is listener:
                    self._greet(Channel(shortage.retry(listener.accept)[0].detach()))
                elif key.data:
                    self._receive(key.data)
                else:
                    os.read(wakeup, 4096)
        if child.returncode == 0 and self._first_result:
            self._finish(self._first_result)
        if child.returncode == 0:
            self._fail("mpiexec ended well, but rank 0 gave no result on the job's first node")
        os._exit(child.returncode if child.returncode > 0 else 128 - child.returncode)

    def _start(self, path: str) -> subprocess.Popen[bytes]:
        setup, config, call = self._setup, self._config, self._call
        arguments = path, config.run_dir, config.blobs, config.mark, config.containment.name
        first_on_path = list(map(os.fsdecode, setup.path))
        rank = spawn.argv(spawn.MPI_RANK, *arguments, first_on_path=first_on_path)
        env = setup.env | containment.marks() | {_RANK_COMMAND: os.fsencode(shlex.join(rank))}
        env[b"SEXTON_JOB"] = b"%d" % call[1]
        count = str(setup.mpi_ranks)
        argv = setup.mpi_server or [
            *map(os.fsencode, [*_mpiexec(env), "-n", count]),
            *_IN_EACH_RANK,
        ]
        limits.apply(limits.changes(setup.limits))
        paths = call[_OUTPUT_PATHS] if len(call) > _OUTPUT_PATHS else None
        with output_files.opened(paths or (None, None, 0), {}) as fds:
            return subprocess.Popen(
                argv, env=env, cwd=setup.cwd, stdout=fds.get(1), stderr=fds.get(2)
            )

    def _greet(self, rank: Channel) -> None:
        """Their output comes through `mpiexec`."""
        call = list(self._call)
        call[_OUTPUT_PATHS : _OUTPUT_PATHS + 1] = [None] * (len(call) > _OUTPUT_PATHS)
        rank.send(tuple(self._setup._replace(logs=None, crash_file=None)))
        rank.send(tuple(call))
        self._selector.register(rank.fd, selectors.EVENT_READ, rank)

    def _receive(self, rank: Channel) -> None:
        frames = rank.receive()
        if frames is None:
            self._selector.unregister(rank.fd)
        for frame in frames or ():
            match messages.decode(frame, messages.FROM_WORKER):
                case messages.InitializerFailed(traceback):
                    self._fail(f"the initializer failed in an MPI rank\n{traceback}")
                case messages.NotStarted(why):
                    self._fail(f"an MPI rank could not start: {why}")
                case messages.RelayToClient() | messages.CallProgress():
                    self._agent.send(frame)
                case None:
                    self._on_result(frame)

    def _on_result(self, result: Frame) -> None:
        """Of the ranks that succeed, only rank 0 sends one."""
        _, attempt, usage, ok, stored, *rest = result
        if ok:
            self._first_result = result
            return
        if type(stored) is tuple:  # each rank that fails has a file of its own
            name = f"{attempt}.result"
            shutil.move(f"{self._config.scratch}/{stored[0]}", f"{self._config.blobs}/{name}")
            stored = name, stored[1]
        self._finish((RESULT, attempt, usage, ok, stored, *rest))

    def _fail(self, error: str) -> NoReturn:
        text = error.encode(errors="backslashreplace").decode()
        self._finish((RESULT, self._call[0], None, False, None, text, 0, True, None))

    def _finish(self, result: Frame) -> NoReturn:
        """It is the worker's last, so the agent now has the keeper end all that is left."""
        _, attempt, _, ok, stored, error, _, _, _, *more = result
        times = os.times()
        usage = time.monotonic() - self._began, times.children_user + times.children_system, 0
        if not ok and type(stored) is not tuple:
            with suppress(FileNotFoundError):
                os.unlink(f"{self._config.blobs}/{attempt}.result")
        printed = self._logs.take(attempt) if self._logs else None
        self._agent.send((RESULT, attempt, usage, ok, stored, error, 0, True, printed, *more))
        while self._agent.receive() is not None:
            pass
        os._exit(0)
