"""The pool of a job that submits jobs. It reaches the controller through the job's own agent.

While the job waits for a child, it lends its CPUs. It takes them back before it goes on, unless its
wait timed out or was interrupted: the child that has them may be what it is about to cancel.
"""

import os
import shutil
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from sexton.client.connection import Connection
from sexton.client.job import Job
from sexton.client.pool import Pool
from sexton.client.runner import ConnectedRunner
from sexton.client.transports import base
from sexton.client.worker_options import WorkerOptions
from sexton.model.jobs import ArrayRecord, Context, files_among
from sexton.model.tasks import JobValues, inputs
from sexton.model.units import show_size
from sexton.protocol import client as cp
from sexton.store.client_store import TemporaryClientStore
from sexton.store.transfer import unasked_pieces
from sexton.wire import greetings
from sexton.wire.stream import connect_when_present
from sexton.worker import current

_POLL_S = 0.05


class _AgentTransport(base.Transport):
    store: TemporaryClientStore

    def __init__(self, running: current.Running) -> None:
        self._path, self._attempt, owner = running.agent_socket, running.attempt, base.new_owner()
        super().__init__(owner, TemporaryClientStore(f"{running.directory}/{owner}"), self._dial())
        os.makedirs(self.store.directory, 0o700)

    def _dial(self) -> socket.socket:
        with socket.socket(socket.AF_UNIX) as sock:
            connect_when_present(sock, self._path, lambda: True)  # a job ends with its agent
            sock.sendall(greetings.line("client") + b"%d\n" % self._attempt)
            return base.blocking_socket(sock)

    def reconnect(self, was_shutting_down: bool) -> bool:
        while not self._abandoned.wait(0.1):
            with suppress(OSError):
                self._replace_socket(self._dial())
                return True
        return False

    def wait_closed(self) -> str:
        shutil.rmtree(self.store.directory, ignore_errors=True)
        return ""


class _Waiters(list[Any]):
    """`concurrent.futures.wait` and `as_completed` put a waiter here, and wait on its event."""

    def __init__(self, connection: "_NestedConnection") -> None:
        self._connection = connection

    def append(self, waiter: Any) -> None:
        event = waiter.event
        if "wait" not in vars(event):
            wait = event.wait
            event.wait = lambda timeout=None: event.is_set() or self._connection.wait(wait, timeout)
        super().append(waiter)


