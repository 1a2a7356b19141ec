"""The handles of jobs that were looked up by their ids."""

from typing import Any

from sexton.client.job import Job, ResultReader
from sexton.model.jobs import Final
from sexton.store.client_store import ClientStore


class WatchedJob(Job[Any]):
    """One that was looked up by its id."""

    _looked_up = True


class StoredJob(WatchedJob):
    """Its result stays in a journal's store, and is not unpickled until it is asked for."""

    _unread: tuple[ResultReader, Final, ClientStore] | None = None

    def _on_final(self, final: Final, store: ClientStore) -> None:
        if self._reader and final.state == "done":
            self._unread, self._reader = (self._reader, final, store), None
        super()._on_final(final, store)

    def _load(self) -> None:
        """For asyncio, which would wait for ever if `result` raised what `exception` had not."""
        super()._load()
        try:
            if self._unread:
                self.result()
        except Exception as error:
            self._exception = error

    def result(self, timeout: float | None = None) -> Any:
        super().result(timeout)
        with self._condition:
            if self._unread:
                reader, final, store = self._unread
                self._result, self._unread = reader(self, final, store), None
            return self._result
