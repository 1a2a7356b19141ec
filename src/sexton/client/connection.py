"""A client's connection to its controller, which it renews for as long as the backend can.

Callers only put messages on a queue, so no KeyboardInterrupt can cut a frame in two. One thread
sends whatever is queued in one write, one receives, and one runs callbacks, which may therefore
block, submit, or wait for another job.
"""

import math
import os
import selectors
import socket
import threading
import time
import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from sexton.client import errors, exits, results
from sexton.client.events import Events
from sexton.client.job import Job
from sexton.client.roster import PilotCache
from sexton.client.standing import PendingRequests
from sexton.client.tracker import Submission, Tracker
from sexton.client.transports.private import Transport
from sexton.contain.sweep import STUCK_AFTER_S
from sexton.model.jobs import ArrayRecord, Context, Final
from sexton.model.pilots import PilotStopMode
from sexton.protocol import client as cp
from sexton.protocol.agent import Relayed, StopMode
from sexton.wire import frames, greetings

_MAX_BATCH = 1024
# After `kill`, a stack that has not ended in this time is frozen, and is killed in its turn.
_FROZEN_S = 4 * STUCK_AFTER_S + 6
# A pool that is shutting down gives up once it has been stalled for this long.
_STALLED_S = 1.0
# How long `close`, an exit or a question waits for a service that is not there.
_ABSENT_S = 10.0
# How much longer than its timeout a wait may take, to learn why its job is still queued.
_EXPLAIN_S = 0.4

NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)  # the client may have restored the default


