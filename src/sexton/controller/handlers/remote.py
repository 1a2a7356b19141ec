"""The controller's ends of a client on another machine: one for its session, others for files."""

from collections.abc import Sequence
from functools import partial

from sexton.controller.handlers.client import ClientHandler
from sexton.controller.requests.context import RequestContext
from sexton.model.jobs import Final
from sexton.model.tasks import inputs
from sexton.protocol import client as cp
from sexton.protocol import files as fp
from sexton.protocol.agent import FileChunk, ReadFile
from sexton.store.transfer import read_piece
from sexton.store.value_store import ValueStore
from sexton.wire.connection import Peer
from sexton.wire.loop import Loop, Timer

HEARTBEAT_S = 2.0
# A client asks for a few pieces at a time, so one that is this far behind is at fault.
_MAX_FILE_BACKLOG = 64 << 20


class _Heartbeats:
    """By these a client tells a controller with nothing to say from one that is out of reach."""

    def __init__(self, loop: Loop, peer: Peer) -> None:
        self._peer = peer
        self._timer = Timer(loop)
        self.stop = self._timer.clear
        self._timer.set(HEARTBEAT_S, self._beat)

    def _beat(self) -> None:
        if not self._peer.backlog:
            self._peer.send([cp.Heartbeat()])
        self._timer.set(HEARTBEAT_S, self._beat)


class RemoteClientHandler(ClientHandler):
    def __init__(self, ctx: RequestContext, peer: Peer, max_backlog: float) -> None:
        super().__init__(ctx, peer, max_backlog)
        self._store = ctx.controller.store
        self._heartbeats = _Heartbeats(ctx.controller.loop, peer)

    def send(self, message: cp.ToClient) -> None:
        if self._store.fetched.by_job and type(message) is Final:
            self._unsent += self._store.fetched.by_job.get(message.job, ())
        super().send(message)

    def _submit(self, batch: list[cp.Submit]) -> None:
        """What was uploaded for a submit that did not become a job is of no more use."""
        super()._submit(batch)
        for submit in batch:
            for name, _ in inputs(submit.task, None, submit.options):
                self._store.remove_unclaimed(name)

    def drop(self) -> None:
        self._heartbeats.stop()
        super().drop()


class FileHandler:
    """TCP keeps an upload from running ahead, and the client asks for each piece that it reads."""

    def __init__(self, loop: Loop, store: ValueStore, peer: Peer) -> None:
        self._loop, self._store, self._peer = loop, store, peer
        self._heartbeats = _Heartbeats(loop, peer)
        self._error = ""  # the first of the upload that is under way

    def receive(self, messages: Sequence[fp.ToFileStore]) -> None:
        store = self._store
        for message in messages:
            match message:
                case ReadFile() if self._peer.backlog > _MAX_FILE_BACKLOG:
                    self.drop()
                    return
                case ReadFile():
                    self._peer.send([read_piece(store.directory_of(message.name), message)])
                case FileChunk():
                    error = store.write_part(message.name, message.offset, message.data)
                    self._error = self._error or error
                case fp.OfferFiles():
                    self._loop.in_thread(partial(store.wanted, message.files), self._on_wanted)
                case fp.FinishUpload():
                    self._loop.in_thread(partial(store.finish_parts, message.files), self._on_done)
                case fp.RemoveFetched():
                    store.fetched.remove(message.job, message.name)
                    self._on_done("")
                case fp.CheckFetched():
                    kept = store.fetched.by_job.get(message.job, ())
                    is_kept = any(each.archive[0] == message.name for each in kept)
                    self._on_done(f"it is lost from {store.fetched.directory}" * is_kept)

    def _on_wanted(self, offsets: dict[str, int]) -> None:
        self._peer.send([fp.FilesWanted(offsets)])

    def _on_done(self, error: str) -> None:
        self._peer.send([fp.FilesDone(error and (self._error or error))])
        self._error = ""

    def drop(self) -> None:
        self._heartbeats.stop()
        self._peer.close()
