"""What an engine starts on each node: a small guard over the node's agent.

The agent may be frozen, and an engine may give little time. The guard turns whatever reaches it
into an orderly end or a forced one, and exits only when the agent and all that it ran are gone.

    SIGTERM               cancel, and force in time for the engine's SIGKILL
    "cancel" on stdin     cancel
    SIGUSR2, "kill" on stdin, or the end of a stdin that brought the ticket: force

With a tunnel, stdin and stdout carry those words and the agent's connection, in frames.
"""

import os
import shutil
import signal
import sys
from contextlib import suppress

import msgspec

from sexton.agent import spool
from sexton.contain import rundir, shortage, spawn
from sexton.contain.containment import containment
from sexton.contain.startup import say, start_clean
from sexton.engines import enclosing
from sexton.model.jobs import UNIT
from sexton.store.run_directory import RunDirectory
from sexton.store.state_dir import write_private
from sexton.wire.loop import Loop, Timer
from sexton.wire.ticket import PilotConfig
from sexton.wire.tunnel import HostEnd, TunnelDamaged

# An agent that is forced has this long to report, before it is killed itself.
_FORCE_TIMEOUT_S = 1.0


class _PilotGuard:
    def __init__(self, config: PilotConfig, rank: int, stdin: int | None) -> None:
        self.loop = loop = Loop()
        self.status = 1
        self._tunnel = self._open_tunnel(config) if config.has_tunnel else None
        self._input = bytearray()
        self._run_dir, _ = rundir.create()
        self._config = config
        self._directory = RunDirectory(loop, self._run_dir)
        self._directory.on_check.append(self._write_ticket)
        self._rank = rank
        self._forced = self._cleaning_up = False
        self._timer = Timer(loop)
        for signum in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            loop.on_signal(signum, self._on_term)
        loop.on_signal(signal.SIGUSR2, self._force)
        loop.on_signal(signal.SIGUSR1, lambda: None)
        loop.on_signal(signal.SIGCHLD, self._reap)
        if stdin is not None:
            loop.watch(stdin, lambda: self._on_input(stdin))
        self._start()

    def _open_tunnel(self, config: PilotConfig) -> HostEnd:
        try:
            tunnel = HostEnd(self.loop, lambda: self._signal(signal.SIGTERM), self._force)
        except OSError as error:
            say(f"the tunnel needs a port on loopback on {os.uname().nodename}: {error.strerror}")
            sys.exit(2)
        config.access.hosts, config.access.port = ["127.0.0.1"], tunnel.port
        return tunnel

    def _write_ticket(self) -> None:
        if not os.path.exists(path := f"{self._run_dir}/ticket"):
            write_private(path, msgspec.json.encode(self._config))

    def _start(self) -> None:
        self._directory.check()
        arguments = self._run_dir, self._rank, self._cleaning_up, os.getpid()
        argv = spawn.argv(spawn.PILOT_AGENT, *arguments)
        self._pid = shortage.retry(os.posix_spawn, argv[0], argv, os.environ)

    def _signal(self, *signals: int) -> None:
        for signum in signals:
            os.kill(self._pid, signum)  # our child, and not yet reaped

    def _on_input(self, stdin: int) -> None:
        data = os.read(stdin, 1 << 18)
        if data and self._tunnel:
            self._input += data
            try:
                self._tunnel.take(self._input)
                return
            except TunnelDamaged:
                say("the tunnel is damaged")
                data = b""
        if not data:
            self.loop.watch(stdin, None)
        if not data or b"kill" in data:
            self._force()
        else:
            self._signal(signal.SIGTERM)

    def _on_term(self) -> None:
        self._signal(signal.SIGTERM, signal.SIGCONT)
        if not self._timer.is_set and (wait_s := enclosing.kill_wait_s()) is not None:
            self._timer.set(max(wait_s / 2, wait_s - 3 * _FORCE_TIMEOUT_S), self._force)

    def _force(self) -> None:
        if not self._forced:
            self._forced = True
            self._signal(signal.SIGUSR2, signal.SIGCONT)
            self._timer.set(_FORCE_TIMEOUT_S, lambda: self._signal(signal.SIGKILL))

    def _reap(self) -> None:
        pid, status = os.waitpid(self._pid, os.WNOHANG) if self._pid else (0, 0)
        if not pid:
            return
        returncode = os.waitstatus_to_exitcode(status)
        if not self._cleaning_up:
            self.status = returncode if returncode >= 0 else 128 - returncode
        header = spool.read_header(f"{self._run_dir}/spool")
        if returncode < 0 and header and not (self._forced or self._cleaning_up):
            say(f"the agent was killed by signal {-returncode}")
            self._cleaning_up = True
            self._start()
            return
        for path in header.run_dirs if header else ():
            if pids := rundir.clear_own(path):
                say(f"pid {', '.join(map(str, pids))} outlived SIGKILL")
        shutil.rmtree(self._run_dir, ignore_errors=True)
        if self._tunnel:
            self._tunnel.finish()
        os._exit(self.status)


def _read_line(fd: int) -> bytes:
    """Not a byte more, as `cancel` or `kill` may follow it."""
    line = bytearray()
    while not line.endswith(b"\n") and (byte := os.read(fd, 1)):
        line += byte
    return bytes(line)


def main() -> None:
    rank, path = int(sys.argv[-2]), sys.argv[-1]
    stdin = os.dup(0) if path == "-" else None
    try:
        with open(stdin or path, "rb", closefd=not stdin) as file:
            if not (ticket := _read_line(file.fileno())) and stdin:
                sys.exit(0)  # the pilot was stopped on the way here
            config = msgspec.json.decode(ticket, type=PilotConfig)
    except OSError as error:
        say(f"cannot read {path}: {error.strerror}; the nodes must share that directory")
        sys.exit(2)
    except msgspec.DecodeError as error:
        say(f"the ticket is not for this version of sexton: {error}")
        sys.exit(2)
    version = "{}.{}".format(*sys.version_info)
    if version != config.python:
        where = f"{sys.executable} on {os.uname().nodename}"
        say(f"{where} is Python {version}, but the pilot was added with Python {config.python}")
        sys.exit(2)
    start_clean([])
    try:
        containment(config.setup.containment).check_allowed()
    except ValueError as error:
        say(f"on {os.uname().nodename}, {error}")
        sys.exit(2)
    with suppress(KeyError):
        config.setup.cpus = config.setup.cpus or int(os.environ["SEXTON_PILOT_CPUS"]) * UNIT
    _PilotGuard(config, rank, stdin).loop.run()


if __name__ == "__main__":
    main()