class _NestedConnection(Connection):
    transport: _AgentTransport

    def __init__(self, transport: _AgentTransport) -> None:
        self.has_called_actors = False
        self._as_arguments: dict[int, JobValues] = {}
        self._waiting = 0
        self._sent: set[str] = set()  # the files, on this connection
        self._unconfirmed = 0  # bytes that it has read
        self._on_their_way = 0  # bytes of its files
        self._room = threading.Condition()
        super().__init__(transport)

    def submit(self, job: Job[Any], context: Context, message: cp.Submit) -> None:
        for _, size in inputs(message.task, None, message.options):
            if size > cp.MAX_NESTED_BYTES:
                limit = show_size(cp.MAX_NESTED_BYTES)
                raise ValueError(f"a job's own jobs take values and files of at most {limit}")
        job._waiters = _Waiters(self)
        self.has_called_actors |= bool(message.options.actor)
        super().submit(job, context, message)

    def watch(self, jobs: list[Job[Any]]) -> None:
        for job in jobs:
            job._waiters = _Waiters(self)
        super().watch(jobs)

    def wait(self, wait: Callable[[float | None], bool], timeout_s: float | None) -> bool:
        if timeout_s is not None and timeout_s <= 0:
            return wait(0)
        with self._lock:
            self._waiting += 1
            if self._waiting == 1:
                self.send(cp.Lend(True))
        woken = False
        try:
            woken = wait(timeout_s)
            return woken
        finally:
            with self._lock:
                self._waiting -= 1
                if is_last := not self._waiting:
                    self.send(cp.Lend(False))
            if is_last and woken:
                with suppress(ConnectionError, RuntimeError):
                    self.ask(cp.AwaitCpus())

    def shutdown(self) -> None:
        """The connection lasts as long as the call."""

    def _write(self, sock: socket.socket, messages: list[ArrayRecord]) -> None:
        """The node need not share the controller's files, so they go ahead of their submits."""
        if isinstance(messages[0], cp.Hello):  # nothing may come before it
            self._sent.clear()
            self._on_their_way = 0
            super()._write(sock, [messages.pop(0)])
        for message in messages:
            files = files_among(*message.values) if isinstance(message, cp.Supply) else []
            if isinstance(message, cp.Submit):
                files = inputs(message.task, None, message.options)
            for name, _ in files:
                if name not in self._sent:
                    self._upload(sock, name)
                self._sent.add(name)
        if messages:
            super()._write(sock, messages)

    def _values_of(self, job: Job[Any]) -> JobValues:
        if job.id not in self._as_arguments:
            as_argument = self.transport.store.as_argument
            values = (
                each if isinstance(each, bytes) else as_argument(each) for each in job._values()
            )
            self._as_arguments[job.id] = tuple(values)
        return self._as_arguments[job.id]

    def _upload(self, sock: socket.socket, name: str) -> None:
        """No faster than the controller takes it. A file that is gone fails its job."""
        with suppress(FileNotFoundError):
            for piece in unasked_pieces(f"{self.transport.store.directory}/{name}", name):
                with self._room:
                    while self._on_their_way >= cp.NESTED_WINDOW_BYTES:
                        if self._is_closed or sock is not self.transport.socket:
                            return
                        self._room.wait(_POLL_S)
                    self._on_their_way += len(piece.data)
                super()._write(sock, [piece])

    def _read(self, sock: socket.socket) -> bytes:
        data = super()._read(sock)
        self._unconfirmed += len(data)
        if self._unconfirmed >= cp.NESTED_WINDOW_BYTES // 4:
            self.send(cp.Received(self._unconfirmed))
            self._unconfirmed = 0
        return data

    def _on_other(self, message: cp.ToClient) -> None:
        if isinstance(message, cp.NestedFileChunk):
            self.transport.store.write_piece(message.name, message.offset, message.data)
        elif isinstance(message, cp.Received):
            with self._room:
                self._on_their_way = max(0, self._on_their_way - message.size)
                self._room.notify()
        else:
            super()._on_other(message)


class _NestedRunner(ConnectedRunner):
    is_nested = True

    def shutdown(self, wait: bool, cancel_futures: bool) -> None:
        """The pool stays open for as long as its job runs."""
        if cancel_futures:
            self.connection.stop("withdraw")
        if wait:
            if self.feeders.are_busy():
                self.wait(self._finish_feeders, None)
            self.ask(cp.Status())  # every submit has its id by then
            self.connection.stop_reading_streams()
            lives = list(self.connection._actors)
            for job in set(self.connection.session.own_jobs.copy().values()).difference(lives):
                job._wait_for_end(None)
            self.connection._end_actors(lives)
            for job in lives:
                job._wait_for_end(None)

    def _finish_feeders(self, _: float | None) -> bool:
        self.feeders.finish()
        return True

    def end_workers(self, force: bool) -> None:
        """The workers are not its own, so it stops only its jobs."""
        self.connection.stop("kill" if force else "cancel")

    def close(self, timeout_s: float | None) -> None:
        self.end_workers(force=False)
        self.shutdown(wait=True, cancel_futures=False)

    def restart_workers(self) -> NoReturn:
        raise ValueError("a job's own pool cannot do this")

    events = restart_workers


def current_pool() -> Pool:
    """Returns the pool that runs the calling job. That job's children are cancelled as it ends."""
    running = current.get()
    if running is None:
        raise RuntimeError("current_pool() works only inside a job's function")
    with running.lock:
        if running.pool is None:
            connection = _NestedConnection(_AgentTransport(running))

            def end() -> None:
                running.pool = None
                connection.feeders.stop()
                if connection.has_called_actors:  # those calls are not its children, and go on
                    connection.flush()
                connection.disconnect(force=True)
                connection.join()

            running.at_end.append(end)
            running.pool = Pool._on(_NestedRunner(connection, WorkerOptions(), None))
    pool: Pool = running.pool
    return pool
