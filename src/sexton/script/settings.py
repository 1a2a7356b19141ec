"""The settings of a process that its calls depend on, in Python itself and in common libraries.

These are made by calling a function, so each needs a row here. What a script sets by assigning to
a module needs none; see `assignments`.
"""

import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from itertools import count
from operator import methodcaller
from typing import Any, NamedTuple

from sexton.script import modules
from sexton.script.reducers import travels_by_name


class Setting(NamedTuple):
    """Each function takes the module."""

    module: str  # it is read, and applied, only once that has been imported
    read: Callable[[Any], Any]
    apply: Callable[[Any, Any], object]
    probe: Callable[[Any], Any] | None = None  # if `read` is too slow to run at each submit
    merges: bool = False  # `apply` keeps what the worker has added, so may run after any import


def _by_functions(module: str, getter: str, setter: str) -> Setting:
    return Setting(module, methodcaller(getter), lambda found, value: getattr(found, setter)(value))


def _filters(found: Any) -> Any:
    return found._get_filters() if sys.version_info >= (3, 14) else found.filters


def _read_filters(found: Any) -> list[tuple[Any, ...]]:
    """A category goes as its name, so that it does not make every worker import its library."""
    return [
        (action, text, (cls.__module__, cls.__qualname__) if travels_by_name(cls) else cls, *rest)
        for action, text, cls, *rest in _filters(found)
    ]


_not_added = list(_filters(warnings))  # the filters that the worker's own code did not add


def _apply_filters(found: Any, filters: list[tuple[Any, ...]]) -> None:
    wanted = []
    for action, text, cls, *rest in filters:
        if isinstance(cls, tuple):
            cls = modules.globals_of(sys.modules.get(cls[0])).get(cls[1])
        if cls is not None:
            wanted.append((action, text, cls, *rest))
    added = [each for each in _filters(found) if each not in wanted and each not in _not_added]
    _not_added[:] = wanted
    if _filters(found) != added + wanted:
        found.resetwarnings()
        _filters(found).extend(added + wanted)


class Logging(NamedTuple):
    loggers: dict[str, tuple[int, bool]]  # the level of each, and whether it is disabled
    disabled_up_to: int
    level_names: dict[str, int]
    has_handlers: bool
    console: tuple[int, str | None, str | None, str] | None  # its level, and its formatter's words
    captures_warnings: bool
    record_factory: Callable[..., logging.LogRecord]


def destination(handler: logging.Handler) -> str:
    """Handlers of a client and of its worker that have the same one would log a record twice."""
    stream = getattr(handler, "stream", None)
    if stream is not None and stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        return "console"
    return str(getattr(handler, "baseFilename", type(handler).__qualname__))


def handlers_of(name: str) -> Iterator[logging.Handler]:
    """Those that a record of this logger reaches."""
    logger: logging.Logger | None = logging.getLogger(name)
    while logger:
        yield from logger.handlers
        logger = logger.parent if logger.propagate else None


def _read_logging(_: object) -> Logging:
    named = list(logging.root.manager.loggerDict.values())
    loggers = [logging.root, *(each for each in named if isinstance(each, logging.Logger))]
    handlers = [each for logger in loggers for each in logger.handlers]
    console = None
    if shown := next((each for each in handlers if destination(each) == "console"), None):
        formatter = shown.formatter or logging.Formatter()
        style = {logging.StrFormatStyle: "{", logging.StringTemplateStyle: "$"}
        words = formatter._fmt, formatter.datefmt, style.get(type(formatter._style), "%")
        console = (shown.level, *words)
    changed = (each for each in loggers if each.level or each.disabled or each is logging.root)
    return Logging(
        {each.name: (each.level, each.disabled) for each in changed},
        logging.root.manager.disable,
        logging.getLevelNamesMapping(),
        any(not isinstance(each, logging.NullHandler) for each in handlers),
        console,
        warnings.showwarning is vars(logging)["_showwarning"],
        logging.getLogRecordFactory(),
    )


_probes = count()


