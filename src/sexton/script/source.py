"""The text of the client's script or notebook, and its main guard."""

import ast
import linecache
import re
import sys
import threading
import warnings
from collections.abc import Container, Iterator
from functools import lru_cache

from sexton.script.modules import script_globals

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_GUARDS = ("__name__ == '__main__'", "'__main__' == __name__")
_DESTRUCTIVE = r"(^|\.)(rmtree|unlink|rmdir|truncate|drop_all|write_text|write_bytes)$|^os\.remove$"


@lru_cache(maxsize=4096)
def parse(text: str | bytes) -> ast.Module:
    """Empty for text that is not Python."""
    try:
        with warnings.catch_warnings(action="ignore"):  # the user has had these from Python
            return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])


def path() -> str | None:
    found = script_globals().get("__file__")
    return found if isinstance(found, str) and not cells() and _read(found) else None


@lru_cache(maxsize=4)
def _read(path: str) -> str:
    """Once, as the file may be edited while the script runs."""
    return "".join(linecache.getlines(path, script_globals()))


def text() -> str:
    if found := path():
        return _read(found)
    if sys.argv[:1] == ["-c"] and len(sys.orig_argv) > len(sys.argv):
        return sys.orig_argv[-len(sys.argv)]
    return ""


def cells() -> list[str]:
    """What has been run in IPython or a notebook, as plain Python."""
    found = sys.modules["__main__"].__dict__.get("_ih")
    return found if isinstance(found, list) else []


def _guards() -> list[ast.If]:
    statements = parse(text()).body if path() else []
    return [each for each in statements if isinstance(each, ast.If) and is_guard(each.test)]


def is_guard(test: ast.expr) -> bool:
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
        return any(map(is_guard, test.values))
    return ast.unparse(test) in _GUARDS


def is_inside_guard() -> bool:
    """Whether the script is running code that an import of it would skip."""
    frame, line = sys._current_frames().get(threading.main_thread().ident or 0), 0
    while frame:
        if frame.f_globals is script_globals() and frame.f_code.co_name == "<module>":
            line = frame.f_lineno
        frame = frame.f_back
    return any(each.body[0].lineno <= line <= (each.body[-1].end_lineno or 0) for each in _guards())


def _bound(node: ast.AST) -> Iterator[str]:
    if isinstance(node, _SCOPES):
        yield node.name
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif not isinstance(node, ast.comprehension):
        for child in ast.iter_child_nodes(node):
            yield from _bound(child)


def bound_in_guard() -> frozenset[str]:
    """The globals that an import of the script would not make as the client has them."""
    return frozenset(name for guard in _guards() for each in guard.body for name in _bound(each))


def _outside_functions(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            yield child
            yield from _outside_functions(child)


def top_level_statements() -> Iterator[ast.AST]:
    """Of the script or of every cell, with all that is inside them but for functions."""
    for each in (text(), *cells()):
        yield from _outside_functions(parse(each))


def destructive_line() -> int:
    """The first that an import of the script would run, and that removes or overwrites files."""
    guarded = {each for guard in _guards() for each in ast.walk(guard)}
    for node in top_level_statements():
        if isinstance(node, ast.Call) and node not in guarded:
            called = ast.unparse(node.func)
            modes = [getattr(each, "value", "") for each in node.args[1:2] if called == "open"]
            if re.search(_DESTRUCTIVE, called) or modes in (["w"], ["wb"]):
                return node.lineno
    return 0


def use_under_guard(name: str, in_workers: Container[str]) -> int:
    """The first line on which the guard, or a function that only it calls, may change a global."""
    functions = {
        each.name: each
        for each in parse(text()).body
        if isinstance(each, ast.FunctionDef) and each.name not in in_workers
    }
    found: list[ast.AST] = list(_guards())
    for node in (each for top in found for each in ast.walk(top)):
        if isinstance(node, ast.Name) and node.id in functions:
            found.append(functions.pop(node.id))
        elif isinstance(node, ast.Attribute | ast.Subscript) and ast.unparse(node.value) == name:
            return node.lineno
    return 0
