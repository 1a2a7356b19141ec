"""Starts fork servers. It imports little, so that one can start before all else is imported."""

import os
import resource
import socket
from collections.abc import Hashable
from contextlib import ExitStack
from typing import NamedTuple

from sexton.contain import channel, rundir, spawn
from sexton.contain.containment import MARK_WIDTH, marks

# Read only while an interpreter starts, so a worker needs a fork server that started with them.
_AT_STARTUP = (b"PYTHON", b"LD_", b"DYLD_", b"LC_", b"LANG", b"MALLOC_", b"GLIBC_", b"HOME")
# These name one worker's scratch directory, and must not keep workers from sharing a server.
SCRATCH_VARIABLES = ("OMPI_MCA_orte_tmpdir_base", "PRTE_MCA_prte_tmpdir_base")
_Env = dict[bytes, bytes]


class ServerSpec(NamedTuple):
    key: Hashable  # servers with the same one are interchangeable
    argv: list[str]
    env: _Env


class StartedServer(NamedTuple):
    key: Hashable
    pid: int
    socket: socket.socket


class ServerSpecs:
    def __init__(self, run_dir: str, blobs: str, containment: str) -> None:
        """Make it before the limit on open files is raised: keepers get the old one."""
        open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._settings = run_dir, blobs, containment, open_files
        self._marks = marks() | {rundir.mark_name(run_dir).encode(): b"0" * MARK_WIDTH}

    def for_commands(self) -> ServerSpec:
        argv = spawn.argv(spawn.COMMAND_FORK_SERVER, *self._settings)
        return ServerSpec(None, argv, dict(os.environb))

    def for_workers(
        self, python: str, flags: list[str], path: list[str], env: _Env, preload: object = None
    ) -> ServerSpec:
        env = {k: v for k, v in env.items() if os.fsdecode(k) not in SCRATCH_VARIABLES}
        # What is preloaded may read any variable, such as the number of its threads.
        used = frozenset(item for item in env.items() if preload or item[0].startswith(_AT_STARTUP))
        process = spawn.WORKER_FORK_SERVER, self._settings, preload
        argv = spawn.argv(*process, python=python, flags=flags, first_on_path=path)
        return ServerSpec((python, tuple(flags), used, ascii(preload)), argv, env)

    def start(self, spec: ServerSpec) -> StartedServer:
        # Our client may itself be a job, and an audit must not take our keepers for its leftovers.
        env = {name: value for name, value in spec.env.items() if name != b"SEXTON_JOB"}
        env |= self._marks
        ours, theirs = socket.socketpair()
        with theirs, ExitStack() as on_failure:
            on_failure.callback(ours.close)
            assert theirs.fileno() != channel.FORK_SERVER_FD
            handed = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), channel.FORK_SERVER_FD)]
            pid = os.posix_spawn(spec.argv[0], spec.argv, env, file_actions=handed, setpgroup=0)
            on_failure.pop_all()
        return StartedServer(spec.key, pid, ours)
