"""Tells from the caller's source whether it is about to change what a slow input still needs.

If it is, `map` reads the whole input before it returns, as `ProcessPoolExecutor` does. This sees
only the user's own functions that are on the stack, and not those that they will call.
"""

import ast
import linecache
import math
import sys
import warnings
from collections.abc import Iterator, Mapping
from functools import lru_cache
from types import FrameType
from typing import Any

from sexton.client.map.ties import Reach, is_own_code

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_LOOPS = (ast.For, ast.AsyncFor, ast.While, *_COMPREHENSIONS)
_CHANGING_METHODS = frozenset({
    "add", "append", "cleanup", "clear", "close", "discard", "extend", "fill", "insert", "pop",
    "popitem", "popleft", "remove", "reverse", "sort", "update",
})  # fmt: skip
_TAKERS = frozenset({"dict", "extend", "list", "max", "min", "set", "sorted", "sum", "tuple"})
_WRAPPERS = frozenset({"enumerate", "zip"})
_UNKNOWN = object()


def will_disturb(reach: Reach) -> bool:
    frame: FrameType | None = sys._getframe()
    while frame:
        if is_own_code(frame.f_globals):
            lines = linecache.getlines(frame.f_code.co_filename, frame.f_globals)
            if tree := _parse("".join(lines)):
                caller = _Caller(frame, tree, reach)
                if (disturbs := caller.will_disturb()) or caller.last_line:
                    return disturbs
        frame = frame.f_back
    return False


@lru_cache(maxsize=4)
def _parse(source: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return None


def _spans(node: Any, line: int) -> bool:
    return bool(getattr(node, "lineno", line) <= line <= getattr(node, "end_lineno", line))


def _nodes(scope: ast.AST, line: int) -> Iterator[Any]:
    """Those of the scope itself, without the scopes in it that are not running."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, _COMPREHENSIONS) and not _spans(node, line):
            yield from (node, first := node.generators[0].iter, *_nodes(first, line))
        elif not isinstance(node, _FUNCTIONS):
            yield node
            yield from _nodes(node, line)


def _ends_with_a_map(block: ast.With, line: int) -> bool:
    last = block.body[-1]
    call = getattr(last, "value", None)
    if isinstance(call, ast.Call) and _name_of(call) == "append" and call.args:
        call = call.args[0]
    return _is_the_map(call, line)


def _is_the_map(node: object, line: int) -> bool:
    is_method = isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "map"
    return is_method and _spans(node, line)


def _name_of(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


class _Caller:
    def __init__(self, frame: FrameType, tree: ast.Module, reach: Reach) -> None:
        self._frame, self._reach = frame, reach
        self._line = line = frame.f_lineno
        name = frame.f_code.co_name
        scopes = [
            node
            for node in ast.walk(tree)
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and _spans(node, line)
            if name != "<module>"
        ]
        self._nodes = list(_nodes(scopes[-1] if scopes else tree, line))
        self._locals: Mapping[str, object] = frame.f_locals
        self._around = [n for n in self._nodes if hasattr(n, "lineno") and _spans(n, line)]
        self._result_names = {
            getattr(target, "id", "")
            for node in self._around
            if isinstance(node, ast.Assign) and _is_the_map(node.value, line)
            for target in node.targets
        }
        self.last_line = self._last_line()

    def _is_the_results(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Name):
            return node.id in self._result_names and node.lineno >= self._line
        if isinstance(node, ast.Call) and _name_of(node) in _WRAPPERS:
            return any(map(self._is_the_results, node.args))
        return _is_the_map(node, self._line)

    def _last_line(self) -> int | None:
        """Of the first code that takes the results, after which the input no longer matters."""
        ends: list[int] = []
        for node in self._nodes:
            if isinstance(node, ast.For):
                taken = [node.iter]
            elif isinstance(node, _COMPREHENSIONS):
                taken = [node.generators[0].iter] * (not isinstance(node, ast.GeneratorExp))
            elif isinstance(node, ast.Call) and _name_of(node) == "next":
                taken = [each for each in node.args if _is_the_map(each, self._line)]
            else:
                taken = (
                    node.args if isinstance(node, ast.Call) and _name_of(node) in _TAKERS else []
                )
            if any(map(self._is_the_results, taken)):
                ends.append(node.end_lineno or node.lineno)
        return min(ends, default=None)

    def will_disturb(self) -> bool:
        around, last = self._around, self.last_line
        if any(isinstance(n, ast.With) and _ends_with_a_map(n, self._line) for n in around):
            return True  # what the block has opened or set is about to be undone
        if self._reach.waits_for_threads:
            return False  # it is meant to run beside other code, and may be waiting for the caller
        loops = [n for n in around if isinstance(n, _LOOPS) and not (last and _spans(n, last))]
        first = min((loop.lineno for loop in loops), default=self._line)
        later = [n for n in self._nodes if first <= getattr(n, "lineno", 0) <= (last or math.inf)]
        # An input may wait for a flag, so setting one is no reason to wait for the input.
        flags = [
            target
            for node in later
            if isinstance(node, ast.Assign) and type(getattr(node.value, "value", None)) is bool
            for target in node.targets
        ]
        changes = (node for node in later if node not in flags)
        return any(map(self._changes_something, changes)) or self._reads_the_same(
            later, bool(loops)
        )

    def _value(self, node: ast.AST) -> object:
        """Of a name or an attribute. An element stands for its container."""
        if isinstance(node, ast.Name):
            return self._locals.get(node.id, self._frame.f_globals.get(node.id, _UNKNOWN))
        if isinstance(node, ast.Attribute):
            return getattr(self._value(node.value), "__dict__", {}).get(node.attr, _UNKNOWN)
        return self._value(node.value) if isinstance(node, ast.Subscript) else _UNKNOWN

    def _is_data(self, node: ast.AST) -> bool:
        """A container that was empty is for messages, and the input has nothing to lose in it."""
        found = id(self._value(node))
        return found in self._reach.objects and found not in self._reach.empty

    def _changes_something(self, node: ast.AST) -> bool:
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            return self._is_data(node.target)
        if isinstance(node, ast.Call):
            name = _name_of(node)
            if name == "zip":  # with a list that the input fills
                return any(id(self._value(each)) in self._reach.empty for each in node.args)
            owner = getattr(node.func, "value", node)
            return name == "chdir" or (name in _CHANGING_METHODS and self._is_data(owner))
        if isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
            return False
        if isinstance(node, ast.Name):
            found = id(self._value(node))
            return (node.id, found) in self._reach.variables and found not in self._reach.empty
        if isinstance(node, ast.Attribute):
            return node.attr in self._reach.names and self._is_data(node.value)
        return isinstance(node, ast.Subscript) and self._is_data(node.value)

    def _reads_the_same(self, later: list[Any], repeats: bool) -> bool:
        """Whether it will go on to use an iterator that the input reads from."""
        names = [node for node in later if isinstance(node, ast.Name)]
        renewed = {node.id for node in names if isinstance(node.ctx, ast.Store)}
        statements = [node for node in self._around if isinstance(node, ast.stmt)]
        end = getattr(statements[-1], "iter", statements[-1]).end_lineno if statements else 0
        return any(
            (repeats or node.lineno > (end or 0))
            and node.id not in renewed
            and isinstance(self._value(node), Iterator)
            and self._is_data(node)
            for node in names
        )
