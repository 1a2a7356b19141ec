"""Makes a directory again that a cleaner has removed, removes one, and tells one from another."""

import errno
import os
import stat
from contextlib import suppress


def run_prefix() -> str:
    """How the names of this user's run directories begin."""
    return f"sexton-{os.geteuid()}-"


def make_directory(path: str, *, parents: bool = False) -> None:
    """If it is missing. Where anybody could have made it, it must be ours. Raises OSError.

    In a run directory the parents are always made. A state directory that is gone stays gone.
    """
    parent = os.path.dirname(path)
    if not os.path.isdir(path):
        if (parents or f"/{run_prefix()}" in path) and not os.path.isdir(parent):
            make_directory(parent, parents=True)
        with suppress(FileExistsError):
            os.mkdir(path, 0o700)
            with suppress(OSError):
                os.chmod(path, 0o700)  # a worker has its submitter's umask, which may be 177
    if os.lstat(path).st_uid != os.geteuid() and os.stat(parent).st_mode & stat.S_ISVTX:
        raise PermissionError(errno.EACCES, "another user has taken its name", path)


def remove_tree(path: str, parent: int | None = None) -> None:
    """As far as it can. No link is followed. `shutil` would load three compression libraries."""
    with suppress(OSError):
        fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
        try:
            for name in os.listdir(fd):
                try:
                    os.unlink(name, dir_fd=fd)
                except OSError:
                    remove_tree(name, fd)
        finally:
            os.close(fd)
    with suppress(OSError):
        os.rmdir(path, dir_fd=parent)


def inode_of(directory: bytes) -> int:
    """By which two machines tell that they share it. With 0, they cannot.

    Machines that were installed alike have the same one for /tmp, which they do not share.
    """
    with suppress(OSError):
        found = os.stat(directory)
        return 0 if found.st_mode & stat.S_ISVTX else found.st_ino
    return 0
