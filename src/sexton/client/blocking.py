"""Drives a client's session without threads, for the command line and the web page."""

import math
import select
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import msgspec

from sexton.client.reused_keys import ReusedKeys
from sexton.client.session import ClientSession
from sexton.client.transports import base
from sexton.client.transports.endpoint import Endpoint
from sexton.contain.startup import say
from sexton.model.jobs import Context, OutputStream
from sexton.model.units import printable
from sexton.protocol import client as cp
from sexton.store.client_store import ClientStore
from sexton.store.state_dir import NoService, StateDirectory, StateError
from sexton.wire import frames, greetings

if TYPE_CHECKING:
    from sexton.store.remote_store import RemoteClientStore

# How long a command that was cut off waits for the next controller.
_ABSENT_S = 10.0
_PROBE_S = 1.0
_FOLLOW_S = 0.1

Ask = Callable[[cp.Query], Any]


class OtherProtocol(StateError):
    def __init__(self, mismatch: greetings.Mismatch) -> None:
        super().__init__(str(mismatch))
        self.protocol = mismatch.protocol


class BlockingClient:
    """Raises StateError for all that is the user's to mend, and TimeoutError at its deadline."""

    def __init__(
        self,
        where: Endpoint | StateDirectory,
        timeout_s: float | None = None,
        *,
        persists: bool = False,
    ) -> None:
        """With `persists`, it waits for a controller that died, however long that takes."""
        self.endpoint = Endpoint.of(where)
        self.deadline = None if timeout_s is None else time.monotonic() + timeout_s
        self._persists = persists
        self._session = ClientSession[None](owner := base.new_owner(), follows_jobs=False)
        self._remote_store: RemoteClientStore | None = None
        self._connect()
        self.place = self.endpoint.place
        self.store = self._open_store(owner)
        self._reused_keys = ReusedKeys(self.store)

    def _open_store(self, owner: int) -> ClientStore:
        if dialer := self.endpoint.dialer:
            from sexton.client.transports.tls import PatientSource
            from sexton.store.remote_store import RemoteClientStore

            source = PatientSource(dialer, math.inf if self._persists else _ABSENT_S)
            self._remote_store = RemoteClientStore(source, dialer.service, owner)
            return self._remote_store
        directory = self.endpoint.directory
        assert directory
        return ClientStore(directory.blobs, directory.incoming)

    @property
    def unfinished(self) -> str | None:
        """Once the controller has said that it is going down: what may still be running."""
        notice = self._session.shutting_down
        return notice.unfinished if notice else None

    def _connect(self) -> None:
        self._socket = self.endpoint.dial()
        self._buffer = bytearray()
        self._inbox: deque[cp.ToClient] = deque()
        self._decoder = frames.Decoder[cp.ToClient](cp.ToClient)
        self._greeting, self._greeted = greetings.line("client"), False
        self._session.resume()
        if self.endpoint.dialer:  # a controller hangs up on a peer that is slow to greet
            base.send_all(self._socket, self._greeting)
            self._greeting = b""
        if self._remote_store:
            self._remote_store.on_reconnected()

    def close(self) -> None:
        self._socket.close()
        self.store.close()

    def has_ended(self) -> bool:
        """For a client that has been idle: whether its controller has hung up meanwhile."""
        self.deadline = None
        try:
            while not self._is_silent(0):
                self._receive()
        except (ConnectionError, StateError):
            return True
        return False

    def _flush(self) -> None:
        if messages := self._session.take_outgoing():
            if self._remote_store and (
                error := self._remote_store.upload_for(messages, lambda: True)
            ):
                raise StateError(error)
            self._socket.settimeout(None)
            base.send_all(self._socket, self._greeting + frames.encode(messages))
            self._greeting = b""

    def _receive(self) -> cp.ToClient:
        """Raises ConnectionError when the connection has ended."""
        self._flush()
        while not self._inbox:
            # Even a deadline that has passed leaves time for a response that is ready.
            self._socket.settimeout(self.deadline and max(0.2, self.deadline - time.monotonic()))
            if not (data := self._socket.recv(1 << 18)):
                raise ConnectionResetError("the controller hung up")
            self._buffer += data
            try:
                self._greeted = self._greeted or bool(greetings.take(self._buffer))
                self._inbox += self._decoder.take(self._buffer) if self._greeted else ()
            except greetings.Mismatch as error:
                raise OtherProtocol(error) from None
            except frames.BadFrame as error:
                address = self.endpoint.address()
                hint = (
                    f" (SIGTERM to pid {address.pid} takes the service down)"
                    if address and address.runs_here()
                    else ""
                )
                raise StateError(f"{error}{hint}") from None
        message = self._inbox.popleft()
        if isinstance(message, cp.Response) and not message.id:
            raise StateError(message.error)
        self._session.receive(message)
        return message

    def _next(self, *, once: bool = False) -> cp.ToClient:
        """As `_receive`, but it goes on with the next controller, unless `once`."""
        while True:
            try:
                return self._receive()
            except ConnectionError as error:
                self._socket.close()
                if self._session.shutting_down:
                    raise NoService(f"{self.endpoint.title} went down") from None
                if once or self._session.fail_unrepeatable():
                    lost = f"the connection to {self.endpoint.title} broke ({error})"
                    doubt = f"{lost}, so this may or may not have been done"
                    raise StateError(
                        doubt if self.endpoint.dialer else greetings.IN_DOUBT
                    ) from None
                self._reconnect()

    def _reconnect(self) -> None:
        began = time.monotonic()
        while True:
            time.sleep(0.25 if self.endpoint.dialer else 0.05)
            try:
                return self._connect()
            except NoService as error:
                gave_up = not self._persists and time.monotonic() > began + _ABSENT_S
                if gave_up or self.endpoint.was_taken_down():
                    raise
                if self.endpoint.dialer and self._persists:
                    self.endpoint.dialer.on_waiting(error)
                if self.deadline and time.monotonic() > self.deadline:
                    raise TimeoutError from None

    def _is_silent(self, for_s: float = _PROBE_S) -> bool:
        self._flush()
        if self._inbox or (self.deadline and self.deadline < time.monotonic() + for_s):
            return False
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return not poll.poll(for_s * 1000)

    def ask(self, query: cp.Query, *, once: bool = False, probe: cp.Query | None = None) -> Any:
        """`probe` is asked whenever all is silent, and an error in its response ends the wait."""
        session = self._session
        if type(query) is cp.AddPilot:
            query.shares_files = self.place.shares_state
        session.send(request := session.new_request(query))
        try:
            while True:
                if probe and self._is_silent():
                    session.send(session.new_request(probe))
                message = self._next(once=once)
                if isinstance(message, cp.Response) and message.id >= request.id:
                    if message.error:
                        raise StateError(message.error)
                    if message.id == request.id:
                        return message.value
        finally:
            for each in list(session.requests.values()):
                session.drop_request(each)

    def jobs(self, selection: cp.Selection) -> Iterator[dict[str, Any]]:
        return list_jobs(self.ask, selection)

    def submit(self, context: Context, submits: list[cp.Submit]) -> list[int | str]:
        """For each, its id once it is in the journal, or why it was refused.

        A key that finds a job with another command gets a line on stderr.
        """
        results: list[int | str] = []
        context = self.place.added_to(context)
        for submit in submits:
            self._session.submit(None, context, submit)
        while self._session.unanswered:
            message = self._next()
            if isinstance(message, cp.Accepted):
                results += message.jobs
            elif isinstance(message, cp.Refused):
                results += [message.why] * message.count
            elif isinstance(message, cp.KeyTaken):
                submit = self._session.unanswered[message.position][2]
                if text := self._reused_keys.warning(submit, message):
                    say(printable(text))
        return results

    def take_fetched(self, selection: cp.Selection) -> Iterator[tuple[cp.Fetched, str]]:
        """Unpacks what these jobs fetched for this machine, if the controller could not.

        Gives each archive that was not unpacked, with the error, or with "" if it is another's.
        """
        store, after = self._remote_store, 0
        while store and (page := self.ask(cp.ListFetched(selection, after)))["fetched"]:
            for fetched in msgspec.convert(page["fetched"], list[cp.Fetched]):
                if fetched.host != self.place.host:
                    yield fetched, ""
                elif error := store.unpack(fetched):
                    yield fetched, error
            after = page["next"]

    def wait_for_end(self) -> None:
        """Returns when the controller has closed the connection."""
        with suppress(ConnectionError):
            while True:
                self._receive()
        self._socket.close()


