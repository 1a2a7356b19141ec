"""Finds what an iterator can reach, and so whether it is tied to the thread of its caller.

The search is bounded, and runs none of the user's code. It follows what objects hold, and the
globals that the user's own functions name. It does not follow the globals of a library.
"""

import _thread
import gc
import io
import queue
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from contextvars import Token
from functools import lru_cache
from itertools import islice
from types import CodeType, FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any

from sexton.client.map.source import Source
from sexton.wire.values import ATOMS

_MAX_OBJECTS = 1000
_MAX_ELEMENTS = 16  # of one container
_MAX_ATTRIBUTES = 64
_CONTAINERS = (list, tuple, set, frozenset, deque)
_FOR_OTHER_THREADS = (threading.Event, threading.Semaphore, queue.Queue, queue.SimpleQueue)
# Libraries whose connections, modes or windows belong to a thread.
_THREAD_BOUND = frozenset({
    "PyQt5", "PyQt6", "PySide2", "PySide6", "django", "gevent", "greenlet", "jax", "matplotlib",
    "peewee", "playwright", "signal", "tensorflow", "tkinter", "torch",
})  # fmt: skip
_THREAD_FUNCTIONS = frozenset({"current_thread", "get_event_loop", "get_ident", "get_running_loop"})
# What these hold is no concern of an input, even if it can be closed.
_NOT_SEARCHED = frozenset({
    "logging", "multiprocessing", "queue", "sexton", "socket", "ssl", "subprocess", "threading",
})  # fmt: skip


def _package(module: object) -> str:
    return module.partition(".")[0] if isinstance(module, str) else ""


def is_own_code(namespace: dict[str, Any]) -> bool:
    """Whether these are the globals of the user's script, or of a module that is not installed."""
    package, path = _package(namespace.get("__name__")), str(namespace.get("__file__"))
    is_library = package in sys.stdlib_module_names or package == "sexton" or "-packages/" in path
    return package == "__main__" or not is_library


@lru_cache(maxsize=256)
def _names(code: CodeType) -> frozenset[str]:
    inner = (_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(code.co_names).union(*inner)


def _is_bound(value: Any, kind: type) -> bool:
    if issubclass(kind, io.IOBase):  # a pipe or a terminal is what a slow input is made of
        with suppress(OSError, ValueError):
            is_stdin = value is sys.stdin or value is getattr(sys.stdin, "buffer", None)
            is_output = value is sys.stdout or value is sys.stderr
            return not (is_stdin or is_output) and value.readable() and value.seekable()
        return False
    if kind is _thread.RLock:
        return bool(value._is_owned())
    if issubclass(kind, threading.local | Token):
        return True
    if kind.__module__ == "itertools":  # these share their source with another iterator
        return kind.__name__ in ("_grouper", "_tee")
    if any(_package(base.__module__) in _THREAD_BOUND for base in kind.__mro__):
        return True
    return kind is not GeneratorType and hasattr(kind, "close")


class Reach:
    """It holds none of the objects, but knows them by their ids."""

    def __init__(self, items: Iterator[Any]) -> None:
        self.is_bound = False  # to this thread, or to something that the caller may close
        self.waits_for_threads = False  # it has an Event or a Queue
        self.uses_a_pool = False
        self.names: set[str] = set()  # that its code mentions
        self.variables: set[tuple[str, int]] = set()  # globals and closures, with their values
        self.objects: set[int] = set()
        self.empty: set[int] = set()  # containers
        waiting = deque[Any]([items])
        while waiting and len(self.objects) < _MAX_OBJECTS and not self.is_bound:
            value = waiting.popleft()
            if type(value) not in ATOMS and id(value) not in self.objects:
                self.objects.add(id(value))
                with suppress(RuntimeError):  # another thread has changed a container
                    waiting += self._visit(value)

    def _visit(self, value: Any) -> Iterable[object]:
        kind = type(value)
        if kind is FunctionType:
            return self._visit_function(value)
        if issubclass(kind, ModuleType):
            name = object.__getattribute__(value, "__dict__").get("__name__")  # it may be lazy
            self.is_bound = _package(name) in _THREAD_BOUND
            return ()
        if issubclass(kind, type):
            self.is_bound = any(_package(b.__module__) in _THREAD_BOUND for b in value.__mro__)
            bases = (base for base in value.__mro__ if _is_own_class(base))
            return [each for base in bases for each in islice(vars(base).values(), _MAX_ATTRIBUTES)]
        if kind in (CodeType, FrameType):
            return ()
        if kind is dict or kind in _CONTAINERS:
            if not value:
                self.empty.add(id(value))
            if kind is dict:
                return list(islice(value.values(), _MAX_ATTRIBUTES))
            return list(islice(value, _MAX_ELEMENTS))
        self.waits_for_threads |= issubclass(kind, _FOR_OTHER_THREADS)
        self.uses_a_pool |= _package(kind.__module__) == "sexton"
        if _package(kind.__module__) in _NOT_SEARCHED and kind is not Source:
            return ()
        self.is_bound = _is_bound(value, kind)
        return () if issubclass(kind, io.IOBase) else gc.get_referents(value)[:_MAX_ATTRIBUTES]

    def _visit_function(self, function: FunctionType) -> Iterable[object]:
        code, namespace = function.__code__, function.__globals__
        found: list[tuple[str, object]] = []
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it has no value yet
                found.append((name, cell.cell_contents))
        self.is_bound = _package(namespace.get("__name__")) in _THREAD_BOUND
        if is_own_code(namespace):
            self.names |= (names := _names(code))
            self.is_bound = not _THREAD_FUNCTIONS.isdisjoint(names)
            found += [(name, namespace[name]) for name in names if name in namespace]
            modules = [vars(each) for _, each in found if type(each) is ModuleType]
            for module in filter(is_own_code, modules):
                found += [(name, module[name]) for name in names if name in module]
        self.variables.update((name, id(value)) for name, value in found)
        return [*(value for _, value in found), function.__defaults__, function.__kwdefaults__]


def _is_own_class(cls: type) -> bool:
    module = sys.modules.get(cls.__module__) if isinstance(cls.__module__, str) else None
    return type(module) is ModuleType and is_own_code(vars(module))
