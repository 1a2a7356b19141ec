"""The controller's end of a job that submits jobs. Its bytes come through its agent."""

import os
from collections.abc import Sequence
from contextlib import suppress

from msgspec import structs

from sexton.controller.controller import Controller, Operation
from sexton.controller.handlers.client import ClientHandler
from sexton.core.events import LendRequested
from sexton.model.jobs import ArrayRecord, Final, Outcome
from sexton.model.units import show_size
from sexton.protocol import client as cp
from sexton.protocol.agent import Tunnel
from sexton.store.transfer import unasked_pieces
from sexton.wire import frames, greetings
from sexton.wire.connection import Peer

_PIECE_BYTES = 1 << 20
# A node is trusted with jobs, not with the service or with this machine.
_ALLOWED = (
    cp.Status,
    cp.ListNodes,
    cp.Explain,
    cp.SignalJobs,
    cp.ShowJob,
    cp.ListJobs,
    cp.ListWorkers,
)


class _Tunnel:
    backlog = 0

    def __init__(self, agent: Peer, number: int) -> None:
        self._agent = agent
        self._number = number
        self._agent.send([Tunnel(number, 0, greetings.line("controller"))])

    def send(self, messages: Sequence[ArrayRecord]) -> None:
        data = frames.encode(messages)
        for at in range(0, len(data), _PIECE_BYTES):
            self._agent.send([Tunnel(self._number, 0, data[at : at + _PIECE_BYTES])])

    def close(self) -> None:
        self._agent.send([Tunnel(self._number, 0, b"")])

    def finish(self) -> None:
        pass


class NestedHandler(ClientHandler):
    def __init__(self, controller: Controller, agent: Peer, number: int, parent: int) -> None:
        super().__init__(controller, _Tunnel(agent, number))
        self._parent = parent
        self._buffer = bytearray()
        self._decoder = frames.Decoder[cp.FromClient](cp.FromClient)
        self._has_greeted = False
        self._uploads: set[str] = set()

    def take(self, data: bytes) -> None:
        self._buffer += data
        try:
            self._has_greeted = self._has_greeted or bool(greetings.take(self._buffer))
            self.receive(self._decoder.take(self._buffer) if self._has_greeted else [])
        except frames.BadFrame:
            self.drop()

    def _handle(self, message: cp.FromClient) -> None:
        controller = self._controller
        if isinstance(message, cp.Lend):
            controller.apply(LendRequested(self._parent, message.lending))
        elif isinstance(message, cp.NestedFileChunk):
            self._store(message)
        elif isinstance(message, cp.Request) and isinstance(message.query, cp.AwaitCpus):
            controller.add_operation(self._await_cpus(message.id))
        elif isinstance(message, cp.Request) and not isinstance(message.query, _ALLOWED):
            self.tell(cp.Response(message.id, None, "a job's own pool cannot do this"))
            controller.loop.soon(controller.settle)
        elif isinstance(message, cp.UseContext | cp.Stop | cp.Watch | cp.Request | cp.Hello):
            super()._handle(message)

    def _await_cpus(self, number: int) -> Operation:
        attempts = self._controller.cluster.attempts
        while (parent := attempts.get(self._parent)) and parent.lent and not parent.lending:
            yield False
        self.tell(cp.Response(number, None))

    def _store(self, piece: cp.NestedFileChunk) -> None:
        """A failure shows when the submit that follows lacks its file."""
        path = f"{self._controller.blobs.incoming}/{piece.name}"
        if piece.name.endswith((".argument", ".file")):
            with (
                suppress(OSError),
                open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file,
            ):
                self._uploads.add(path)
                file.seek(piece.offset)
                file.write(piece.data)

    def _submit(self, batch: list[cp.Submit]) -> None:
        """Children get their parent's surroundings, and so may use the same workers."""
        parent = self._controller.cluster.attempts.get(self._parent)
        if parent and parent.job:
            self._context = parent.job.context
        for submit in batch:
            submit.options = structs.replace(submit.options, parent=self._parent)
            if submit.options.fetch:  # a node may not choose where this machine writes
                submit.options.cwd = parent.job.options.cwd if parent and parent.job else None
        super()._submit(batch)

    def tell(self, message: cp.ToClient) -> None:
        if type(message) is Final and (files := message.outcome.files()):
            outcome, blobs = message.outcome, self._controller.blobs
            is_own = message.job not in self.watched
            try:
                if max(size for _, size in files) > cp.MAX_NESTED_BYTES:
                    raise OSError(f"it is past the limit of {show_size(cp.MAX_NESTED_BYTES)}")
                for name, _ in files:
                    for piece in unasked_pieces(blobs.directory, name):
                        self._peer.send([piece])
            except OSError as error:
                why = f"its result or output cannot be passed to its parent: {error}"
                failed = Outcome(reason="exception", error=why)
                message = structs.replace(
                    message, state="failed", reason="exception", outcome=failed
                )
            if is_own and not self._controller.history.durable:
                self._controller.discard(outcome)
        super().tell(message)

    def drop(self) -> None:
        if self.closed:
            return
        super().drop()
        self._controller.add_operation(self._remove_uploads())

    def _remove_uploads(self) -> Operation:
        """Without a journal, these are the only copies. Content may be another client's too."""
        cluster = self._controller.cluster
        while (
            self._uploads
            and not self._controller.history.durable
            and self._parent in cluster.children
        ):
            yield False
        for path in self._uploads:
            if self._controller.history.durable or path.endswith(".argument"):
                with suppress(FileNotFoundError):
                    os.unlink(path)
