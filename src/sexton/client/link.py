"""A client's connection to its controller.

Callers only put messages on a queue, so no KeyboardInterrupt can cut a frame in two. One thread
sends whatever is queued in one write, one receives, and one runs callbacks, which may therefore
block, submit, or wait for another job.
"""

import atexit
import os
import selectors
import socket
import sys
import threading
from collections import deque
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from sexton.client import errors, outcomes
from sexton.client.job import Job
from sexton.client.stack import Stack
from sexton.contain.instance import STUCK_STATUS
from sexton.contain.sweep import STUCK_AFTER_S
from sexton.model.jobs import Context, Data, Outcome, State
from sexton.model.messages import Accepted, Final, Quit, Stop, Submit, ToClient, Use, Verb
from sexton.model.units import show_returncode
from sexton.wire import frames

_LARGEST_BATCH = 1024
# After `kill`, a stack that has not ended in this time is frozen, and is killed in its turn.
_FROZEN_S = 4 * STUCK_AFTER_S + 4
# A pool that is shutting down gives up once all that it runs has been stuck for this long.
_STALLED_S = 1.0

_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)  # the client may have restored the default

_links: set["Link"] = set()


class Link:
    def __init__(self, stack: Stack) -> None:
        self.directory = stack.directory
        self._stack = stack
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._outbox: SimpleQueue[tuple[Job[Any], Context, Submit] | Data | None] = SimpleQueue()
        self._callbacks: SimpleQueue[Job[Any] | None] = SimpleQueue()
        self._unaccepted: deque[Job[Any]] = deque()
        self._jobs: dict[int, Job[Any]] = {}
        self._active: dict[int, State] = {}
        self._submitted = 0
        self._ended = 0
        self._shut = False
        self._quit = False
        self._closing = False
        self._broken: tuple[str, str] | None = None  # a message, and a traceback
        self._gone = threading.Event()  # every process is
        self._over = threading.Event()  # and every callback has run
        self._threads = [
            threading.Thread(target=target, name=f"sexton{target.__name__}", daemon=True)
            for target in (self._send, self._receive, self._call_back)
        ]
        _links.add(self)
        _finish_with_child()
        for thread in self._threads:
            thread.start()

    def check(self) -> None:
        if self._broken:
            raise self._breakage()
        if self._shut:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def submit(self, job: Job[Any], context: Context, message: Submit) -> None:
        with self._lock:
            self.check()
            self._outbox.put((job, context, message))

    def stop(self, verb: Verb, jobs: list[int] | None) -> None:
        self._outbox.put(Stop(verb, jobs))

    def shutdown(self) -> None:
        """Takes no more jobs, and ends the stack after the last. Safe in a finalizer."""
        self._shut = True
        self._outbox.put(None)

    def quit(self, force: bool) -> None:
        self._shut = self._quit = True
        self._outbox.put(Quit(force))

    def stalled(self) -> bool:
        """Something is stuck, and nothing else runs."""
        states = list(self._active.values())
        return bool(states) and all(state == "stuck" for state in states)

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
            if self.join(timeout_s):
                return
        except KeyboardInterrupt:
            self._force()
            raise
        self._force()

    def _force(self) -> None:
        self.quit(force=True)
        if not self.join(_FROZEN_S):
            self._stack.kill()
            self.join()

    def _send(self) -> None:
        context = None
        while not self._closing:
            batch: list[Data] = []
            item = self._outbox.get()
            while True:
                if isinstance(item, tuple):
                    if item[1] is not context:
                        context = item[1]
                        batch.append(Use(context))
                    self._unaccepted.append(item[0])
                    self._submitted += 1
                    batch.append(item[2])
                elif item is not None:
                    batch.append(item)
                if self._outbox.empty() or len(batch) >= _LARGEST_BATCH:
                    break
                item = self._outbox.get()
            del item
            if batch:
                with suppress(OSError):  # the receiver sees the end too
                    self._stack.socket.sendall(frames.encode(batch), _NO_SIGPIPE)
            if self._shut and not self._quit:
                self._quit_if_finished()

    def _quit_if_finished(self) -> None:
        with self._lock:
            if self._outbox.empty() and self._ended == self._submitted:
                self.quit(force=False)

    def _receive(self) -> None:
        decoder = frames.Decoder[ToClient](ToClient)
        buffer = bytearray()
        try:
            with suppress(ConnectionError):
                while data := self._read():
                    buffer += data
                    for message in decoder.take(buffer):
                        self._handle(message)
                    if self._shut and not self._quit and self._ended == self._submitted:
                        self._outbox.put(None)
        except BaseException:
            self._stack.kill()
            raise
        finally:
            self._wind_up()

    def _read(self) -> bytes:
        sock = self._stack.socket
        # Nothing waits for a stuck job without a bound, and nobody can submit any more.
        while not self._quit and self.stalled():
            was_shut = self._shut
            with selectors.PollSelector() as selector:
                selector.register(sock, selectors.EVENT_READ)
                if selector.select(_STALLED_S):
                    break
            if was_shut:
                self.quit(force=True)
        return sock.recv(1 << 16)

    def _handle(self, message: ToClient) -> None:
        if isinstance(message, Final):
            job = self._jobs.pop(message.job)
            self._active.pop(message.job, None)
            outcome = message.outcome
            if outcome.broken and not self._broken and message.state == "failed":
                self._break(*outcome.error.partition("\n")[::2])
            if self._broken and message.state != "done":
                job._settle(
                    "failed",
                    message.reason if outcome.broken else "lost",
                    outcome,
                    None,
                    self._breakage(),
                )
            else:
                job._conclude(message, self.directory)
            for name in outcome.files():
                with suppress(FileNotFoundError):
                    os.unlink(f"{self.directory}/{name}")
            self._after(job)
        elif isinstance(message, Accepted):
            for job_id in message.jobs:
                job = self._jobs[job_id] = self._unaccepted.popleft()
                job._accept(job_id, self)
        else:
            self._jobs[message.job]._change(message.state, message.pids)
            if message.state == "queued":
                self._active.pop(message.job, None)
            else:
                self._active[message.job] = message.state

    def _after(self, job: Job[Any]) -> None:
        self._ended += 1
        if job._done_callbacks:
            self._callbacks.put(job)

    def _break(self, message: str, trace: str = "") -> None:
        with self._lock:
            self._broken = self._broken or (f"the pool cannot go on: {message}", trace)
            self.quit(force=False)

    def _breakage(self) -> BaseException:
        assert self._broken
        return outcomes.with_traceback(errors.broken(self._broken[0]), self._broken[1])

    def _wind_up(self) -> None:
        """The stack has ended or died. Once all is swept, the jobs that are left are failed."""
        expected = self._quit
        returncode = self._stack.bury()
        if not expected or returncode not in (0, STUCK_STATUS):
            self._break(f"its controller ended, with {show_returncode(returncode)}")
        with self._lock:
            self._shut = self._closing = True
            self._outbox.put(None)
        self._threads[0].join()
        left = [*self._jobs.values(), *self._unaccepted]
        while not self._outbox.empty():
            if isinstance(item := self._outbox.get(), tuple):
                left.append(item[0])
        for job in left:
            if job.state == "stuck":
                pids = ", ".join(map(str, job.pids))
                error = errors.JobError(f"{job._title()} is stuck: SIGKILL did not end pid {pids}")
                job._settle("stuck", None, Outcome(), None, error)
            elif self._broken:
                job._settle("failed", "lost", Outcome(), None, self._breakage())
            else:
                job._settle("cancelled", "cancel", Outcome(), None, None)
            self._after(job)
        self._jobs.clear()
        self._unaccepted.clear()
        self._active.clear()
        _links.discard(self)
        self._stack.disown()
        self._gone.set()
        self._callbacks.put(None)

    def _call_back(self) -> None:
        while job := self._callbacks.get():
            job._run_callbacks()
            del job
        self._over.set()

    def disown(self) -> None:
        """In a forked child: the pool is its parent's."""
        self._lock = threading.RLock()
        self._broken = ("this pool belongs to the process that made it, not to its fork", "")
        self._stack.disown()


@atexit.register
def _finish_all() -> None:
    """As in the standard library, exit waits for pending jobs; but not after a Ctrl-C."""
    at_prompt = hasattr(sys, "ps1")
    interrupted = not at_prompt and isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    links = list(_links)
    with suppress(KeyboardInterrupt):
        if not interrupted:
            for link in links:
                link.shutdown()
            for link in links:
                link.join()
    for link in links:
        link.quit(force=False)
    with suppress(KeyboardInterrupt):
        for link in links:
            link.close(None)


def _finish_with_child() -> None:
    """A process that multiprocessing forked runs its finalizers, but nothing from `atexit`."""
    util = sys.modules.get("multiprocessing.util")
    if util and sys.modules["multiprocessing"].parent_process():
        util.Finalize(None, _finish_all, exitpriority=0)


def _after_fork() -> None:
    while _links:
        _links.pop().disown()


os.register_at_fork(after_in_child=_after_fork)
