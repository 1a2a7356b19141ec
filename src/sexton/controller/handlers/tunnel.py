"""What the controller sends to a job that submits jobs, no faster than that job reads it.

Messages keep their order, and the files of a child go ahead of its end. Until their turn comes they
stay on the disk, so neither the controller nor the agent holds more of them than the window.
"""

from collections import deque
from collections.abc import Iterator, Sequence

from msgspec import structs

from sexton.model.jobs import ArrayRecord, Final, Outcome
from sexton.model.units import show_size
from sexton.protocol import client as cp
from sexton.protocol.agent import Tunnel
from sexton.store.transfer import unasked_pieces
from sexton.store.value_store import ValueStore
from sexton.wire import frames, greetings
from sexton.wire.connection import Peer

_PIECE_BYTES = 1 << 20
_MAX_BATCH = 16  # messages, each of which may hold small values


def _not_passed(final: Final, error: OSError) -> Final:
    why = f"its result or output cannot be passed to its parent: {error}"
    failed = Outcome(reason="exception", error=why)
    return structs.replace(final, state="failed", reason="exception", outcome=failed)


class TunnelPeer:
    backlog = 0

    def __init__(self, agent: Peer, number: int, store: ValueStore) -> None:
        self._agent = agent
        self._number = number
        self._store = store
        self._queue: deque[ArrayRecord] = deque()
        self._pins: dict[int, list[tuple[str, str]]] = {}  # by the `id` of a Final to be sent
        self._transfer: Iterator[ArrayRecord] = iter(())
        self._on_its_way = 0  # bytes
        self._agent.send([Tunnel(number, 0, greetings.line("controller"))])

    def with_files(self, final: Final) -> Final:
        """Returns what to send for it. Its files may be released from now on."""
        files, pins = final.outcome.files(), []
        try:
            if max(size for _, size in files) > cp.MAX_NESTED_BYTES:
                raise OSError(f"it is past the limit of {show_size(cp.MAX_NESTED_BYTES)}")
            for name, _ in files:
                pins.append((self._store.pin(name), name))
        except OSError as error:
            self._unpin(pins)
            return _not_passed(final, error)
        final = structs.replace(final)
        self._pins[id(final)] = pins
        return final

    def _unpin(self, pins: list[tuple[str, str]]) -> None:
        for pinned, _ in pins:
            self._store.unpin(pinned)

    def send(self, messages: Sequence[ArrayRecord]) -> None:
        self._queue += messages
        self._go_on()

    def confirm(self, size: int) -> None:
        """It passes all that waits, or the two directions could wait for each other."""
        self._write([cp.Received(size)])

    def on_received(self, size: int) -> None:
        self._on_its_way = max(0, self._on_its_way - size)
        self._go_on()

    def _go_on(self) -> None:
        queue = self._queue
        while self._on_its_way < cp.NESTED_WINDOW_BYTES:
            if piece := next(self._transfer, None):
                self._write([piece])
            elif not queue:
                return
            elif type(queue[0]) is Final and id(queue[0]) in self._pins:
                self._transfer = self._files_and(queue[0])
                queue.popleft()
            else:
                batch = [queue.popleft()]
                while queue and len(batch) < _MAX_BATCH and id(queue[0]) not in self._pins:
                    batch.append(queue.popleft())
                self._write(batch)

    def _files_and(self, final: Final) -> Iterator[ArrayRecord]:
        last = final
        try:
            for pinned, name in self._pins[id(final)]:
                yield from unasked_pieces(f"{self._store.directory}/{pinned}", name)
        except OSError as error:
            last = _not_passed(final, error)
        self._unpin(self._pins.pop(id(final)))
        yield last

    def _write(self, messages: Sequence[ArrayRecord]) -> None:
        data = frames.encode(messages)
        self._on_its_way += len(data)
        for at in range(0, len(data), _PIECE_BYTES):
            self._agent.send([Tunnel(self._number, 0, data[at : at + _PIECE_BYTES])])

    def close(self) -> None:
        self._queue.clear()
        self._transfer = iter(())
        while self._pins:
            self._unpin(self._pins.popitem()[1])
        self._agent.send([Tunnel(self._number, 0, b"")])

    def finish(self) -> None:
        pass
