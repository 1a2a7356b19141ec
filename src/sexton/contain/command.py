"""Starts a command in a clean state, and collects its output in flat memory."""

import errno
import os
import signal
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from sexton.contain import limits, output_files
from sexton.contain.channel import Payload, write_all
from sexton.contain.directories import make_directory

if TYPE_CHECKING:  # clients come here too, and start sooner without the messages
    from sexton.contain.messages import RunCommand

# More output than this goes to a file.
INLINE_BYTES = 16 << 10
_READ_BYTES = 1 << 16
# Python ignores SIGPIPE and SIGXFSZ, and a program would inherit that. The others are named too, as
# glibc makes two system calls for each signal that is left out, and only one for each of these.
_TO_DEFAULT = tuple(map(int, signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}))


class CommandOutput:
    """One stream of a command. It is a pipe, as a file would be emptied by `> /dev/stdout`."""

    def __init__(self, directory: str, name: str, live: bool) -> None:
        self._path = f"{directory}/{name}"
        self._live = live
        self._size = 0
        self._name = name
        self._held = b""
        self._file: int | None = None
        # The write end stays open here too: a command that closes its stream then wakes nobody.
        self.fd, self.write_end = os.pipe()
        os.set_blocking(self.fd, False)
        self.error: OSError | None = None

    def pump(self) -> bool:
        """Moves one piece. Returns False if there was none."""
        try:
            data = os.read(self.fd, _READ_BYTES)
        except BlockingIOError:
            return False
        self._size += len(data)
        small = self._size <= INLINE_BYTES
        try:
            if (self._live or not small) and self.error is None:
                self._spill(data)
        except OSError as error:
            self._live = False
            self._close_file(remove=small)
            self.error = None if small else error
        if small:
            self._held += data
        return True

    def _spill(self, data: bytes) -> None:
        if self._file is None:
            self._file = create_file(self._path)
            data = self._held + data
        write_all(self._file, data)

    def _close_file(self, *, remove: bool) -> None:
        if remove and self._file is not None:
            os.close(self._file)
            self._file = None
            with suppress(OSError):
                os.unlink(self._path)

    def finish(self, *, keep: bool = False) -> Payload:
        """Called once the tree is empty. It waits for no outside process that has the pipe.

        `keep` leaves even a small file, for an agent that will get no report.
        """
        for _ in range(64):  # more than the largest pipe holds
            if not self.pump():
                break
        os.close(self.fd)
        os.close(self.write_end)
        self._close_file(remove=self._size <= INLINE_BYTES and not keep)
        if self._file is None:
            return self._held
        found = os.fstat(self._file)
        try:
            if not found.st_nlink:  # a cleaner has removed it
                copy_file(self._file, self._path)
        except OSError as error:
            self.error = error
            return b""
        finally:
            os.close(self._file)
        return self._name, found.st_size


def create_file(path: str, flags: int = 0) -> int:
    """Also its directory, if a cleaner has removed that."""
    make_directory(os.path.dirname(path))
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC | flags, 0o600)


def copy_file(fd: int, path: str) -> int:
    """The open file need not have a name. Returns its size."""
    copy, size = create_file(path), 0
    try:
        while data := os.pread(fd, 1 << 20, size):
            write_all(copy, data)
            size += len(data)
    finally:
        os.close(copy)
    return size


class CommandSetup(NamedTuple):
    """What a keeper's commands have from their submitter."""

    env: dict[bytes, bytes]
    umask: int | None
    limits: limits.LimitChanges


def start_command(
    command: "RunCommand", setup: CommandSetup, outputs: list[CommandOutput], directory: str
) -> int:
    """Raises OutputFileError, or else OSError that names the program or the directory."""
    ends = {number: output.write_end for number, output in enumerate(outputs, 1)}
    env = setup.env | command.env
    with ExitStack() as stack:
        if command.input is not None:
            ends[0] = _open_input(command.input, directory)
            stack.callback(os.close, ends[0])
        # posix_spawn takes no umask, CPUs, directory or PATH as an argument.
        if setup.umask is not None:
            stack.callback(os.umask, os.umask(setup.umask))
        if command.output_paths:
            ends |= stack.enter_context(output_files.opened(command.output_paths, ends))
        if command.cpus:
            stack.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
            os.sched_setaffinity(0, command.cpus)
        os.chdir(command.cwd)
        os.putenv(b"PATH", env.get(b"PATH", os.defpath))

        def start(argv: list[bytes]) -> int:
            if setup.limits:
                return _start_limited(argv, env, ends, setup.limits)
            actions = [(os.POSIX_SPAWN_DUP2, fd, number) for number, fd in ends.items()]
            return os.posix_spawnp(
                argv[0], argv, env, file_actions=actions, setpgroup=0, setsigdef=_TO_DEFAULT
            )

        try:
            return start(command.argv)
        except OSError as error:
            if error.errno == errno.ENOENT:
                path = env.get(b"PATH", os.defpath.encode())
                program = find_program(command.argv[0], path, command.cwd)
                error.strerror = (program and missing_interpreter(program)) or error.strerror
            if error.errno != errno.ENOEXEC:
                raise
        # A script with no #! line, which shells and xargs run too.
        return start([b"/bin/sh", b"-c", b'exec "$@"', b"sh", *command.argv])


def _start_limited(
    argv: list[bytes], env: dict[bytes, bytes], ends: dict[int, int], wanted: limits.LimitChanges
) -> int:
    """By a fork, which is slower. The keeper must not have these limits even for a moment."""
    import subprocess  # slow to import, and seldom needed

    child = subprocess.Popen(
        argv, env=env, stdin=ends.get(0), stdout=ends.get(1), stderr=ends.get(2),
        close_fds=False, process_group=0, preexec_fn=partial(limits.apply, wanted),
    )  # fmt: skip
    child.returncode = 0  # or `subprocess` would reap it in the keeper's place
    return child.pid


def find_program(name: bytes, path: bytes, cwd: bytes) -> bytes | None:
    """The file that would be run, or else one of that name that is not executable."""
    folders = [b""] if b"/" in name else path.split(b":")
    files = list(filter(os.path.isfile, (os.path.join(cwd, folder, name) for folder in folders)))
    return max(files, key=lambda file: os.access(file, os.X_OK), default=None)


def missing_interpreter(program: bytes) -> str | None:
    """Says so if a script's #! line names nothing. The kernel would blame the script itself."""
    try:
        with open(program, "rb") as file:
            line = file.readline(256)
    except OSError:
        return None
    words = [word for word in line[2:].rstrip(b"\n").replace(b"\t", b" ").split(b" ") if word]
    if not line.startswith(b"#!") or not words:
        return None
    is_by_env = len(words) == 2 and words[0].endswith(b"/env")
    if words[is_by_env].endswith(b"\r"):
        return "it has CRLF line ends, which spoil its #! line; convert it, as with dos2unix"
    if words[0].startswith(b"/") and not os.path.exists(words[0]):
        return f"its #! line names the interpreter {os.fsdecode(words[0])!r}, which does not exist"
    return None


def _open_input(stored: Payload, directory: str) -> int:
    if isinstance(stored, tuple):
        try:
            return os.open(f"{directory}/{stored[0]}", os.O_RDONLY)
        except FileNotFoundError:
            cause = f"the file that held its input was removed from {directory}"
            raise FileNotFoundError(errno.ENOENT, cause) from None
    read_end, write_end = os.pipe()
    write_all(write_end, stored)  # clients send only what fits the smallest pipe
    os.close(write_end)
    return read_end