def list_jobs(
    ask: Ask, selection: cp.Selection, after: int = 0, *, in_full: bool = False
) -> Iterator[dict[str, Any]]:
    while (page := ask(cp.ListJobs(selection, after, in_full)))["jobs"]:
        yield from page["jobs"]
        after = page["next"]


def list_rows(ask: Ask, selection: cp.Selection) -> Iterator[list[dict[str, Any]]]:
    """A page at a time."""
    after = 0
    while (page := ask(cp.ListRows(selection, after)))["rows"]:
        yield page["rows"]
        after = page["next"]


def list_groups(ask: Ask) -> Iterator[dict[str, Any]]:
    """Oldest first."""
    query = cp.ListGroups()
    while (page := ask(query))["groups"]:
        yield from page["groups"]
        query = cp.ListGroups(tuple(page["next"]))


def follow_output(
    ask: Ask,
    job: int,
    places: dict[OutputStream, tuple[int, int]],
    *,
    wait: bool,
    only_that: bool = False,
) -> Iterator[tuple[OutputStream, bytes]]:
    """Reads a job's output; with `wait`, until it is final. One attempt's follows another's.

    `places` has an offset and an attempt for each stream that is not yet read to its end.
    With `only_that`, it reads no other attempt's.
    """
    while places:
        idle = True
        for stream, place in list(places.items()):
            response = ask(cp.ReadOutput(job, stream, *place, only_that))
            places[stream] = response["offset"] + len(response["data"]), response["attempt"]
            if response["data"]:
                idle = False
                yield stream, response["data"]
                if not wait:
                    break  # one stream after the other
            elif response["final"] or not wait:
                del places[stream]
        if idle and places and wait:
            time.sleep(_FOLLOW_S)
