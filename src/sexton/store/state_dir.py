"""A state directory: its files, its lock, and the way to the controller that holds it."""

import fcntl
import os
import socket
import stat
from contextlib import suppress
from typing import TypeVar

import msgspec

from sexton.contain import rundir, shortage
from sexton.contain.process import Process, is_alive
from sexton.model.nodes import AgentId
from sexton.wire.stream import connect_when_present, peer_is_us

T = TypeVar("T")
# The exit status of a controller that found another there.
IN_USE = 4
_LOCAL_LOCKS = {"nolock", "local_lock=all", "local_lock=flock", "localflock"}


class StateError(RuntimeError):
    """Its text is for the user."""


class NoService(StateError):
    pass


class OutOfReach(NoService):
    """It is on another machine, where it may well be running."""


class InUse(StateError):
    pass


class Address(msgspec.Struct):
    socket: str
    pid: int
    start: int
    machine: list[str]
    client: tuple[int, int] | None

    def runs_here(self) -> bool:
        return self.machine == rundir.machine() and is_alive(Process(self.pid, self.start))


class _SpoolHeader(msgspec.Struct):
    agent: AgentId
    run_dirs: list[str] = msgspec.field(name="instances")


def write_private(path: str, data: bytes) -> None:
    """Whole or not at all."""
    temporary = f"{path}.{os.getpid()}.new"
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(temporary)


def _has_local_locks(path: str) -> bool:
    """By the options with which NFS or Lustre is mounted there."""
    with suppress(OSError), open("/proc/self/mountinfo", errors="replace") as mounts:
        device = os.stat(path).st_dev
        ours = f"{os.major(device)}:{os.minor(device)}"
        rows = (row for row in map(str.split, mounts) if row[2] == ours)
        return any(_LOCAL_LOCKS.intersection(row[-1].split(",")) for row in rows)
    return False


def default_home() -> str:
    import platformdirs

    return platformdirs.user_state_dir("sexton")


class StateDirectory:
    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        if path is not None and not os.fspath(path):
            raise StateError("the state directory's name is empty")
        chosen = path or os.environ.get("SEXTON_STATE") or f"{default_home()}/service"
        self.path = os.path.abspath(os.path.expanduser(os.fsdecode(chosen)))
        self.journal = f"{self.path}/journal.db"
        self.blobs = f"{self.path}/blobs"
        self.incoming = f"{self.path}/incoming"
        self.spools = f"{self.path}/spools"
        self.log = f"{self.path}/service.log"

    def prepare(self) -> None:
        try:
            os.makedirs(self.path, 0o700, exist_ok=True)
            found = os.stat(self.path)
            if found.st_uid != os.geteuid():
                raise StateError(f"the state directory {self.path} belongs to another user")
            if stat.S_IMODE(found.st_mode) & 0o077:
                if os.listdir(self.path) and not os.path.isdir(self.blobs):
                    raise StateError(
                        f"{self.path} holds other files and is open to other users; "
                        "give a new or empty directory for the state"
                    )
                os.chmod(self.path, 0o700)
            for directory in (self.blobs, self.incoming, self.spools):
                os.makedirs(directory, 0o700, exist_ok=True)
        except OSError as error:
            cause = (
                "it is not a directory" if isinstance(error, FileExistsError) else error.strerror
            )
            raise StateError(f"cannot use the state directory {self.path}: {cause}") from None

    def lock(self) -> int | None:
        """None if a controller holds it."""
        fd = os.open(f"{self.path}/lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(fd)
            return None
        return fd

    def is_held(self) -> bool | None:
        """Whether any machine has the lock. None if this one would not see another's."""
        try:
            with open(f"{self.path}/lock", "rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            return False
        except OSError:
            return None
        return None if _has_local_locks(self.path) else False

    def holds(self, lock: int) -> bool:
        """False once the directory that was locked has been removed or moved."""
        try:
            return os.path.samestat(os.stat(f"{self.path}/lock"), os.fstat(lock))
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError:  # a network file system may be back soon
            return True

    def read(self, name: str, kind: type[T]) -> T | None:
        try:
            with open(f"{self.path}/{name}", "rb") as file:
                return msgspec.json.decode(file.read(), type=kind)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, msgspec.DecodeError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise StateError(f"cannot read {self.path}/{name}: {cause}") from None

    def write(self, name: str, value: object) -> None:
        write_private(
            f"{self.path}/{name}", msgspec.json.format(msgspec.json.encode(value)) + b"\n"
        )

    def has(self, name: str) -> bool:
        return os.path.exists(f"{self.path}/{name}")

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(f"{self.path}/{name}")

    def address(self) -> Address | None:
        """Where the last controller listened. It is kept in the lock, so a full disk has room."""
        try:
            with open(f"{self.path}/lock", "rb") as file:
                return msgspec.json.decode(file.read(), type=Address)
        except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
            return None
        except OSError as error:
            raise StateError(f"cannot read {self.path}: {error.strerror}") from None

    @staticmethod
    def publish(lock: int, address: Address | None) -> None:
        os.pwrite(lock, msgspec.json.encode(address).ljust(1024), 0)

    def log_tail(self) -> str:
        with suppress(OSError), open(self.log, "rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 1000))
            for line in file.read().splitlines()[-1:]:
                return line.decode(errors="replace").removeprefix("sexton: ")
        return f"see {self.log}"

    def _header_from_anywhere(self, name: str) -> _SpoolHeader | None:
        with (
            suppress(OSError, msgspec.DecodeError),
            open(os.path.join(self.spools, name, "agent"), "rb") as file,
        ):
            return msgspec.msgpack.decode(file.read(), type=_SpoolHeader)
        return None

    def _header(self, name: str) -> _SpoolHeader | None:
        header = self._header_from_anywhere(name)
        return header if header and list(header.agent.machine) == rundir.machine() else None

    def has_spool_of(self, name: str, agent: AgentId) -> bool:
        header = self._header_from_anywhere(name)
        return header is not None and header.agent.spool == agent.spool

    def local_agent(self, name: str) -> Process | None:
        header = self._header(name)
        process = header and Process(header.agent.pid, header.agent.start)
        return process if process and is_alive(process) else None

    def local_names(self) -> list[str]:
        with suppress(OSError):
            return os.listdir(self.spools)
        return []

    def agent_socket(self, spool: str | None) -> str | None:
        """The socket of the agent with this spool, or else of the local one."""
        spools = os.listdir(self.spools) if os.path.isdir(self.spools) else []
        for name in [os.path.abspath(spool)] if spool else spools:
            if self.local_agent(name):
                return f"{self.run_dirs(name)[-1]}/{rundir.AGENT_SOCKET}"
        return None

    def run_dirs(self, name: str) -> list[str]:
        """Where the local agents of that name keep the records of their processes."""
        header = self._header(name)
        return header.run_dirs if header else []

    def dial(self) -> socket.socket:
        """Raises NoService."""
        address = self.address()
        if address is None:
            raise NoService(f"no service runs in {self.path}; start one with `sexton up`")
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.settimeout(None)
            shortage.retry(connect_when_present, sock, address.socket, address.runs_here)
            if peer_is_us(sock):
                return sock
            cause = "belongs to another user"
        except OSError as error:
            cause = "has died; restart it with `sexton up`"
            if address.runs_here():
                cause = f"runs with pid {address.pid}, but cannot be reached: {error.strerror}"
        sock.close()
        raise NoService(f"the service in {self.path} {cause}")