def _probe_logging(found: Any) -> object:
    root = found.root
    return (
        root._cache.setdefault("sexton", next(_probes)),  # any change of a level empties it
        len(found._handlerList),
        root.handlers,
        warnings.showwarning,
        found._logRecordFactory,
    )


class _AppliedLogging:
    """In a worker. Only what the client has changed, or an import has undone, is set again."""

    now: Logging | None = None

    def __call__(self, _: object, wanted: Logging) -> None:
        was, self.now = self.now, wanted
        gone = dict.fromkeys(was.loggers if was else (), (logging.NOTSET, False))
        for name, state in (gone | wanted.loggers).items():
            if name != "root" or not was or was.loggers[name] != state:
                logger = logging.getLogger(name)
                logger.disabled = state[1]
                if logger.level != state[0]:
                    logger.setLevel(state[0])
        if was is wanted:
            return
        logging.disable(wanted.disabled_up_to)
        for name in wanted.level_names.keys() - logging.getLevelNamesMapping():
            logging.addLevelName(wanted.level_names[name], name)
        logging.captureWarnings(wanted.captures_warnings)
        logging.setLogRecordFactory(wanted.record_factory)


applied_logging = _AppliedLogging()


def _apply_decimal(found: Any, contexts: tuple[Any, Any]) -> None:
    current, default = contexts
    found.setcontext(current)
    for name in ("prec", "rounding", "Emin", "Emax", "capitals", "clamp", "traps"):
        setattr(found.DefaultContext, name, getattr(default, name))


def _apply_locale(found: Any, name: str | None) -> None:
    if name and found.setlocale(found.LC_ALL) != name:
        found.setlocale(found.LC_ALL, name)


def _read_locale(found: Any) -> str | None:
    """None if it is as Python starts with it, which a node may do in another way."""
    categories = (found.LC_NUMERIC, found.LC_TIME, found.LC_COLLATE, found.LC_MONETARY)
    is_set = any(found.setlocale(each) != "C" for each in categories)
    return found.setlocale(found.LC_ALL) if is_set else None


def _read_dialects(found: Any) -> dict[str, dict[str, Any]]:
    fields = ("delimiter", "doublequote", "escapechar", "lineterminator", "quotechar", "quoting")
    return {
        name: {f: getattr(found.get_dialect(name), f) for f in (*fields, "skipinitialspace")}
        for name in found.list_dialects()
    }


def _apply_dialects(found: Any, dialects: dict[str, dict[str, Any]]) -> None:
    for name, fields in dialects.items():
        found.register_dialect(name, **fields)


def _apply_errors(found: Any, state: tuple[dict[str, str], Any]) -> None:
    found.seterr(**state[0])
    found.seterrcall(state[1])


def _read_printing(found: Any) -> dict[str, Any]:
    return {name: value for name, value in found.get_printoptions().items() if value is not None}


def _read_pandas(found: Any) -> dict[str, Any]:
    config, options = found._config.config, {}
    for name, option in config._registered_options.items():
        value = config._global_config
        for part in name.split("."):
            value = value[part]
        if value != option.defval:
            options[name] = value
    return options


_pandas_options: set[str] = set()


def _apply_pandas(found: Any, options: dict[str, Any]) -> None:
    for name in _pandas_options - options.keys():
        found.reset_option(name)
    for name, value in options.items():
        found.set_option(name, value)
    _pandas_options.clear()
    _pandas_options.update(options)


def _read_matplotlib(found: Any) -> dict[str, Any]:
    """Of the backends, only one that needs neither a screen nor a notebook."""
    now = dict.copy(found.rcParams)
    backend = str(now.pop("backend")).lower()
    changed = {name: v for name, v in now.items() if dict.get(found.rcParamsOrig, name) != v}
    changed.pop("interactive", None)
    return changed | ({"backend": backend} if backend in ("agg", "pdf", "svg", "ps") else {})


def _apply_matplotlib(found: Any, changed: dict[str, Any]) -> None:
    original = dict.copy(found.rcParamsOrig)
    del original["backend"]
    dict.update(found.rcParams, original | changed)


def _read_torch(found: Any) -> tuple[Any, ...]:
    return (
        found.get_default_dtype(),
        found.are_deterministic_algorithms_enabled(),
        found.is_deterministic_algorithms_warn_only_enabled(),
    )


