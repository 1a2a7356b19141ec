"""The files of large values. A cleaner of temporary files may remove them, or their directory."""

import re
import time
from contextlib import suppress
from typing import BinaryIO

# So ends the name of a file that its client puts back when it is removed.
REUSED = "-0.argument"
_RESTORE_TIMEOUT_S = 10.0
_POLL_S = 0.02
_given_up: set[str] = set()


def remote_name(owner: int, token: str, *, reused: bool) -> str:
    """For a file of a client on another machine, whose pid would mean nothing here."""
    return f"c{owner:x}-{token}{REUSED if reused else '.argument'}"


def remote_owner(name: str) -> int | None:
    found = re.match(r"c([0-9a-f]+)-", name)
    return int(found[1], 16) if found else None


class Removed(FileNotFoundError):
    pass


class Unreachable(ConnectionError):
    """The file is with a service on another machine. It may be asked for again."""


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
