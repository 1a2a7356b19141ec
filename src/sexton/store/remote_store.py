"""The value store of a client that shares no disk with its service.

Large arguments wait in a temporary directory of its own, and are uploaded ahead of the messages
that name them. Results stay with the service, and are read from there when they are asked for.
"""

import io
import os
import shutil
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import BinaryIO

from sexton.contain import rundir
from sexton.model.jobs import ArrayRecord, Context, File, Outcome, files_among
from sexton.model.tasks import inputs
from sexton.model.units import printable
from sexton.protocol import client as cp
from sexton.protocol import files as fp
from sexton.store import archives
from sexton.store.client_store import LARGE_BYTES, ClientStore, ResultFiles, ValueRef
from sexton.store.file_links import FileLinks, FileSource, RemoteFile
from sexton.wire import value_files

_MAX_OFFERED = 1000  # in one message
_MAX_REMEMBERED = 10_000


class RemoteClientStore(ClientStore):
    def __init__(self, source: FileSource, service: str, owner: int) -> None:
        """Jobs whose stores have the same `service` may be each other's arguments."""
        super().__init__(f"service {service}", rundir.new_path())
        self._links = FileLinks(source)
        self.open = self._open
        self._owner = owner
        self._pid = os.getpid()
        self._making = threading.Lock()
        self._directory_lock: int | None = None
        self._files = weakref.WeakValueDictionary[str, ValueRef]()
        self._context: Context | None = None  # of the submits that follow
        self._sent: set[str] = set()  # which the service keeps while this connection lasts

    def close(self) -> None:
        """Results can still be read, for as long as the service is there."""
        super().close()
        self._links.close_idle(for_good=True)
        self.remove_copies()

    def remove_copies(self) -> None:
        with self._making:
            if self._directory_lock is not None and self._pid == os.getpid():
                shutil.rmtree(self._incoming, ignore_errors=True)
                os.close(self._directory_lock)
                self._directory_lock = None

    def _make_directory(self) -> None:
        """It is locked as a run directory is, so that a later client sweeps up after a kill."""
        with self._making:
            super()._make_directory()
            if self._directory_lock is None:
                self._directory_lock = rundir.take_lock(self._incoming)
                rundir.clear_abandoned()

    def _name_to_write(self, reused: bool) -> str:
        self._make_directory()
        return value_files.remote_name(self._owner, os.urandom(12).hex(), reused=reused)

    def _sync(self, path: str) -> None:
        """The service syncs its copy."""

    def _file_ref(self, file: File) -> ValueRef:
        ref = self._files[file[0]] = self._files.get(file[0]) or ValueRef(file, self._incoming)
        return ref

    def find_file(self, file: File) -> ValueRef | None:
        return self._files.get(file[0]) if os.path.exists(f"{self._incoming}/{file[0]}") else None

    def forget_uploads(self) -> None:
        """On a new connection, or after a refusal: the service may have lost them."""
        self._sent = set()

    def on_reconnected(self) -> None:
        self.forget_uploads()
        self._links.close_idle()

    def _files_named_in(self, messages: Iterable[ArrayRecord]) -> list[File]:
        files: list[File] = []
        for message in messages:
            if type(message) is cp.Submit:
                files += inputs(message.task, self._context, message.options)
            elif type(message) is cp.UseContext:
                self._context = message.context
            elif type(message) is cp.Prepare:
                files += message.context.files()
            elif type(message) is cp.Request and type(query := message.query) is cp.RetryJobs:
                files += (file for _, file, _ in (query.options.files if query.options else ()))
        return list(dict.fromkeys(files))

    def upload_for(self, messages: list[ArrayRecord], goes_on: Callable[[], bool]) -> str:
        """Returns what went wrong, or "". `goes_on` is asked between pieces."""
        sent, errors = self._sent, [""]
        files = [each for each in self._files_named_in(messages) if each[0] not in sent]
        for at in range(0, len(files), _MAX_OFFERED):
            some = files[at : at + _MAX_OFFERED]
            try:
                errors.append(self._links.upload(self._incoming, some, goes_on))
            except value_files.Unreachable as error:
                return str(error)
            if len(sent) > _MAX_REMEMBERED:
                sent.clear()
            if not errors[-1]:
                sent.update(name for name, _ in some if name.endswith(value_files.REUSED))
        return max(errors)

    def _open(self, file: File) -> BinaryIO:
        with suppress(FileNotFoundError):
            return open(f"{self._incoming}/{file[0]}", "rb")
        if file[1] < LARGE_BYTES:
            return io.BytesIO(b"".join(self._links.download(file, 0)))
        return io.BufferedReader(RemoteFile(self._links, file))

    def hold(self, outcome: Outcome) -> ResultFiles | None:
        files = outcome.files() if outcome.value is None else files_among(outcome.value)
        return ResultFiles(self._open) if sum(size for _, size in files) >= LARGE_BYTES else None

    def unpack(self, fetched: cp.Fetched) -> str:
        """Puts what a job fetched in its place, once. Returns what went wrong, or ""."""
        cwd = os.fsdecode(fetched.cwd)
        try:
            cause = self._unpack(fetched, cwd)
        except (archives.ArchiveError, OSError, ValueError) as error:
            cause = str(error)
        return cause and printable(f"cannot put what it fetched in {cwd}: {cause}")

    def _unpack(self, fetched: cp.Fetched, cwd: str) -> str:
        which = fetched.job, fetched.archive[0]
        try:
            with io.BufferedReader(RemoteFile(self._links, fetched.archive)) as archive:
                archives.unpack(archive, cwd)
        except value_files.Removed:  # another client on this machine may have been quicker
            return self._links.ask(fp.CheckFetched(*which))
        with suppress(value_files.Unreachable):
            self._links.ask(fp.RemoveFetched(*which))
        return ""
