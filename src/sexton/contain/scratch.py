"""A slot's scratch directory, which each job finds empty."""

import os
import time
from contextlib import suppress

from sexton.contain.directories import make_directory

# Any change to a directory moves its time. This one is recent, so that cleaners of /tmp spare it.
_UNTOUCHED = int(time.time()) - 2


def remove(path: str) -> None:
    """Whatever modes a job gave to what it made. No link is followed."""
    with suppress(OSError):
        os.rmdir(path)
    if not os.path.lexists(path):
        return
    import shutil  # slow to import, and seldom needed

    with suppress(OSError):
        if os.path.islink(path) or not os.path.isdir(path):
            os.unlink(path)
            return
        os.chmod(path, 0o700)
        for parent, names, _ in os.walk(path):
            for name in names:
                if not os.path.islink(f"{parent}/{name}"):
                    os.chmod(f"{parent}/{name}", 0o700)
    shutil.rmtree(path, ignore_errors=True)


def renew(path: str) -> None:
    """This goes with every job, so it costs one look if nothing has changed there."""
    try:
        found = os.stat(path)
        if found.st_mtime == _UNTOUCHED and found.st_mode & 0o777 == 0o700:
            return
    except OSError:
        pass
    remove(path)
    with suppress(OSError):
        make_directory(path)
        os.utime(path, (_UNTOUCHED, _UNTOUCHED))