def _apply_torch(found: Any, state: tuple[Any, ...]) -> None:
    found.set_default_dtype(state[0])
    if state[1:] != _read_torch(found)[1:]:
        found.use_deterministic_algorithms(state[1], warn_only=state[2])


def _read_sqlite(found: Any) -> tuple[dict[Any, Any], ...]:
    def own(table: dict[Any, Any]) -> dict[Any, Any]:
        modules_of = {key: str(getattr(each, "__module__", "")) for key, each in table.items()}
        return {key: table[key] for key in table if not modules_of[key].startswith("sqlite3")}

    return own(found.adapters), own(found.converters)


def _apply_sqlite(found: Any, tables: tuple[dict[Any, Any], ...]) -> None:
    for (cls, _), adapter in tables[0].items():
        found.register_adapter(cls, adapter)
    found.converters.update(tables[1])


def _read_reducers(found: Any) -> dict[type, Callable[..., Any]]:
    """Those that the script registered, and that results will need."""
    return {
        cls: reducer
        for cls, reducer in list(found.dispatch_table.items())
        if getattr(reducer, "__module__", None) in modules.SCRIPT_NAMES
    }


SETTINGS = {
    "the recursion limit": _by_functions("sys", "getrecursionlimit", "setrecursionlimit"),
    "the limit on digits": _by_functions("sys", "get_int_max_str_digits", "set_int_max_str_digits"),
    "the warning filters": Setting("warnings", _read_filters, _apply_filters, _filters, True),
    "logging": Setting("logging", _read_logging, applied_logging, _probe_logging, True),
    "the decimal context": Setting(
        "decimal",
        lambda found: (found.getcontext(), found.DefaultContext.copy()),
        _apply_decimal,
        lambda found: repr(found.getcontext()),
    ),
    "the locale": Setting(
        "_locale", _read_locale, _apply_locale, lambda found: found.setlocale(found.LC_ALL)
    ),
    "the timeout of sockets": _by_functions("socket", "getdefaulttimeout", "setdefaulttimeout"),
    "copyreg's reducers": Setting(
        "copyreg",
        _read_reducers,
        lambda found, reducers: found.dispatch_table.update(reducers),
        lambda found: len(found.dispatch_table),
    ),
    "csv's limit on fields": _by_functions("csv", "field_size_limit", "field_size_limit"),
    "csv's dialects": Setting("csv", _read_dialects, _apply_dialects, lambda m: m.list_dialects()),
    "the known MIME types": Setting(
        "mimetypes",
        lambda found: dict(found.types_map) if found.inited else {},
        lambda found, types: [found.add_type(kind, suffix) for suffix, kind in types.items()],
        lambda found: found.inited and len(found.types_map),
    ),
    "the first weekday": _by_functions("calendar", "firstweekday", "setfirstweekday"),
    "sqlite3's adapters": Setting(
        "sqlite3", _read_sqlite, _apply_sqlite, lambda found: (found.adapters, found.converters)
    ),
    "numpy's error state": Setting(
        "numpy", lambda found: (found.geterr(), found.geterrcall()), _apply_errors
    ),
    "numpy's print options": Setting(
        "numpy",
        _read_printing,
        lambda found, options: found.set_printoptions(**options),
        lambda found: found.get_printoptions(),
    ),
    "pandas' options": Setting(
        "pandas", _read_pandas, _apply_pandas, lambda found: found._config.config._global_config
    ),
    "scikit-learn's configuration": Setting(
        "sklearn", lambda found: found.get_config(), lambda found, given: found.set_config(**given)
    ),
    "matplotlib's rcParams": Setting(
        "matplotlib", _read_matplotlib, _apply_matplotlib, lambda found: dict.copy(found.rcParams)
    ),
    "torch's defaults": Setting("torch", _read_torch, _apply_torch),
    "jax's precision": Setting(
        "jax",
        lambda found: found.config.jax_enable_x64,
        lambda found, is_on: found.config.update("jax_enable_x64", is_on),
    ),
}
