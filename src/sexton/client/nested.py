"""The pool of a job that submits jobs. It reaches the controller through the job's own agent.

While the job waits for a child, it lends its CPUs. It takes them back before it goes on, unless its
wait timed out or was interrupted: the child that has them may be what it is about to cancel.
"""

import os
import shutil
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from sexton.client.connection import Connection
from sexton.client.job import Job
from sexton.client.pool import Pool
from sexton.client.serialize.pool_context import Workers
from sexton.client.transports import private as stack
from sexton.model.jobs import ArrayRecord, Context
from sexton.model.tasks import inputs
from sexton.model.units import show_size
from sexton.protocol import client as cp
from sexton.store.transfer import unasked_pieces
from sexton.wire import greetings
from sexton.wire.stream import short_path
from sexton.worker import current


class _Agent:
    durable = private = False

    def __init__(self, running: current.Running) -> None:
        self.owner = stack.new_owner()
        self._door, self._attempt = running.door, running.attempt
        self._abandoned = threading.Event()
        self._dial()
        self.blobs = self.incoming = f"{running.directory}/{self.owner}"
        os.makedirs(self.blobs, 0o700)

    def _dial(self) -> None:
        with socket.socket(socket.AF_UNIX) as sock, short_path(self._door) as path:
            sock.connect(path)
            sock.sendall(greetings.line("client") + b"%d\n" % self._attempt)
            self.socket = stack.blocking_socket(sock.detach())

    def reconnect(self, was_dismissed: bool) -> bool:
        while not self._abandoned.wait(0.1):
            with suppress(OSError):
                self._dial()
                if self._abandoned.is_set():
                    self.abandon()
                return True
        return False

    def abandon(self) -> None:
        self._abandoned.set()
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def bury(self) -> str:
        shutil.rmtree(self.blobs, ignore_errors=True)
        return ""

    def disown(self) -> None:
        self.socket.close()


class _Waiters(list[Any]):
    """`concurrent.futures.wait` and `as_completed` put a waiter here, and wait on its event."""

    def __init__(self, link: "_NestedLink") -> None:
        self._link = link

    def append(self, waiter: Any) -> None:
        event = waiter.event
        if "wait" not in vars(event):
            wait = event.wait
            event.wait = lambda timeout=None: event.is_set() or self._link.wait(wait, timeout)
        super().append(waiter)


class _NestedLink(Connection):
    sends_code = False  # its jobs get their parent's

    def __init__(self, backend: _Agent) -> None:
        self._waiting = 0
        self._sent: set[str] = set()
        super().__init__(backend)

    def submit(self, job: Job[Any], context: Context, message: cp.Submit) -> None:
        for _, size in inputs(message.task, None, message.options):
            if size > cp.MAX_NESTED_BYTES:
                limit = show_size(cp.MAX_NESTED_BYTES)
                raise ValueError(f"a job's own jobs take values and files of at most {limit}")
        job._waiters = _Waiters(self)
        super().submit(job, context, message)

    def watch(self, jobs: list[Job[Any]]) -> None:
        for job in jobs:
            job._waiters = _Waiters(self)
        super().watch(jobs)

    def wait(self, wait: Callable[[float | None], bool], timeout_s: float | None) -> bool:
        if timeout_s is not None and timeout_s <= 0:
            return wait(0)
        with self.lock:
            self._waiting += 1
            if self._waiting == 1:
                self._outbox.put(cp.Lend(True))
        woken = False
        try:
            woken = wait(timeout_s)
            return woken
        finally:
            with self.lock:
                self._waiting -= 1
                if is_last := not self._waiting:
                    self._outbox.put(cp.Lend(False))
            if is_last and woken:
                with suppress(ConnectionError, RuntimeError):
                    self.ask(cp.AwaitCpus())

    def shutdown(self) -> None:
        """The connection lasts as long as the call."""

    def end_workers(self, force: bool) -> None:
        """The workers are not its own, so it stops only its jobs."""
        self.stop("kill" if force else "cancel", None)

    def wait_for_all(self) -> None:
        self.ask(cp.Status())
        for job in self.own_handles():
            job.wait()

    def _carry(self, messages: list[ArrayRecord]) -> Iterator[Sequence[ArrayRecord]]:
        """The node need not share the controller's files, so they go ahead of their submits."""
        for message in messages:
            if isinstance(message, cp.Submit):
                for name, _ in inputs(message.task, None, message.options):
                    if name not in self._sent:
                        yield from ([each] for each in unasked_pieces(self.backend.incoming, name))
                    self._sent.add(name)
        yield messages

    def _write(self, sock: socket.socket, messages: list[ArrayRecord]) -> None:
        if isinstance(messages[0], cp.Hello):  # alone, as nothing may come before it
            self._sent.clear()
            super()._write(sock, [messages[0], cp.Lend(self._waiting > 0)])
            messages = messages[1:]
        for batch in self._carry(messages) if messages else ():
            super()._write(sock, list(batch))

    def _on_other(self, message: cp.ToClient) -> None:
        if isinstance(message, cp.NestedFileChunk):
            with open(
                f"{self.backend.blobs}/{message.name}", "ab" if message.offset else "wb"
            ) as file:
                file.write(message.data)
        else:
            super()._on_other(message)


class _NestedPool(Pool):
    _link: _NestedLink

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """The pool stays open for as long as its job runs."""
        if cancel_futures:
            self._link.stop("withdraw", None)
        if wait:
            self._link.wait_for_all()

    def restart_workers(self) -> None:
        raise ValueError("a job's own pool cannot do this")

    def events(self) -> Iterator[dict[str, Any]]:
        raise ValueError("a job's own pool cannot do this")

    def close(self, timeout: float | str | None = None) -> None:
        self._link.stop("cancel", None)
        self.shutdown()


def current_pool() -> Pool:
    """Returns the pool that runs the calling job. That job's children are cancelled as it ends."""
    running = current.get()
    if running is None:
        raise RuntimeError("current_pool() works only inside a job's function")
    with running.lock:
        if running.pool is None:
            link = _NestedLink(_Agent(running))

            def end() -> None:
                running.pool = None
                link.leave()

            running.at_end.append(end)
            running.pool = _NestedPool._on(link, Workers())
    pool: Pool = running.pool
    return pool
