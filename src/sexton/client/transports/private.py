"""The processes of a pool that has a controller to itself."""

import io
import os
import socket
import subprocess
import sys
from contextlib import suppress

import msgspec

from sexton.client.transports import base, launch
from sexton.contain import rundir, shortage, spawn
from sexton.contain.containment import containment
from sexton.contain.directories import remove_tree
from sexton.model.nodes import ControllerSettings
from sexton.model.units import show_returncode
from sexton.store.client_store import TemporaryClientStore


class PrivateTransport(base.Transport):
    """With no state directory. Controller and agent share one process, which is not restarted."""

    is_private = True

    def __init__(
        self, settings: ControllerSettings, output: launch.Output, for_commands: bool
    ) -> None:
        owner = launch.make_private(settings)
        self._directory, lock = rundir.create()
        self._lock = base.above_stdio(lock)
        ours, theirs = map(base.blocking_socket, socket.socketpair())
        super().__init__(owner, TemporaryClientStore(self._directory), ours)
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        likely = settings.setup and ("commands" if for_commands else flags)  # the first fork server
        fds, encoded = (theirs.fileno(), self._lock), msgspec.json.encode(settings)
        try:
            with theirs:
                kind = containment(settings.setup.containment if settings.setup else None).name
                argv = spawn.argv(spawn.PRIVATE_POOL, *fds, self._directory, encoded, likely, kind)
                self._process = launch.start(argv, fds, output)
        except BaseException:
            remove_tree(self._directory)
            self.close_fds()
            raise

    def abandon(self) -> None:
        self._process.kill()

    def wait_closed(self) -> str:
        returncode = self._process.wait()
        # With SIGCHLD ignored the status is lost and reads as 0, but a record shows a keeper.
        if returncode == 0 and not rundir.records(self._directory):
            remove_tree(self._directory)
        elif returncode != rundir.STUCK_STATUS:
            rundir.clear(self._directory)
        orderly = returncode in (0, rundir.STUCK_STATUS)
        return "" if orderly else f"its controller ended, with {show_returncode(returncode)}"

    def close_fds(self) -> None:
        super().close_fds()
        os.close(self._lock)


def _file_of(stream: object, standard: int) -> int:
    """The descriptor that a fork would print to, also under `contextlib.redirect_stdout`."""
    file = getattr(stream, "file", stream)  # tempfile wraps its files
    with suppress(OSError, ValueError):
        return file.fileno() if isinstance(file, io.TextIOWrapper) else standard
    return standard


def start_private(
    settings: ControllerSettings, state: str | os.PathLike[str] | None, output: launch.Output = None
) -> base.Transport:
    """`output` replaces the stdout and stderr that workers and uncaptured commands get."""
    for_commands, redirected = bool(output), (_file_of(sys.stdout, 1), _file_of(sys.stderr, 2))
    output = output or (redirected if redirected != (1, 2) else None)
    with shortage.naming_the_limit("the pool cannot start"):
        if state is None:
            return PrivateTransport(settings, output, for_commands)
        from sexton.client.transports.service import JournaledTransport
        from sexton.store.state_dir import StateDirectory

        return JournaledTransport(StateDirectory(state), settings, output)
