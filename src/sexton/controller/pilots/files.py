"""The port to which pilots' agents connect, and the files that each pilot has."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

import msgspec

from sexton.contain import rundir
from sexton.controller import tls_listener
from sexton.model.nodes import ControllerSettings
from sexton.model.pilots import PilotRecord
from sexton.model.units import printable
from sexton.store.state_dir import StateDirectory, default_home, write_private
from sexton.wire import tls
from sexton.wire.ticket import PilotConfig

_LOG_TAIL_BYTES = 8192
# srun's own account of a task that failed says less than the task did.
_UNINFORMATIVE = re.compile(r"srun: error: .*task|srun: .*cpu binding|sexton: joined")
_MAX_LINE = 300
_MAX_LOG = 4 << 20
# A private pool's client restarts its controller at once, if it can at all.
_RESTART_S = 30.0
_NO_RESTART_S = 0.5


def read_log(directory: str, limit: int = _MAX_LOG) -> bytes | None:
    """Its end."""
    try:
        with open(f"{directory}/log", "rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - limit))
            return file.read(limit)
    except OSError:
        return None


class PilotFiles:
    def __init__(
        self,
        open_port: tls_listener.OpenPort,
        settings: ControllerSettings,
        state: str | None,
        home: str,
    ) -> None:
        """`home` is the controller's own private directory."""
        self._open_port = open_port
        self._settings = settings
        self._has_state = state is not None
        self._home = home
        # A cluster's nodes share the user's home, but not /tmp.
        self.root = f"{state}/pilots" if state else f"{default_home()}/pilots/{Path(home).name}"
        self._keys = tls_listener.keys_of(StateDirectory(state)) if state else tls.new_keys()
        self.prefix = f"sexton-{tls_listener.service_id(self._keys)[:8]}-"
        self._ports = dict([settings.listen]) if settings.listen else {}
        if not state:
            self._clear_abandoned()

    def _clear_abandoned(self) -> None:
        parent, here = os.path.dirname(self.root), rundir.machine()[0]
        for name in os.listdir(parent) if os.path.isdir(parent) else ():
            with suppress(OSError), open(f"{parent}/{name}/owner") as file:
                host, _, home = file.read().partition("\n")
                if host == here and not os.path.exists(home):
                    shutil.rmtree(f"{parent}/{name}")

    def open(self, host: str, port: int = 0) -> tuple[str, int]:
        """Raises OSError."""
        if self._settings.listen and not port:
            return self._settings.listen
        if host not in self._ports or port not in (0, self._ports[host]):
            context = tls_listener.context(self._keys, self._home)
            self._ports[host] = self._open_port(host, port, context)
        return host, self._ports[host]

    def directory(self, pilot: int | str) -> str:
        return f"{self.root}/{pilot}"

    def prepare(self, pilot: PilotRecord, address: tuple[str, int]) -> None:
        """Raises OSError."""
        directory, request = self.directory(pilot.id), pilot.request
        shutil.rmtree(directory, ignore_errors=True)
        os.makedirs(self.root, 0o700, exist_ok=True)
        os.mkdir(directory, 0o700)
        if not self._has_state:
            write_private(f"{self.root}/owner", os.fsencode(f"{rundir.machine()[0]}\n{self._home}"))
        access = tls_listener.access_for(self._keys, *address)
        closed_s = None if pilot.owner is None else _RESTART_S if self._has_state else _NO_RESTART_S
        config = PilotConfig(
            access, pilot.id, request.agent, request.python, request.time_s,
            self._settings.lease_s, closed_s, request.margin_s,
        )  # fmt: skip
        write_private(f"{directory}/ticket", msgspec.json.encode(config) + b"\n")

    def log(self, pilot: int, limit: int = _MAX_LOG) -> bytes | None:
        return read_log(self.directory(pilot), limit)

    def log_tail(self, pilot: PilotRecord) -> str:
        log = self.log(pilot.id, _LOG_TAIL_BYTES)
        if log is None and not pilot.joined:
            return f"it left no log; if it started, do its nodes share {self.root}?"
        lines = (log or b"").decode(errors="replace").strip().splitlines()
        useful = [line for line in lines if not _UNINFORMATIVE.match(line)]
        last = [line.removeprefix("sexton: ")[:_MAX_LINE] for line in useful[-3:]]
        return printable(" / ".join(last))

    def remove(self, pilot: int, *, keep_log: bool) -> None:
        if keep_log:
            with suppress(OSError):
                os.unlink(f"{self.directory(pilot)}/ticket")
        else:
            shutil.rmtree(self.directory(pilot), ignore_errors=True)

    def close(self) -> None:
        if not self._has_state:
            shutil.rmtree(self.root, ignore_errors=True)
