"""Sends a worker's log records to the handlers of its client."""

import logging
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from logging import Handler, LogRecord
from typing import Any

from sexton.contain.messages import RelayFunction
from sexton.script.settings import applied_logging, destination, handlers_of

MAX_CHARACTERS = 1 << 18
_plain = logging.Formatter()


def _dump_extra(value: object) -> bytes:
    try:
        pickled = pickle.dumps(value)
        return pickled if len(pickled) <= 2 * MAX_CHARACTERS else pickle.dumps("(too large to log)")
    except Exception:
        return pickle.dumps(str(value)[:MAX_CHARACTERS])


class RelayHandler(Handler):
    """It stays on the root logger for as long as the client has handlers."""

    def __init__(self, relay: RelayFunction, name: str, is_private: bool) -> None:
        super().__init__()
        self._relay = relay
        self._process_name = name
        self._is_private = is_private
        self._is_wanted = False

    def follow_client(self) -> None:
        wanted = applied_logging.now
        if self._is_wanted != bool(wanted and wanted.has_handlers):
            self._is_wanted = not self._is_wanted
            (logging.root.addHandler if self._is_wanted else logging.root.removeHandler)(self)

    @contextmanager
    def replaceable(self) -> Iterator[None]:
        """An initializer may set up logging of its own, or send records to the client itself."""
        configure = logging.basicConfig

        def basic_config(**settings: Any) -> None:
            if sys._getframe(1).f_code.co_name != "<module>":  # which the client has run too
                logging.root.removeHandler(self)
            configure(**settings)

        logging.basicConfig = basic_config
        try:
            yield
        finally:
            logging.basicConfig = configure
        if any(hasattr(each, "enqueue") for each in logging.root.handlers):
            logging.root.removeHandler(self)

    def emit(self, record: LogRecord) -> None:
        try:
            own = [each for each in handlers_of(record.name) if each is not self]
            served = {destination(each) for each in own}
            if not self._is_private and "console" not in served:
                served |= self._keep_with_job(record)
            fields = vars(record) | {"args": None, "exc_info": None}
            fields["msg"] = record.getMessage()[:MAX_CHARACTERS]
            if record.exc_info and not record.exc_text:
                fields["exc_text"] = _plain.formatException(record.exc_info)[-MAX_CHARACTERS:]
            if record.processName == "MainProcess":  # multiprocessing has not been imported
                fields["processName"] = self._process_name
            extras = {name: _dump_extra(fields.pop(name)) for name in fields.keys() - _FIELDS}
            self._relay("record", pickle.dumps((fields, extras, served, bool(own))))
        except Exception:
            self.handleError(record)

    @staticmethod
    def _keep_with_job(record: LogRecord) -> set[str]:
        """The client of a service may have left, so what it would show goes to the job's stderr."""
        console = applied_logging.now and applied_logging.now.console
        level, *layout = console or (logging.WARNING,)
        if record.levelno >= level:
            print(logging.Formatter(*layout).format(record), file=sys.stderr)  # type: ignore[arg-type]
        return {"console"}


_FIELDS = frozenset(vars(LogRecord("", 0, "", 0, "", None, None)))
