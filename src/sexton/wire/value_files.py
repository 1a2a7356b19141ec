"""The files of large values. A cleaner of temporary files may remove them, or their directory."""

import time
from contextlib import suppress
from typing import BinaryIO

# So ends the name of a file that its client puts back when it is removed.
REUSED = "-0.argument"
_RESTORE_TIMEOUT_S = 10.0
_POLL_S = 0.02
_given_up: set[str] = set()


class Removed(FileNotFoundError):
    pass


def removed(directory: str) -> Removed:
    error = Removed(f"the file that held it was removed from {directory}")
    error.strerror = str(error)
    return error


def open_in_worker(directory: str, name: str) -> BinaryIO:
    """It waits a while for a file that is to be put back."""
    deadline = time.monotonic() + _RESTORE_TIMEOUT_S
    while True:
        with suppress(FileNotFoundError):
            return open(f"{directory}/{name}", "rb")
        if not name.endswith(REUSED) or name in _given_up:
            raise removed(directory)
        if time.monotonic() > deadline:
            _given_up.add(name)
        time.sleep(_POLL_S)
