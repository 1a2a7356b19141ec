"""Opens the files that a job's `stdout` and `stderr` options name, as a shell's `>` does."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from sexton.contain import shortage

OutputPaths = tuple[bytes | None, bytes | None, int]  # of stdout and stderr, and the job's rank

# Opened by name, these would be the keeper's streams, and the service's log would be emptied.
_OWN_STREAMS = {b"/dev/stdout": 1, b"/dev/fd/1": 1, b"/dev/stderr": 2, b"/dev/fd/2": 2}
# Without O_NONBLOCK, a FIFO would keep us until it had a reader.
_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOCTTY | os.O_NONBLOCK


class OutputFileError(Exception):
    """It names the stream and the path. The cause is chained."""

    __cause__: OSError


@contextmanager
def opened(paths: OutputPaths, usual: dict[int, int]) -> Iterator[dict[int, int]]:
    """Yields the descriptors that are to become 1 and 2, for the streams that have a path.

    `usual` has those that the job would get otherwise. Raises OSError only for a shortage.
    """
    stdout, stderr, rank = paths
    fds: dict[int, int] = {}
    with ExitStack() as stack:
        for number, stream, path in ((1, "stdout", stdout), (2, "stderr", stderr)):
            if path is None:
                continue
            if own := _OWN_STREAMS.get(path):
                fd = shortage.retry(os.dup, (usual | fds).get(own, own))
            else:
                fd = _open(stream, _for_rank(path, rank))
            stack.callback(os.close, fd)
            # Two descriptions of one file would write over each other.
            fds[number] = fds[1] if 1 in fds and os.path.sameopenfile(fds[1], fd) else fd
        yield fds


def _mode(path: bytes) -> int:
    with suppress(OSError):
        return os.stat(path).st_mode
    return 0


def _for_rank(path: bytes, rank: int) -> bytes:
    if not rank or stat.S_IFMT(_mode(path)) in (stat.S_IFCHR, stat.S_IFBLK):
        return path
    return b"%s.%d" % (path, rank)


def _open(stream: str, path: bytes) -> int:
    try:
        fd = shortage.retry(_create, path)
    except OSError as error:
        if shortage.is_shortage(error):
            raise
        why = error.strerror
        if error.errno == errno.ENXIO and stat.S_ISFIFO(_mode(path)):
            why = "it is a FIFO that nobody reads; start its reader first"
        what = f"cannot write its {stream} to {os.fsdecode(path)!r}"
        raise OutputFileError(what) from OSError(error.errno, why)
    os.set_blocking(fd, True)
    return fd


def _create(path: bytes) -> int:
    with suppress(FileNotFoundError):
        return os.open(path, _FLAGS, 0o666)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    return os.open(path, _FLAGS, 0o666)
