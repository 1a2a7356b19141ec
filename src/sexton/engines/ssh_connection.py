"""The launcher's side of one host: it logs in, tries again, and talks the host through its start.

The host prints a line when it is ready for each thing that it is sent: its script, the copy of
sexton if it lacks that, and the ticket. All else that it prints, as start-up files may, is logged.
"""

import os
import random
import re
import signal
import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

import msgspec

from sexton.contain import shortage
from sexton.engines import installer
from sexton.engines.node_command import NodeCommand
from sexton.wire import tunnel
from sexton.wire.loop import Callback, Loop, Timer
from sexton.wire.stream import ByteStream
from sexton.wire.ticket import PilotConfig

WANTS_SCRIPT = b"sexton:script\n"
# Whatever the user's configuration says. A master of ours would end the user's own sessions when it
# is killed, and they would hold up its end. A master that exists is still used.
OVERRIDES = (
    "-oControlMaster=no", "-oControlPersist=no", "-oRemoteCommand=none", "-oRequestTTY=no",
    "-oPermitLocalCommand=no", "-oStdinNull=no", "-oSessionType=default",
    "-oForkAfterAuthentication=no",
)  # fmt: skip

# By default sshd begins to drop logins when ten are under way, and a jump host gets them all.
_MAX_LOGINS = 8
_SLOW_LOGIN_S = 20.0  # so that hosts which hang do not keep the others waiting
_FIRST_PAUSE_S, _MAX_PAUSE_S = 0.5, 8.0
_MAX_TEXT_BYTES = 1 << 16
_SSH_FAILED = 255
# How long a login is tried again, by what ssh said. Its status tells no causes apart.
_PATIENCE_S = (
    (rb"Permission denied|Host key verif|authentication failures|Unable to negotiate", 0.0),
    (rb"Bad |bad configuration|^usage:|Can't open user config|not known|prohibited", 0.0),
    (rb"refused|No route|unreachable|resolve|open failed", 8.0),
    (rb"_exchange_identification|banner exchange|Connection (closed|reset)|timed out", 60.0),
    (rb"", 8.0),
)


class LoginPlan(msgspec.Struct):
    """What the engine leaves for its launcher. It is in no command line, as lines may be secret."""

    hosts: list[str]
    scripts: list[bytes]
    has_tunnel: bool
    copy: list[tuple[str, str]]  # for each file of sexton and its dependencies, its name and path


class Logins:
    """What the connections of one pilot share."""

    def __init__(self, loop: Loop, plan: LoginPlan, ticket: bytes) -> None:
        self.loop, self.plan = loop, plan
        config = msgspec.json.decode(ticket, type=PilotConfig)
        config.has_tunnel = plan.has_tunnel
        self.ticket = msgspec.json.encode(config) + b"\n"
        hosts = config.access.hosts
        self.controller = "127.0.0.1" if "127.0.0.1" in hosts else hosts[0], config.access.port
        self._waiting: deque[Callable[[], bool]] = deque()
        self._under_way = 0
        self._archive: bytes | None = None

    def queue(self, log_in: Callable[[], bool]) -> None:
        """If it returns True, `release` must follow."""
        self._waiting.append(log_in)
        self.loop.soon(self._start)

    def release(self) -> None:
        self._under_way -= 1
        self.loop.soon(self._start)

    def _start(self) -> None:
        while self._waiting and self._under_way < _MAX_LOGINS:
            self._under_way += self._waiting.popleft()()

    def archive(self) -> bytes:
        """Raises OSError."""
        self._archive = self._archive or installer.pack(self.plan.copy)
        return self._archive


def _log(text: bytes | bytearray) -> None:
    with suppress(OSError):
        os.write(2, text)


