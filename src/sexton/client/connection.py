"""Drives a client's session with threads, and reconnects for as long as its transport can.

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
from contextlib import AbstractContextManager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from sexton.client import exits, feeders
from sexton.client.dependencies import After, id_of
from sexton.client.job import Job
from sexton.client.job_range import JobRange
from sexton.client.job_updates import Breakage, Events, JobUpdater, one_by_one
from sexton.client.session import ClientSession
from sexton.client.stream import StreamBuffer
from sexton.client.transports.base import Transport, send_all
from sexton.contain import shortage
from sexton.contain.sweep import STUCK_AFTER_S
from sexton.model.jobs import ArrayRecord, Context, Final
from sexton.model.tasks import JobValues
from sexton.protocol import client as cp
from sexton.protocol.agent import Relayed, StopMode
from sexton.wire import frames, greetings

_MAX_BATCH = 1024
# A private controller that has not ended this long after a kill is frozen, and is killed too.
_FROZEN_S = 4 * STUCK_AFTER_S + 6
# A pool that is shutting down gives up once it has been stalled for this long.
_STALLED_S = 1.0
# How long `close`, an exit or a request waits for a service that is not there.
ABSENT_S = 10.0
_POLL_S = 0.5
# How much longer than its timeout a wait may take, to learn why its job is still queued.
_EXPLAIN_S = 0.4
_OF_JOBS = (Final, cp.Changed)

Submission = tuple[Job[Any], Context, cp.Submit]
# A submit, another message, a new connection, or None to wake the sending thread.
_Outgoing = Submission | tuple[JobRange, Context, cp.Submit] | ArrayRecord | socket.socket | None


class Connection:
    checks_keys = True  # it warns of a key that finds a job with other work

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        # Its handles are jobs and ranges. Others may only read it.
        self.session = ClientSession[Any](transport.owner, member=JobRange.member)
        self.broken: Breakage | None = None
        self._lock = threading.RLock()  # keeps callers from queueing once it has closed
        self._session_lock = threading.RLock()
        self._pid = os.getpid()
        self._outbox: SimpleQueue[_Outgoing] = SimpleQueue()
        self.feeders = feeders.Feeders(on_idle=partial(self._outbox.put, None))
        self._updater = JobUpdater(transport.store)
        self._responses: dict[int, SimpleQueue[cp.Response]] = {}
        self._event_readers = weakref.WeakSet[Events]()
        self._streams = weakref.WeakSet[StreamBuffer]()
        # The lives of its actors, each with the call that ends it, until that has been submitted.
        self._actors: dict[Job[Any], Submission | None] = {}
        self._blocked_by_actors: set[str] = set()  # the reasons that it has warned of
        self._pilots_changed = threading.Condition()
        self._give_up_at = math.inf  # on a service that is not there
        self._submitted = 0
        self._stopped_by = ""
        self._has_unrunnable = False
        self._is_shut = False  # it takes no more jobs
        self._has_quit = False  # it expects the connection to end
        self._is_closed = False
        self._processes_gone = threading.Event()
        self._threads = [
            threading.Thread(target=target, name=f"sexton {target.__name__}", daemon=True)
            for target in (self._send, self._receive, self._updater.run_callbacks)
        ]
        self._outbox.put(transport.socket)
        exits.register(self)
        self._start_threads()

    def _start_threads(self) -> None:
        """The receiving thread cleans up after a connection, so it is started last."""
        sender, receiver, callbacks = self._threads
        try:
            with shortage.naming_the_limit("the pool cannot start"):
                for thread in (sender, callbacks, receiver):
                    shortage.start_thread(thread)
        except OSError:
            self._is_closed = True
            self._outbox.put(None)
            self._updater.end_callbacks()
            exits.unregister(self)
            self.transport.abandon()
            self.transport.wait_closed()
            self.transport.close_fds()
            raise

    def check(self) -> None:
        if self.broken:
            raise self.broken.error()
        if self._is_shut and (self._has_quit or not self.feeders.include_this_thread()):
            raise RuntimeError("cannot schedule new futures after shutdown")

    def _check_open(self) -> None:
        if self._is_closed or self._pid != os.getpid():
            raise self.broken.error() if self.broken else RuntimeError("the pool is shut down")

    def submit(self, job: Job[Any], context: Context, message: cp.Submit) -> None:
        with self._lock:
            self.check()
            self._outbox.put((job, context, message))

    def submit_range(self, calls: JobRange, context: Context, message: cp.Submit) -> None:
        with self._lock:
            self.check()
            self._outbox.put((calls, context, message))

    def own_job(self, job_id: int) -> Job[Any] | None:
        """If this client has submitted it, and it has not ended."""
        with self._session_lock:
            return self.session.own_job(job_id)

    def single_out(self, calls: JobRange) -> None:
        """Makes a `Job` for its first call that has none and has not ended, if it has an id."""
        with self._session_lock:
            if job_id := calls.id and self.session.first_open(calls.id):
                self.session.own_job(job_id)

    def add_actor(self, life: Job[Any], ending: Submission) -> None:
        with self._lock:
            self._actors[life] = ending
            self._outbox.put(None)

    def end_actor(self, job_id: int, ending: Submission) -> None:
        """Even after a shutdown."""
        with self._lock:
            if own := [life for life in self._actors if life._id == job_id]:
                self._end_actors(own)
            elif not self._is_closed:
                self._outbox.put(ending)

    def _end_actors(self, lives: list[Job[Any]]) -> None:
        with self._lock:
            for life in lives:
                if (ending := self._actors.get(life)) and not (life.done() or self._is_closed):
                    self._actors[life] = None
                    self._outbox.put(ending)

    def _has_only_actors(self) -> bool:
        """All its other jobs have ended."""
        ended = self._updater.ended
        return ended + sum(not life._is_over() for life in list(self._actors)) == self._submitted

    def _end_when_idle(self) -> None:
        """A private pool ends its actors first. Those on a service go on."""
        with self._lock:
            if not (self._outbox.empty() and self._has_only_actors()):
                return
            if self.transport.is_private and self._updater.ended < self._submitted:
                self._end_actors(list(self._actors))
            else:
                self.disconnect(force=False)

    def add_stream(self, buffer: StreamBuffer) -> None:
        with self._lock:
            self._streams.add(buffer)

    def stop_reading_streams(self, are_abandoned: bool = False) -> None:
        with self._lock:
            buffers = list(self._streams)
        for buffer in buffers:
            buffer.on_last_wait(are_abandoned)

    def together(self) -> AbstractContextManager[object]:
        """What is submitted within it is sent at once, so the controller can choose the order."""
        return self._session_lock

    def stop(self, stop_mode: StopMode, jobs: list[int] | None = None) -> None:
        """By default, all that this client submitted. Safe in a signal handler."""
        if jobs is None:
            self.feeders.stop()
        self._outbox.put(cp.Stop(stop_mode, jobs))

    def send(self, message: ArrayRecord) -> None:
        self._outbox.put(message)

    def ask(self, query: cp.Query, timeout_s: float = math.inf) -> Any:
        """Raises ValueError with the controller's objection."""
        deadline, request = time.monotonic() + timeout_s, self.session.new_request(query)
        with self._lock:
            self._check_open()
            queue = self._responses[request.id] = SimpleQueue()
            self._outbox.put(request)
        response = None
        try:
            while response is None and time.monotonic() <= deadline and not self._has_given_up():
                with suppress(Empty):
                    response = queue.get(timeout=_POLL_S)
        finally:
            del self._responses[request.id]
            with self._session_lock:
                self.session.drop_request(request)
        if response is None:
            raise ConnectionError(self.transport.absence)
        if not response.id:
            self._check_open()
        if response.error:
            raise ValueError(response.error)
        return response.value

    def _has_given_up(self) -> bool:
        return time.monotonic() > self._give_up_at

    def flush(self) -> None:
        """Waits until the controller has all that was sent, or cannot be reached."""
        with suppress(ConnectionError, RuntimeError, ValueError):
            self.ask(cp.Status())

    def watch(self, jobs: list[Job[Any]]) -> None:
        """Returns once these handles, which were looked up by id, know their states."""
        with self._lock:
            self._check_open()
            with self._session_lock:
                self.session.watch({job.id: job for job in jobs})
        self.ask(cp.Status())

    def events(self) -> Events:
        with self._lock:
            self._check_open()
            self._event_readers.add(events := Events())
            self._outbox.put(cp.Subscribe(0))
        last = self.ask(cp.Status())["last_event"]
        with self._session_lock:
            self.session.events_begin_after(last)
        return events

    def wait(self, wait: Callable[[float | None], bool], timeout_s: float | None) -> bool:
        """Every wait for a job goes through here."""
        return wait(timeout_s)

    def why_queued(self, job_id: int, timeout_s: float | None) -> str:
        """For the TimeoutError of a wait, where the job may be waiting for a pilot."""
        is_poll = not timeout_s or timeout_s <= 0
        if self._has_unrunnable or (
            not is_poll and (self.session.pilots or self.session.stall or self._actors)
        ):
            with suppress(ConnectionError, RuntimeError, ValueError):
                if why := self.ask(cp.ShowJob(job_id), _EXPLAIN_S)["why"]:
                    return f": it {why}"
        return ""

    def wait_for_pilots(self, is_ready: Callable[[], bool], timeout_s: float | None) -> bool:
        """Also returns at the timeout. Returns False if the connection has closed."""
        with self._pilots_changed:
            self._pilots_changed.wait_for(lambda: is_ready() or self._is_closed, timeout_s)
        return not self._is_closed

    def shutdown(self) -> None:
        """Takes no more jobs, and ends after the last. Safe in a finalizer."""
        self._is_shut = True
        self._outbox.put(None)

    def quit(self, force: bool) -> None:
        """Stops all of this client's jobs, and ends after the last."""
        self._is_shut = True
        self.feeders.stop()
        if self.transport.is_private:
            self._has_quit = True
            self._outbox.put(cp.Quit(force))
        else:
            self.stop("kill" if force else "cancel")

    def end_workers(self, force: bool) -> None:
        self._stopped_by = "kill_workers" if force else "terminate_workers"
        self.quit(force)

    def disconnect(self, force: bool) -> None:
        """Whatever is open. A private controller ends, and a service's jobs go on."""
        if self.transport.is_private:
            self.quit(force)
        else:
            self._is_shut = self._has_quit = True
            self.transport.abandon()

    def fail(self, message: str, traceback: str = "", *, stop: bool = True) -> None:
        with self._lock:
            if not self.broken:
                self.broken = Breakage(f"the pool cannot go on: {message}", traceback)
                if stop:
                    self.quit(force=False)

    def join(self, timeout_s: float | None = None) -> bool:
        """Waits until every process is gone, or given up as stuck. Returns False at the timeout."""
        if os.getpid() != self._pid:
            return True
        self.stop_reading_streams()
        if not self._processes_gone.wait(timeout_s):
            return False
        if threading.current_thread() not in self._threads:
            self._updater.callbacks_done.wait()
            for thread in self._threads:
                thread.join()
        return True

    def close(self, timeout_s: float | None) -> None:
        """Cancels everything. At the timeout, or at a Ctrl-C, it kills."""
        try:
            if self._quit_and_join(timeout_s, force=False):
                return
        except KeyboardInterrupt:
            self._kill()
            raise
        self._kill()

    def _quit_and_join(self, timeout_s: float | None, force: bool) -> bool:
        self.quit(force)
        deadline = time.monotonic() + (math.inf if timeout_s is None else timeout_s)
        while not self.join(max(0, min(_POLL_S, deadline - time.monotonic()))):
            if time.monotonic() >= deadline or self._has_given_up():
                return False
        return True

    def _kill(self) -> None:
        if not self._quit_and_join(_FROZEN_S, force=True):
            if not self.transport.is_private:
                self.fail("the service did not confirm that its jobs have ended")
            self.transport.abandon()
            self.join()

    def after_fork(self) -> None:
        """In the child."""
        self._lock = threading.RLock()
        self.broken = Breakage("this pool belongs to the process that made it, not to its fork")
        self.transport.close_fds()

    def _send(self) -> None:
        sock: socket.socket | None = None
        outbox, session, reused = self._outbox, self.session, self.transport.store.reused
        while not self._is_closed:
            item, count = outbox.get(), 1
            with self._session_lock:
                while True:
                    if isinstance(item, tuple):
                        self._take_submit(*item)
                    elif isinstance(item, socket.socket):
                        if sock:
                            sock.close()
                        send_all(sock := item, greetings.line("client"))
                        for response in session.resume():
                            self._respond(response)
                    elif item is not None:
                        session.send(item)
                    if count >= _MAX_BATCH or outbox.empty():
                        break
                    item, count = outbox.get(), count + 1
                messages = session.take_outgoing()
            del item
            if reused.files:
                reused.check()
            while sock and messages:
                self._write(sock, messages[:_MAX_BATCH])
                del messages[:_MAX_BATCH]
            if self._is_shut and not self._has_quit and not self.feeders.are_busy():
                self._end_when_idle()
        if sock and sock is not self.transport.socket:
            sock.close()

    def _take_submit(self, job: Job[Any] | JobRange, context: Context, message: cp.Submit) -> None:
        if isinstance(job, JobRange):
            self._submitted += len(job.arguments)
            self.session.submit(job, context, message)
            return
        self._submitted += 1
        if type(after := message.options.after) is After:
            self.session.submit_after(job, context, message, [*job._inputs, *after.jobs], id_of)
        elif job._inputs:
            self.session.submit_after(job, context, message, job._inputs, id_of)
        else:
            self.session.submit(job, context, message)

    def _write(self, sock: socket.socket, messages: list[ArrayRecord]) -> None:
        send_all(sock, frames.encode(messages))

    def _receive(self) -> None:
        transport = self.transport
        try:
            while True:
                with suppress(ConnectionError):
                    self._listen(transport.socket)
                if not transport.is_private:  # which restarts its controller, or else ends
                    self._give_up_at = time.monotonic() + ABSENT_S
                if not transport.reconnect(self.session.shutting_down is not None):
                    break
                self._outbox.put(transport.socket)
        except frames.BadFrame as error:
            self.fail(str(error))
            transport.abandon()
        except BaseException:
            transport.abandon()
            raise
        finally:
            self._on_closed()

    def _listen(self, sock: socket.socket) -> None:
        decoder, buffer, greeted = frames.Decoder[cp.ToClient](cp.ToClient), bytearray(), False
        while data := self._read(sock):
            buffer += data
            greeted = greeted or bool(greetings.take(buffer))
            for message in decoder.take(buffer) if greeted else ():
                self._on_message(message)
            if self._is_shut and not self._has_quit and self._has_only_actors():
                self._outbox.put(None)

    def _read(self, sock: socket.socket) -> bytes:
        # A pool that takes no more jobs does not wait for ever for those that are stuck.
        while not self._has_quit and self.session.is_stalled():
            was_shut = self._is_shut
            with selectors.PollSelector() as selector:
                selector.register(sock, selectors.EVENT_READ)
                if selector.select(_STALLED_S):
                    break
            if was_shut:
                if self.session.stall:
                    self.fail(f"a job {self.session.stall}")
                self.disconnect(force=True)
        return sock.recv(1 << 16)

    def _on_range_message(self, message: Final | cp.Changed) -> None:
        if type(message) is Final and message.outcome.values:  # as after a burst of submits
            with self._session_lock:
                jobs = self.session.take_own(range(message.job, message.job + message.count))
            if jobs:
                self._updater.on_all_done(jobs, message)
                return
        with self._session_lock:
            singles, ended = self.session.receive_range(message)
        for job_id in singles:
            self._on_message(message.of_job(job_id))
        for calls, places in ended:
            assert type(message) is Final
            self._updater.on_range_final(calls, places, message, self.broken)

    def _on_message(self, message: cp.ToClient) -> None:
        if isinstance(message, _OF_JOBS) and message.count > 1:
            self._on_range_message(message)
            return
        with self._session_lock:
            jobs = self.session.receive(message)
        if type(message) is Final:
            outcome = message.outcome
            if outcome.broken and message.state == "failed" and jobs and jobs[0]._is_new():
                self._on_broken_worker(jobs[0], *outcome.error.partition("\n")[::2])
            self._updater.on_final(jobs, message, self.broken, self._stopped_by)
            if self._actors and jobs:
                self._actors.pop(jobs[0], None)
        elif type(message) is cp.NeedValues:
            wanted = set(message.of)
            for each in {each for job in jobs for each in job._inputs if each._id in wanted}:
                self.send(cp.Supply(message.job, each.id, self._values_of(each)))
        elif jobs:
            self._updater.on_update(jobs, message)
        else:
            self._on_other(message)

    def _values_of(self, job: Job[Any]) -> JobValues:
        return job._values()

    def _on_broken_worker(self, job: Job[Any], message: str, traceback: str) -> None:
        if not (view := job._view):
            self.fail(message, traceback)
        elif not view.broken:
            view.broken = Breakage(f"this view of the pool cannot go on: {message}", traceback)
            with self._session_lock:
                own = self.session.own_jobs
                self.stop("cancel", [each for each in own if own[each]._view is view])

    def _on_other(self, message: cp.ToClient) -> None:
        match message:
            case cp.HelloAccepted():
                self._give_up_at = math.inf
            case cp.Response(id=0):
                self.fail(message.error, stop=False)
                self.transport.abandon()
            case cp.Response():
                self._respond(message)
            case cp.Stalled(for_good=True):
                self.fail(f"a job {message.why}")
            case Relayed():
                self._updater.relay.take(message)
            case cp.Unrunnable(job=job_id, name=name, why=why):
                self._has_unrunnable = True
                self._warn(f"job {job_id} ({name}) waits for another pilot: it {why}")
            case cp.WaitsForActors(job=job_id, name=name, why=why):
                if self._is_shut and self.transport.is_private:
                    self._end_actors(list(self._actors))
                elif why and why not in self._blocked_by_actors:
                    self._has_unrunnable = True
                    self._blocked_by_actors.add(why)
                    self._warn(f"job {job_id} ({name}) {why}")
            case cp.KeyTaken() if self.checks_keys:
                with self._session_lock:
                    job, _, submit = self.session.unanswered[message.position]
                self._updater.on_key_taken(job, submit, message)
            case cp.EventBatch():
                with self._lock:
                    for reader in self._event_readers:
                        reader.add(message.events)
            case cp.PilotsChanged():
                with self._pilots_changed:
                    self._pilots_changed.notify_all()

    def _respond(self, response: cp.Response) -> None:
        if queue := self._responses.get(response.id):
            queue.put(response)

    def _warn(self, text: str) -> None:
        """On the receiving thread, which a filter that makes errors of warnings must not end."""
        try:
            warnings.warn(text, RuntimeWarning, stacklevel=1)
        except RuntimeWarning as warning:
            warnings.showwarning(warning, RuntimeWarning, __file__, 0)

    def _on_closed(self) -> None:
        """There will be no other connection. Once all is swept, the jobs that are left fail."""
        was_expected = self._has_quit
        self.transport.store.close()
        if (why := self.transport.wait_closed()) or not was_expected:
            self.fail(why or "its controller was told to end")
        with self._lock:
            self._is_shut = self._is_closed = True
            self._outbox.put(None)
        self.feeders.stop()
        self._threads[0].join()
        while not self._outbox.empty():
            if isinstance(item := self._outbox.get(), tuple):
                self.session.submit(*item)
        with self._session_lock:
            in_ranges, jobs = self.session.close_ranges(), list(one_by_one(self.session.close()))
        self._updater.on_closed(jobs, self.broken, self.transport.is_private)
        for calls, places in in_ranges:
            job = calls.new_job(places.start)
            self._updater.on_closed([job], self.broken, self.transport.is_private)
            calls.on_ended(places, job)
        with self._pilots_changed:
            self._pilots_changed.notify_all()
        for reader in self._event_readers:
            reader.end()
        for queue in list(self._responses.values()):
            queue.put(cp.Response(0, None))
        exits.unregister(self)
        self.transport.close_fds()
        self._processes_gone.set()
        self._updater.end_callbacks()
