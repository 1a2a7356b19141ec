"""Groups: jobs that are submitted and handled together, one for each input.

An input has a position in its group, from 1. A retry takes over its input's position and params,
and replaces the earlier job in every count. The id of an input's first job is its origin.
"""

from collections.abc import Iterable, Mapping
from typing import Annotated

import msgspec
from msgspec import Meta

from sexton.model.jobs import ArrayRecord, Id, State

Span = tuple[int, int]  # of ids, with both ends
_PARAMS = msgspec.json.Decoder(dict[str, str])


class GateRecord(ArrayRecord):
    """What jobs that wait for the first `size` inputs of a group have to know of them."""

    size: int
    first_waiter: int  # a job with a lower id has passed an earlier gate of this size
    not_done: int  # of those inputs that have ended


class GroupRecord(ArrayRecord):
    name: str
    first_origin: int
    last_origin: int = 0
    size: int = 0  # the last position
    ended: dict[State, int] = {}  # noqa: RUF012 (msgspec copies it)
    max_running: int = 0
    max_fails: int = 0
    gates: list[GateRecord] = []  # noqa: RUF012
    next_origin: int = 0  # which would go on with the last of its `Positions`
    planned: int = 0  # the inputs of its last run, which submits them only as there is room

    @property
    def unsubmitted(self) -> int:
        return max(0, self.planned - self.size)


class Positions(ArrayRecord):
    """From this position on, a group's origins count up from this one, until the next such."""

    group: str
    position: int
    origin: int


class Numbers(ArrayRecord):
    """Makes one submit stand for a job for each of so many numbers.

    Its texts hold `value_mark` where the number belongs, with a 0 before it if it is to be padded,
    and `position_mark` for the count from 1. Both are long random numerals, so that the client can
    fill its placeholders with them as with any other number.
    """

    first: Id
    count: Annotated[int, Meta(gt=0, le=2**62)]
    digits: Annotated[int, Meta(ge=0, le=4000)]
    value_mark: Annotated[str, Meta(min_length=8)]
    position_mark: Annotated[str, Meta(min_length=8)]

    def value(self, index: int) -> str:
        return str(self.first + index).zfill(self.digits)

    def index_of(self, value: str) -> int | None:
        index = int(value) - self.first if value.isdecimal() and len(value) <= 4000 else -1
        return index if 0 <= index < self.count and self.value(index) == value else None

    def fill(self, text: str, index: int) -> str:
        text = text.replace("0" + self.value_mark, self.value(index))
        text = text.replace(self.value_mark, str(self.first + index))
        return text.replace(self.position_mark, str(index + 1))

    def fill_bytes(self, data: bytes, index: int) -> bytes:
        return self.fill(data.decode("latin-1"), index).encode("latin-1")


def merged(spans: Iterable[Span]) -> list[Span]:
    """In order, and with no id twice."""
    found: list[Span] = []
    for first, last in sorted(spans):
        if found and first <= found[-1][1] + 1:
            found[-1] = found[-1][0], max(found[-1][1], last)
        elif first <= last:
            found.append((first, last))
    return found


def encode_params(params: Mapping[str, str]) -> bytes:
    """They travel and are stored as JSON, which keeps them small until somebody asks."""
    try:
        return msgspec.json.encode(params) if params else b""
    except UnicodeEncodeError:
        return msgspec.json.encode({valid(name): valid(text) for name, text in params.items()})


def decode_params(data: bytes) -> dict[str, str]:
    try:
        return _PARAMS.decode(data) if data else {}
    except (msgspec.DecodeError, UnicodeDecodeError):  # they have no checksum
        return {}


def fold(name: str) -> str:
    """A column's name, as it is compared with what the user typed."""
    return " ".join(name.split()).casefold()


def valid(text: str) -> str:
    """Writes each byte that is not UTF-8 as an escape, such as \\xff."""
    try:
        return text.encode(errors="surrogateescape").decode(errors="backslashreplace")
    except UnicodeEncodeError:
        return text.encode(errors="backslashreplace").decode()
