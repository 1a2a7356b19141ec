"""Passes on what a worker's call prints as it comes, and finds what a crash left unsent."""

from collections.abc import Callable
from contextlib import suppress

from sexton.contain.messages import STACK_OFFSET
from sexton.model.jobs import Outcome, OutputStream
from sexton.protocol.agent import Assign, Relayed
from sexton.store.transfer import read_values

FOLLOW_S = 0.1
_PIECE_BYTES = 1 << 20
_MAX_STACK_BYTES = 32 << 10
STREAMS: tuple[OutputStream, ...] = ("stdout", "stderr")


class OutputRelay:
    def __init__(
        self, pool: int, path_of: Callable[[OutputStream], str], relay: Callable[[Relayed], None]
    ) -> None:
        self._pool = pool
        self._path_of = path_of
        self._relay = relay
        self._attempt = 0
        self._offsets: dict[str, int] = {}

    def _streams(self, assign: Assign) -> tuple[OutputStream, ...]:
        """A nested job's output goes to its parent, and that of several ranks comes in order."""
        if assign.attempt != self._attempt:
            self._attempt, self._offsets = assign.attempt, dict.fromkeys(STREAMS, 0)
        return () if assign.options.parent or assign.options.nodes > 1 else STREAMS

    def _piece(self, assign: Assign, stream: OutputStream, data: bytes) -> Relayed:
        return Relayed(self._pool, stream, data, assign.job, assign.number, self._offsets[stream])

    def read(self, assign: Assign) -> list[Relayed]:
        pieces = []
        for stream in self._streams(assign):
            with suppress(OSError), open(self._path_of(stream), "rb") as file:
                file.seek(self._offsets[stream])
                pieces.append(self._piece(assign, stream, file.read(_PIECE_BYTES)))
        return pieces

    def relay(self, pieces: list[Relayed]) -> None:
        for piece in pieces:
            if piece.data:
                self._offsets[piece.kind] += len(piece.data)
                self._relay(piece)

    def relay_rest(self, assign: Assign, outcome: Outcome, blobs: str) -> None:
        """The outcome may come after the next call's output, and never if the job runs again."""
        for stream in self._streams(assign):
            data = read_values(blobs, outcome.output(stream), self._offsets[stream])
            self.relay([self._piece(assign, stream, data)])


def read_crash_file(path: str) -> tuple[bytes, str]:
    """The unfinished line of a dead worker's stdout, and its stack."""
    with suppress(OSError), open(path, "rb") as file:
        head, stack = file.read(STACK_OFFSET), file.read(_MAX_STACK_BYTES)
        return head[2 : 2 + int.from_bytes(head[:2])], stack.decode(errors="replace")
    return b"", ""