class SshConnection(NodeCommand):
    def __init__(self, argv: list[str], logins: Logins, rank: int, on_end: Callback) -> None:
        super().__init__(argv, logins.ticket, on_end)
        self._logins, self._loop = logins, logins.loop
        self._host, self._script = logins.plan.hosts[rank], logins.plan.scripts[rank]
        self._stage: Literal["login", "set-up", "running"] = "login"
        self._stream: ByteStream | None = None
        self._errors: int | None = None
        self._said = b""  # by ssh, during this login
        self._tunnel: tunnel.ControllerEnd | None = None
        self._is_stopped = self._has_frames = False
        self._first_failure: float | None = None
        self._pause_s = _FIRST_PAUSE_S
        self._retry, self._turn = Timer(self._loop), Timer(self._loop)

    def start(self) -> None:
        self._logins.queue(self._log_in)

    def _log_in(self) -> bool:
        if self._is_stopped:
            return False
        ours, theirs = shortage.retry(socket.socketpair)
        errors, their_errors = shortage.retry(os.pipe)
        with theirs, open(their_errors, "wb"):
            if not self._spawn(theirs.fileno(), theirs.fileno(), their_errors):
                ours.close()
                os.close(errors)
                return False
        self._stream = ByteStream(self._loop, ours, self._on_output, lambda: None)
        self._errors, self._said = errors, b""
        os.set_blocking(errors, False)
        self._loop.watch(errors, self._read_errors)
        self._turn.set(_SLOW_LOGIN_S, self._logins.release)
        return True

    def _end_turn(self) -> None:
        if self._turn.is_set:
            self._turn.clear()
            self._logins.release()

    def _read_errors(self) -> bool:
        data = b""
        with suppress(BlockingIOError):
            if self._errors is not None and not (data := os.read(self._errors, _MAX_TEXT_BYTES)):
                self._loop.watch(self._errors, None)
        if self._stage == "login":
            self._said = (self._said + data)[-_MAX_TEXT_BYTES:]
        else:
            _log(data)
        return bool(data)

    def _on_output(self, buffer: bytearray) -> None:
        while not self._has_frames and (end := buffer.find(b"\n") + 1):
            line = bytes(buffer[:end])
            del buffer[:end]
            self._on_line(line)
        if self._tunnel and self._has_frames:
            try:
                self._tunnel.take(buffer)
            except tunnel.TunnelDamaged:
                self._give_up(f"something on {self._host} has written into the tunnel")
        elif len(buffer) > _MAX_TEXT_BYTES:
            _log(buffer)
            buffer.clear()

    def _on_line(self, line: bytes) -> None:
        assert self._stream
        if line == WANTS_SCRIPT and self._stage == "login":
            self._end_turn()
            self._stage = "set-up"
            _log(self._said)
            self._write(self._script)
        elif line == installer.WANTS_COPY and self._stage == "set-up":
            try:
                self._write(self._logins.archive())
            except OSError as error:
                self._give_up(f"cannot read {error.filename} to copy it: {error.strerror}")
        elif line == installer.WANTS_TICKET and self._stage == "set-up":
            self._stage = "running"
            self._write(self._ticket)
            if self._logins.plan.has_tunnel:
                self._tunnel = tunnel.ControllerEnd(
                    self._loop, self._write, self._logins.controller
                )
        elif line == tunnel.BEGINS and self._tunnel:
            self._has_frames = True
        elif line.strip():
            _log(line)

    def _write(self, data: bytes) -> None:
        if self._stream and not (self._is_stopped or self._stream.closed):
            self._stream.write(data)

    def _give_up(self, why: str) -> None:
        assert self._stream
        _log(os.fsencode(f"sexton: {why}\n"))
        self._stream.close()  # the host takes that for a kill

    def send(self, data: bytes) -> None:
        if self._tunnel:
            self._tunnel.send_word(data)
        elif self._stage == "running":
            self._write(data)
        elif self.status is None and not self._is_stopped:
            self._is_stopped = True
            self._retry.clear()
            if not self._child:
                self._end(0)
            elif self._stage == "login":  # nothing listens yet
                self.signal(signal.SIGKILL)
            elif self._stream:
                self._stream.stop_writing()

    def _on_exit(self, status: int) -> None:
        assert self._stream
        assert self._errors is not None
        self._stream.drain()
        self._stream.close()
        while self._read_errors():
            pass
        self._loop.watch(self._errors, None)
        os.close(self._errors)
        self._errors = None
        self._end_turn()
        if self._tunnel:
            self._tunnel.finish()
        if self._is_stopped:  # before it had a ticket, so it can have left no job
            self._end(0)
        elif self._stage != "login":
            self._end(status)
        elif status != _SSH_FAILED or not self._try_again():
            lines = os.fsdecode(self._said).strip().splitlines()
            _log(os.fsencode("".join(f"{line}\n" for line in lines[:-2])))
            cause = " ".join(lines[-2:]) or "its shell ran no command"
            hint = f"`ssh {self._host} true` must work, and ask nothing"
            _log(os.fsencode(f"sexton: cannot log in to {self._host}: {cause}; {hint}\n"))
            self._end(status or _SSH_FAILED)

    def _try_again(self) -> bool:
        if unknown := re.search(rb"command-line.*Bad configuration option: (\w+)", self._said):
            return self._drop_option(unknown[1].decode())
        now = self._loop.time()
        self._first_failure = self._first_failure or now
        patience_s = next(s for words, s in _PATIENCE_S if re.search(words, self._said, re.M))
        if (left_s := self._first_failure + patience_s - now) <= 0:
            return False
        self._retry.set(min(self._pause_s * random.uniform(0.5, 1), left_s), self.start)
        self._pause_s = min(2 * self._pause_s, _MAX_PAUSE_S)
        return True

    def _drop_option(self, name: str) -> bool:
        """An ssh that is too old for one of our overrides has no such setting to override."""
        for option in set(OVERRIDES).intersection(self.argv):
            if option.lower().startswith(f"-o{name}="):
                self.argv.remove(option)
                self.start()
                return True
        return False
