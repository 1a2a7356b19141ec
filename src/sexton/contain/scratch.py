"""A slot's scratch directory, which each job finds empty."""

import os
import shutil
from contextlib import suppress


def remove(path: str) -> None:
    """Whatever modes a job gave to what it made. No link is followed."""
    shutil.rmtree(path, ignore_errors=True)
    if not os.path.lexists(path):
        return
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
    """This follows every job, so it costs one look if the job left nothing."""
    try:
        if not os.listdir(path):
            return
    except OSError:
        pass
    remove(path)
    with suppress(OSError):
        os.mkdir(path, 0o700)
