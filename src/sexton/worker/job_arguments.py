"""What a job among a call's arguments unpickles as: its result, from the node's one copy."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sexton.contain.channel import Payload
from sexton.wire import value_files
from sexton.worker import shared


class StreamEnd(NamedTuple):
    """How the job of a stream stores its result. Its readers get what the generator returned."""

    returned: Any
    was_closed: bool
    pickles: list[bytes]  # of all its values, if it has a key


values: Sequence[Sequence[Payload]] = ()  # of each such job, while a call's arguments are loaded


def _values_at(index: int) -> Sequence[Payload]:
    if shared.loader is None or index >= len(values) or not values[index]:
        raise TypeError("a job stands for its result only in the arguments of a call")
    return values[index]


def load_result(index: int) -> Any:
    """Journals hold pickles that name this function and the next."""
    stored = _values_at(index)[0]
    assert shared.loader
    result = shared.loader(stored)
    return result.returned if type(result) is StreamEnd else result


def load_command(index: int, args: Any) -> Any:
    import subprocess  # slow to import, and every worker imports this module

    output = list(map(_read, _values_at(index)))
    ranks = len(output) // 2
    return subprocess.CompletedProcess(args, 0, b"".join(output[:ranks]), b"".join(output[ranks:]))


def _read(stored: Payload) -> bytes:
    if isinstance(stored, bytes):
        return stored
    from sexton.script import rebuild  # a client of commands comes here, and needs no pickler

    with value_files.open_in_worker(rebuild.directory, stored[0]) as file:
        return file.read(stored[1])
