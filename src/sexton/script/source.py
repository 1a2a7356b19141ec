"""The text of the client's script or notebook, and its main guard."""

import ast
import linecache
import sys
import threading
import warnings
from collections.abc import Iterator
from functools import lru_cache

from sexton.script.modules import script_globals

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_GUARDS = ("__name__ == '__main__'", "'__main__' == __name__")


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