class Connection:
    sends_code = True  # its own modules, if its calls may run on other machines
    checks_keys = True  # it warns of a key that finds a job with other work

    def __init__(self, backend: Transport) -> None:
        self.backend = backend
        self.lock = threading.RLock()
        self.broken: tuple[str, str] | None = None  # a message, and a traceback
        self.workers_ended_by = ""  # the method that its user called for that
        self.stall = ""  # why the controller can run nothing that is queued
        self.roster = PilotCache()
        self._readers = weakref.WeakSet[Events]()
        self._last_event = 0
        self._pid = os.getpid()
        self._outbox: SimpleQueue[Submission | ArrayRecord | socket.socket | None] = SimpleQueue()
        self._callbacks: SimpleQueue[Job[Any] | None] = SimpleQueue()
        self._tracker = Tracker(self, self._callbacks.put)
        self._standing = PendingRequests()
        self._absent_since: float | None = None
        self._submitted = 0
        self._has_unrunnable = False
        self._shut = self._quit = self._closing = self._dismissed = False
        self._gone = threading.Event()  # every process is
        self._over = threading.Event()  # and every callback has run
        self._threads = [
            threading.Thread(target=target, name=f"sexton{target.__name__}", daemon=True)
            for target in (self._send, self._receive, self._call_back)
        ]
        self._outbox.put(backend.socket)
        exits.register(self)
        for thread in self._threads:
            thread.start()

    def check(self) -> None:
        if self.broken:
            raise self.breakage()
        if self._shut:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def submit(self, job: Job[Any], context: Context, message: cp.Submit) -> None:
        with self.lock:
            self.check()
            self._outbox.put((job, context, message))

    def stop(self, stop_mode: StopMode, jobs: list[int] | None) -> None:
        self._outbox.put(cp.Stop(stop_mode, jobs))

    def send(self, message: ArrayRecord) -> None:
        self._outbox.put(message)

    def wait(self, wait: Callable[[float | None], bool], timeout_s: float | None) -> bool:
        """Every wait for a job goes through here."""
        return wait(timeout_s)

    def why_queued(self, job: Job[Any], timeout_s: float | None) -> str:
        """For the TimeoutError of a wait, where the job may be waiting for a pilot."""
        is_poll = not timeout_s or timeout_s <= 0
        may_know = self._has_unrunnable or (not is_poll and bool(self.roster.views or self.stall))
        if may_know and job.state == "queued":
            with suppress(ConnectionError, RuntimeError, ValueError):
                if job._id and (why := self.ask(cp.ShowJob(job._id), _EXPLAIN_S)["why"]):
                    return f": it {why}"
        return ""

    def events(self) -> Events:
        events = Events()
        with self.lock:
            self._check_open()
            self._readers.add(events)
            self._outbox.put(cp.Subscribe(0))
        last = self.ask(cp.Status())["last_event"]
        self._last_event = self._last_event or last
        return events

    def leave(self) -> None:
        """Ends the connection, whatever is open on it."""
        self._let_go(force=True)
        self.join()

    def stop_pilot(self, stop_mode: PilotStopMode, pilot: int) -> None:
        self._outbox.put(cp.StopPilot(stop_mode, pilot))

    def handle_of(self, job_id: int) -> Job[Any] | None:
        return self._tracker.jobs.get(job_id)

    def own_handles(self) -> list[Job[Any]]:
        return list(self._tracker.jobs.values())

    def watch(self, jobs: list[Job[Any]]) -> None:
        """Returns once these handles of others' jobs know their states."""
        with self.lock:
            self._check_open()
            for job in jobs:
                self._tracker.others.setdefault(job.id, []).append(job)
            self._outbox.put(cp.Watch([job.id for job in jobs]))
        self.ask(cp.Status())

    def _check_open(self) -> None:
        if self._closing or self._pid != os.getpid():
            raise self.breakage() if self.broken else RuntimeError("the pool is shut down")

    def ask(self, query: cp.Query, timeout_s: float = math.inf) -> Any:
        """Raises ValueError with what the controller holds against it."""
        deadline = time.monotonic() + timeout_s
        with self.lock:
            self._check_open()
            self._outbox.put(ask := self._standing.open(query))
        answer = self._standing.wait(ask, lambda: self._is_absent() or time.monotonic() > deadline)
        if answer is None:
            raise ConnectionError("the service is not running; restart it with `sexton up`")
        if not answer.id:
            self._check_open()
        if answer.error:
            raise ValueError(answer.error)
        return answer.value

    def _is_absent(self) -> bool:
        since = self._absent_since
        return (
            not self.backend.private and since is not None and since + _ABSENT_S < time.monotonic()
        )

    def shutdown(self) -> None:
        """Takes no more jobs, and ends after the last. Safe in a finalizer."""
        self._shut = True
        self._outbox.put(None)

    def quit(self, force: bool) -> None:
        """Stops all of this client's jobs, and ends after the last."""
        self._shut = True
        self._quit |= self.backend.private
        stop = cp.Stop("kill" if force else "cancel")
        self._outbox.put(cp.Quit(force) if self.backend.private else stop)

    def end_workers(self, force: bool) -> None:
        self.workers_ended_by = "kill_workers" if force else "terminate_workers"
        self.quit(force)

    def _let_go(self, force: bool) -> None:
        if self.backend.private:
            self.quit(force)
        else:
            self._shut = self._quit = True
            self.backend.abandon()

    def detach(self) -> None:
        """Waits only until the service has every submit. Its jobs go on."""
        with suppress(ConnectionError, RuntimeError, ValueError):
            self.ask(cp.Status())

    def stalled(self) -> bool:
        """Nothing runs but what is stuck, and something is stuck or cannot be placed."""
        states = list(self._tracker.active.values())
        return bool(states or self.stall) and all(state == "stuck" for state in states)

    def join(self, timeout_s: float | None = None) -> bool:
        """Waits until every process is gone, or given up as stuck. Returns False at the timeout."""
        if os.getpid() != self._pid:
            return True
        if not self._gone.wait(timeout_s):
            return False
        if threading.current_thread() not in self._threads:
            self._over.wait()
            for thread in self._threads:
                thread.join()
        return True

    def close(self, timeout_s: float | None) -> None:
        """Cancels everything. At the timeout, or at a Ctrl-C, it kills."""
        try:
            self.quit(force=False)
            if self._join_unless_absent(timeout_s):
                return
        except KeyboardInterrupt:
            self._force()
            raise
        self._force()

    def _join_unless_absent(self, timeout_s: float | None) -> bool:
        deadline = time.monotonic() + (1e9 if timeout_s is None else timeout_s)
        while not self.join(max(0, min(0.5, deadline - time.monotonic()))):
            if self._is_absent() or time.monotonic() >= deadline:
                return False
        return True

    def _force(self) -> None:
        self.quit(force=True)
        if not self._join_unless_absent(_FROZEN_S):
            if not self.backend.private:
                self.fail("the service did not confirm that its jobs have ended")
            self.backend.abandon()
            self.join()

    def _send(self) -> None:
        sock: socket.socket | None = None
        context = None
        unaccepted = self._tracker.unaccepted
        while not self._closing:
            batch: list[ArrayRecord] = []
            item = self._outbox.get()
            while True:
                if isinstance(item, tuple):
                    if item[1] is not context:
                        context = item[1]
                        batch.append(cp.UseContext(context))
                    unaccepted.append(item)
                    self._submitted += 1
                    batch.append(item[2])
                elif isinstance(item, socket.socket):
                    if sock:
                        sock.close()
                    sock, batch, context = item, [], None
                    self._resume(sock)
                elif item is not None:
                    self._standing.remember(item)
                    batch.append(item)
                if self._outbox.empty() or len(batch) >= _MAX_BATCH:
                    break
                item = self._outbox.get()
            del item
            if batch and sock:
                self._write(sock, batch)
            if self._shut and not self._quit:
                with self.lock:
                    if self._outbox.empty() and self._tracker.ended == self._submitted:
                        self._let_go(force=False)
        if sock and sock is not self.backend.socket:
            sock.close()

    def _resume(self, sock: socket.socket) -> None:
        """Says again all that is open. Nothing is received before the controller has this."""
        messages = self._tracker.recap()
        if self._last_event:
            messages.insert(1, cp.Subscribe(self._last_event))
        messages += self._standing.recap()
        _write(sock, greetings.line("client"))
        for at in range(0, len(messages), _MAX_BATCH):
            self._write(sock, messages[at : at + _MAX_BATCH])

    def _write(self, sock: socket.socket, messages: list[ArrayRecord]) -> None:
        _write(sock, frames.encode(messages))

    def _receive(self) -> None:
        try:
            while True:
                with suppress(ConnectionError):
                    self._listen(self.backend.socket)
                self._absent_since = time.monotonic()
                if not self.backend.reconnect(self._dismissed):
                    break
                self._dismissed = False
                self._outbox.put(self.backend.socket)
        except frames.BadFrame as error:
            self.fail(str(error))
            self.backend.abandon()
        except BaseException:
            self.backend.abandon()
            raise
        finally:
            self._wind_up()

    def _listen(self, sock: socket.socket) -> None:
        decoder = frames.Decoder[cp.ToClient](cp.ToClient)
        tracker, buffer, greeted = self._tracker, bytearray(), False
        while data := self._read(sock):
            buffer += data
            greeted = greeted or bool(greetings.take(buffer))
            for message in decoder.take(buffer) if greeted else ():
                if type(message) is Final:
                    tracker.on_final(message)
                elif type(message) is cp.Accepted:
                    tracker.on_accepted(message)
                elif type(message) is cp.Changed:
                    tracker.on_changed(message)
                else:
                    self._on_other(message)
            if self._shut and not self._quit and tracker.ended == self._submitted:
                self._outbox.put(None)

    def _read(self, sock: socket.socket) -> bytes:
        # Nothing waits for a stuck job without a bound, and nobody can submit any more.
        while not self._quit and self.stalled():
            was_shut = self._shut
            with selectors.PollSelector() as selector:
                selector.register(sock, selectors.EVENT_READ)
                if selector.select(_STALLED_S):
                    break
            if was_shut:
                if self.stall:
                    self.fail(f"a job {self.stall}")
                self._let_go(force=True)
        return sock.recv(1 << 16)

    def _on_other(self, message: cp.ToClient) -> None:
        if isinstance(message, cp.HelloAccepted):
            self._absent_since = None
            if self._tracker.newest is None:
                self._tracker.newest = message.last_job
        elif isinstance(message, cp.Refused):
            self._tracker.on_refused(message)
        elif isinstance(message, cp.Response) and message.id:
            self._standing.answer(message)
        elif isinstance(message, cp.Response):
            self.fail(message.error, stop=False)
            self.backend.abandon()
        elif isinstance(message, cp.Stalled):
            self.stall = message.why
            if message.for_good:
                self.fail(f"a job {message.why}")
        elif isinstance(message, Relayed):
            self._tracker.relay.take(message)
        elif isinstance(message, cp.Unrunnable):
            self._has_unrunnable = True
            self.warn(
                f"job {message.job} ({message.name}) waits for another pilot: it {message.why}"
            )
        elif isinstance(message, cp.KeyTaken):
            self._tracker.on_key_taken(message)
        elif isinstance(message, cp.Progressed):
            self._tracker.on_progress(message)
        elif isinstance(message, cp.EventBatch):
            self._last_event = message.events[-1]["seq"]
            with self.lock:
                for reader in self._readers:
                    reader.add(message.events)
        elif isinstance(message, cp.PilotsChanged):
            self.roster.update(message.views)
        else:
            self._dismissed = True

    def warn(self, text: str) -> None:
        """On the receiving thread, which a filter that makes errors of warnings must not end."""
        try:
            warnings.warn(text, RuntimeWarning, stacklevel=1)
        except RuntimeWarning as warning:
            warnings.showwarning(warning, RuntimeWarning, __file__, 0)

    def fail(self, message: str, trace: str = "", *, stop: bool = True) -> None:
        with self.lock:
            if not self.broken:
                self.broken = f"the pool cannot go on: {message}", trace
                if stop:
                    self.quit(force=False)

    def breakage(self) -> BaseException:
        assert self.broken
        return results.with_traceback(errors.broken(self.broken[0]), self.broken[1])

    def _wind_up(self) -> None:
        """The backend has ended or died. Once all is swept, the jobs that are left are failed."""
        expected = self._quit
        if (why := self.backend.bury()) or not expected:
            self.fail(why or "its controller was told to end")
        with self.lock:
            self._shut = self._closing = True
            self._outbox.put(None)
        self._threads[0].join()
        while not self._outbox.empty():
            if isinstance(item := self._outbox.get(), tuple):
                self._tracker.unaccepted.append(item)
        self._tracker.give_up()
        self.roster.close()
        for reader in self._readers:
            reader.end()
        self._standing.dismiss()
        exits.forget(self)
        self.backend.disown()
        self._gone.set()
        self._callbacks.put(None)

    def _call_back(self) -> None:
        while job := self._callbacks.get():
            job._run_callbacks()
            del job
        self._over.set()

    def disown(self) -> None:
        """In a forked child: the pool is its parent's."""
        self.lock = threading.RLock()
        self.broken = ("this pool belongs to the process that made it, not to its fork", "")
        self.backend.disown()


def _write(sock: socket.socket, data: bytes) -> None:
    with suppress(OSError):  # the receiver sees the end too
        sock.sendall(data, NO_SIGPIPE)
