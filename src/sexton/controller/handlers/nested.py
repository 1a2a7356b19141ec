"""The controller's end of a job that submits jobs. Its bytes come through its agent."""

from contextlib import suppress

from msgspec import structs

from sexton.controller.handlers.client import ClientHandler
from sexton.controller.handlers.tunnel import TunnelPeer
from sexton.controller.operations import Operation
from sexton.controller.requests import streams
from sexton.controller.requests.context import RequestContext
from sexton.core.events import LendRequested
from sexton.core.lending import lender
from sexton.model.jobs import Final
from sexton.protocol import client as cp
from sexton.wire import frames, greetings
from sexton.wire.connection import Peer

# A node is trusted with jobs, not with the service or with this machine.
_ALLOWED = (
    cp.Status, cp.ListNodes, cp.Explain, cp.SignalJobs, cp.ShowJob, cp.ListJobs, cp.ListWorkers,
    cp.ListGroups, cp.Yield,
)  # fmt: skip
_AS_ANY_CLIENT = (
    cp.UseContext, cp.Stop, cp.Watch, cp.Request, cp.Hello, cp.Answered, cp.Supply, cp.Pull,
)  # fmt: skip


class NestedHandler(ClientHandler):
    def __init__(self, ctx: RequestContext, agent: Peer, number: int, parent: int) -> None:
        self._tunnel = TunnelPeer(agent, number, ctx.controller.store)
        super().__init__(ctx, self._tunnel)
        self._parent = parent
        self._buffer = bytearray()
        self._decoder = frames.Decoder[cp.FromClient](cp.FromClient)
        self._has_greeted = False
        self._uploads: set[str] = set()

    def receive_bytes(self, data: bytes) -> None:
        self._buffer += data
        try:
            self._has_greeted = self._has_greeted or bool(greetings.take(self._buffer))
            self.receive(self._decoder.take(self._buffer) if self._has_greeted else [])
        except frames.BadFrame:
            self.drop()

    def _handle(self, message: cp.FromClient) -> None:
        if isinstance(message, cp.Lend):
            self._ctx.apply(LendRequested(self._parent, message.lending))
        elif isinstance(message, cp.NestedFileChunk):
            self._upload(message)
            self._tunnel.confirm(len(message.data))
        elif isinstance(message, cp.Received):
            self._tunnel.on_received(message.size)
        elif isinstance(message, cp.Request) and isinstance(message.query, cp.AwaitCpus):
            self._ctx.operations.start(self._await_cpus(message.id))
        elif isinstance(message, cp.Request) and not isinstance(message.query, _ALLOWED):
            self.send(cp.Response(message.id, None, "a job's own pool cannot do this"))
        elif isinstance(message, _AS_ANY_CLIENT):
            super()._handle(message)

    def _response(self, request: cp.Request) -> Operation:
        if isinstance(request.query, cp.Yield):
            answer = yield from streams.pass_on(self._ctx, self._parent, request.query)
            return cp.Response(request.id, answer)
        return (yield from super()._response(request))

    def _await_cpus(self, number: int) -> Operation:
        while (
            (parent := lender(self._cluster, self._parent)) and parent.lent and not parent.lending
        ):
            yield False
        self.send(cp.Response(number, None))

    def _upload(self, piece: cp.NestedFileChunk) -> None:
        """A failure shows when the submit that follows lacks its file."""
        if piece.name.endswith((".argument", ".file")):
            self._uploads.add(piece.name)
            with suppress(OSError):
                self._controller.store.write_upload(piece.name, piece.offset, piece.data)

    def _submit(self, batch: list[cp.Submit]) -> None:
        """Children get their parent's context, and so may use the same workers."""
        parent = self._cluster.attempts.get(self._parent)
        if parent and parent.job:
            actor = self._cluster.jobs.get(parent.job.options.actor)
            self._context = (actor or parent.job).context
        for submit in batch:
            submit.options = structs.replace(submit.options, parent=self._parent)
            if submit.options.fetch:  # a node may not choose where this machine writes
                submit.options.cwd = parent.job.options.cwd if parent and parent.job else None
        super()._submit(batch)

    def send(self, message: cp.ToClient) -> None:
        if type(message) is Final and message.outcome.files() and not self.closed:
            if message.job not in self.watched:
                self._controller.store.release_after_commit(message.outcome)
            message = self._tunnel.with_files(message)
        super().send(message)

    def drop(self) -> None:
        if self.closed:
            return
        super().drop()
        self._ctx.operations.start(self._remove_uploads())

    def _remove_uploads(self) -> Operation:
        """Not before the children have ended, as these may be the only copies."""
        while self._uploads and self._parent in self._cluster.children:
            yield False
        for name in self._uploads:
            self._controller.store.remove_upload(name)
