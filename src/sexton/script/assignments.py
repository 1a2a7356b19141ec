"""Finds what the client's code may have changed in the modules that it imported.

A worker imports each module afresh, so it would miss `config.LEVEL = 5`, `config.load(path)` or
`mp.dps = 50`. The script's source shows where it assigns to a module, and so does that of the
user's own functions that it refers to. Whatever the client has in those **places** travels.

Nothing else of a module does. What an import computes, such as a path or a device, is the worker's.
"""

import ast
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from types import ModuleType
from typing import Any

from sexton.script import caches, modules, reducers, source
from sexton.script.places import AttrPath, Change, Key, Result, is_container
from sexton.script.settings import SETTINGS
from sexton.script.variables import ABSENT

_MAX_DEFINITIONS = 2000
_MAX_SCANNED_BYTES = 256 << 10
_MAX_GUESSED_BYTES = 256 << 10
# These describe the process, and reach a worker in other ways or must not.
_NOT_CARRIED = {"sys", "os", "posix", "warnings", "multiprocessing", "sexton", "__main__"}
_MUTATORS = {"append", "appendleft", "extend", "insert", "remove", "pop", "popitem", "clear"}
_MUTATORS |= {"sort", "reverse", "add", "discard", "update", "setdefault", "__setitem__"}
_MUTATORS |= {"read", "read_dict", "read_string", "read_file", "set"}  # of configparser
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_LEAVES = (ast.Constant, ast.expr_context, ast.operator, ast.cmpop, ast.Expr)
# Calls that configure a library.
_VERBS = "add|register|configure|setup|install|enable|disable|patch"
_CONFIGURES = re.compile(rf"({_VERBS})(_.*)?|pandas")
# Workers get the settings of these, or of the library that they build on.
_CARRIED = {each.module for each in SETTINGS.values()} - {"pandas"}
_CARRIED |= {"seaborn", "sexton", "joblib"}

Position = tuple[int, int]  # a cell and a line of the script


@lru_cache(maxsize=_MAX_DEFINITIONS)
def _walk(tree: ast.AST) -> list[ast.AST]:
    """Without the nodes that say nothing of names. Each pool and each import scans anew."""
    nodes = [tree]
    for node in nodes:  # in the order of `ast.walk`, which takes twice as long
        for name in node._fields:
            child = getattr(node, name, None)
            if type(child) is list:
                nodes += [each for each in child if isinstance(each, ast.AST)]
            elif isinstance(child, ast.AST) and name != "ctx":
                nodes.append(child)
    return [each for each in nodes if not isinstance(each, _LEAVES)]


class Scope:
    """What the names in one function, or at the top of a script, stand for."""

    def __init__(self, module: str, imports: dict[str, AttrPath], node: ast.AST) -> None:
        self.module = module
        self.position: Position = (0, 0)  # from which the script reaches it
        self.is_script = module in modules.SCRIPT_NAMES
        self.names = dict(imports)
        declarations = (each for each in _walk(node) if isinstance(each, ast.Global))
        self.declared = {name for each in declarations for name in each.names}
        self._local = {
            each.arg if isinstance(each, ast.arg) else each.id
            for each in _walk(node)
            if isinstance(each, ast.arg)
            or (isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store))
        } - self.declared

    def place(self, node: ast.AST) -> AttrPath | None:
        if isinstance(node, ast.Name):
            if node.id in self.names:
                return self.names[node.id]
            found = modules.globals_of(sys.modules.get(self.module)).get(node.id, ABSENT)
            if isinstance(found, ModuleType):
                return AttrPath(found.__name__)
            is_global = not self.is_script and node.id not in self._local and found is not ABSENT
            return AttrPath(self.module, (node.id,)) if is_global else None
        if isinstance(node, ast.Attribute):
            owner = self.place(node.value)
            return owner and owner.then(node.attr)
        if isinstance(node, ast.Call) and (getter := self.place(node.func)):
            return getter.then(Result()) if caches.is_getter(getter.value()) else None
        if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
            owner = self.place(node.value)
            if owner and hasattr(owner.value(), "keys"):
                return owner.then(Key(node.slice.value))
        return None

    def container(self, node: ast.AST) -> AttrPath | None:
        """The nearest place that holds what the expression stands for."""
        while not (found := self.place(node)):
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
                if node.func.attr not in ("setdefault", "get"):
                    return None
                node = node.func.value
            elif isinstance(node, ast.Subscript | ast.Attribute):
                node = node.value
            else:
                return None
        return found

    def namespace(self, node: ast.AST) -> AttrPath | None:
        """The owner of the dict that `vars(x)`, `x.__dict__` or `globals()` gives."""
        match node:
            case ast.Attribute(value=owner, attr="__dict__") | ast.Call(ast.Name("vars"), [owner]):
                return self.place(owner)
            case ast.Call(ast.Name("globals")) if not self.is_script:
                return AttrPath(self.module)
        return None


def imports_in(module: str, tree: ast.AST) -> dict[str, AttrPath]:
    package = modules.globals_of(sys.modules.get(module)).get("__package__") or ""
    found: dict[str, AttrPath] = {}
    for node in _walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                found[alias.asname or top] = AttrPath(alias.name if alias.asname else top)
        elif isinstance(node, ast.ImportFrom):
            base = package.split(".")[: package.count(".") + 2 - node.level] if node.level else []
            origin = AttrPath(".".join(filter(None, [*base, node.module])))
            for alias in node.names:
                names = [alias.name] if alias.name != "*" else _public_names(origin.value())
                found |= {alias.asname or name: origin.then(name) for name in names}
    return found


def _public_names(owner: object) -> list[str]:
    return [name for name in getattr(owner, "__dict__", {}) if not name.startswith("_")]


def _lazy_names(function: ast.AST, declared: set[str]) -> set[str]:
    """Globals that a function reads before it sets them, to make something once or to count.

    Each worker has its own. But a function that takes arguments may be setting them for good.
    """
    if not isinstance(function, _FUNCTIONS):
        return set()
    nodes = list(_walk(function))
    uses = [each for each in nodes if isinstance(each, ast.Name) and each.id in declared]
    first = {each.id: each for each in sorted(uses, key=lambda each: -each.lineno)}
    counted = {each.target for each in nodes if isinstance(each, ast.AugAssign)}
    if not any(isinstance(each.ctx, ast.Load) or each in counted for each in first.values()):
        return set()
    if not any(isinstance(each, ast.arg) for each in _walk(function.args)):
        return declared
    return {
        target.id
        for each in nodes
        if isinstance(each, ast.Assign) and getattr(each.value, "value", None) is True
        for target in each.targets
        if isinstance(target, ast.Name) and isinstance(first.get(target.id, target).ctx, ast.Load)
    }


def _handed_on(node: ast.AST) -> list[ast.expr]:
    """What the node gives another name: as an argument, by assignment, or in a loop."""
    match node:
        case ast.Call(ast.Attribute(owner, "values" | "items")):
            return [owner]
        case ast.Call():
            return [*node.args, *(each.value for each in node.keywords)]
        case ast.Assign(value=value) | ast.For(iter=value):
            return [value]
    return []


def _is_small_data(value: object) -> bool:
    """And of a kind that can be changed in place."""
    is_object = hasattr(value, "__dict__") and not isinstance(value, ModuleType | Enum)
    if callable(value) or reducers.is_random(type(value)) or not (is_object or is_container(value)):
        return False
    with suppress(Exception):
        return reducers.digest(value, _MAX_GUESSED_BYTES) is not None
    return False


class _Scan:
    def __init__(self, sources: dict[str, bytes]) -> None:
        self._sources = sources
        self._imports: dict[str, dict[str, AttrPath]] = {}
        self._seen: set[object] = set()
        self._waiting: list[tuple[ast.AST, Scope]] = []
        self._imported_at: dict[str, Position] = {}
        self._changed_at: dict[AttrPath, Position] = {}
        self.changes: dict[AttrPath, Change] = {}

    def run(self, running: list[tuple[str, str]]) -> list[Change]:
        """`running` names the functions of own modules that have led to this submit."""
        trees = list(map(source.parse, [source.text(), *source.cells()]))
        imports = {name: at for tree in trees for name, at in imports_in("__main__", tree).items()}
        for number, tree in enumerate(trees):
            scope = Scope("__main__", imports, tree)
            scope.position = number, 0
            self._visit(tree, scope)
        for module, name in running:
            self._follow(module, name, None, (len(trees), 0))
        changes = self._finish()
        return [each._replace(importers=self._importers(each.place)) for each in changes]

    def changed_by_import(self, module: str) -> set[str]:
        """The other modules that the top level of an own module may change, as a plugin does."""
        tree = _top_level(source.parse(self._sources[module]))
        self._seen, self.changes = set(), {}
        self._visit(tree, Scope(module, self._imports_of(module), tree))
        return {each.place.module for each in self._finish()} - {module}

    def _finish(self) -> list[Change]:
        while self._waiting:
            self._visit(*self._waiting.pop())
        return list(self.changes.values())

    def _importers(self, place: AttrPath) -> tuple[str, ...] | None:
        """A module may have copied or used the value as it was imported, so the order matters."""
        word = place.module.rpartition(".")[2].encode()
        found = [
            name
            for name, text in self._sources.items()
            if name != place.module and word in text and place.module in self._imported_by(name)
        ]
        changed_at = self._changed_at[place]
        is_early = any(self._imported_at.get(name, (0, 0)) > changed_at for name in found)
        return None if is_early else tuple(found) * (place.module in self._sources)

    def _imported_by(self, module: str) -> set[str]:
        return {each.module for each in self._imports_of(module).values()}

    def _imports_of(self, module: str) -> dict[str, AttrPath]:
        if module not in self._imports:
            self._imports[module] = imports_in(module, source.parse(self._sources[module]))
        return self._imports[module]

    def _follow(self, module: str, qualname: str, instance: AttrPath | None, at: Position) -> None:
        """Queues an own function, or each method of an own class."""
        key = module, qualname, instance
        if module not in self._sources or key in self._seen or len(self._seen) > _MAX_DEFINITIONS:
            return
        self._seen.add(key)
        tree = source.parse(self._sources[module])
        name, _, method = qualname.partition(".")
        for node in _definitions(tree, name):
            for each in _definitions(node, method) if isinstance(node, ast.ClassDef) else [node]:
                scope = Scope(module, self._imports_of(module), each)
                scope.position = at
                is_method = each is not node and isinstance(each, _FUNCTIONS)
                parameters = each.args.args if is_method else []
                if parameters and parameters[0].arg in ("cls", "mcs", "mcls"):
                    scope.names[parameters[0].arg] = AttrPath(module, (name,))
                elif parameters and instance:
                    scope.names[parameters[0].arg] = instance
                self._waiting.append((each, scope))

    def _refer(self, place: AttrPath, position: Position) -> None:
        value = place.value()
        function = getattr(value, "__func__", value)
        module = getattr(function, "__module__", None)
        if module not in self._sources:
            return
        owner = getattr(value, "__self__", None)
        instance = place.parent if owner is not None and not isinstance(owner, type) else None
        name = getattr(function, "__qualname__", None)
        if isinstance(name, str):
            self._follow(module, name, instance, position)
        elif callable(value):
            self._follow(module, f"{type(value).__qualname__}.__call__", place, position)

    def _visit(self, tree: ast.AST, scope: Scope) -> None:
        lazy = _lazy_names(tree, scope.declared)
        for node in _walk(tree):
            is_store = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
            if scope.is_script:
                scope.position = scope.position[0], getattr(node, "lineno", 0)
                for handed in _handed_on(node):
                    self._add_if_changeable(scope.place(handed), scope)
            if isinstance(node, ast.Import | ast.ImportFrom) and scope.is_script:
                for each in imports_in(scope.module, node).values():
                    self._imported_at.setdefault(each.module, scope.position)
            elif isinstance(node, ast.Name) and is_store:
                if not scope.is_script and node.id in scope.declared - lazy:
                    self._add(AttrPath(scope.module, (node.id,)), False, scope)
            elif isinstance(node, ast.Attribute | ast.Subscript) and is_store:
                if owner := scope.namespace(node.value):
                    self._add_all(owner, scope)
                elif place := scope.place(node):
                    self._add(place, False, scope)
                else:
                    self._add(scope.container(node.value), True, scope)
            elif isinstance(node, ast.Call):
                self._visit_call(node, scope)
            elif isinstance(node, ast.Name | ast.Attribute) and (place := scope.place(node)):
                self._refer(place, scope.position)

    def _visit_call(self, call: ast.Call, scope: Scope) -> None:
        match call:
            case ast.Call(ast.Name("setattr"), [owner, ast.Constant(str(name)), _]):
                place = scope.place(owner)
                self._add(place and place.then(name), False, scope)
            case ast.Call(ast.Name("setattr"), [owner, _, _]):
                self._add_all(scope.place(owner), scope)
            case ast.Call(ast.Attribute(owner, method)) if method in _MUTATORS:
                self._add_all(scope.namespace(owner), scope)
                self._add(scope.container(owner), True, scope)

    def _add_if_changeable(self, place: AttrPath | None, scope: Scope) -> None:
        """Nobody can tell from the source what is done to it under its other name."""
        if place and place.module in self._sources and _is_small_data(place.value()):
            self._add(place, True, scope, is_certain=False)

    def _add_all(self, owner: AttrPath | None, scope: Scope) -> None:
        if owner and owner.module in self._sources:
            for name in _public_names(found := owner.value()):
                value = vars(found)[name]
                if not (callable(value) or isinstance(value, ModuleType | classmethod | property)):
                    self._add(owner.then(name), False, scope, is_certain=False)

    def _add(
        self, place: AttrPath | None, in_place: bool, scope: Scope, is_certain: bool = True
    ) -> None:
        if not place or not place.steps or place.module.partition(".")[0] in _NOT_CARRIED:
            return
        is_unchangeable = in_place and is_certain and not is_container(place.value())
        if place.parent.value() is ABSENT or is_unchangeable:
            return
        self._changed_at.setdefault(place, scope.position)
        earlier = self.changes.get(place, Change(place, True, False))
        by_script = earlier.by_script or (scope.is_script and is_certain)
        self.changes[place] = Change(place, earlier.in_place and in_place, by_script)


@lru_cache(maxsize=_MAX_DEFINITIONS)
def _top_level(node: ast.AST) -> ast.AST:
    """What an import runs: not the bodies of functions, nor what a main guard holds."""
    found: list[Any] = []
    for child in ast.iter_child_nodes(node):
        if isinstance(child, _FUNCTIONS):
            found += child.decorator_list
        elif isinstance(child, ast.ClassDef):
            found += [*child.decorator_list, *child.bases, *child.keywords]
        elif not (isinstance(child, ast.If) and source.is_guard(child.test)):
            found.append(child)
    return ast.Module(found, [])


def find_changes(sources: dict[str, bytes], running: list[tuple[str, str]]) -> list[Change]:
    """`sources` are those of the user's own modules, in the order of their import.

    A change with no steps only has the worker import the modules that make it.
    """
    scan = _Scan(sources)
    changes, size = scan.run(running), 0
    importers: dict[str, list[str]] = {}
    for module, text in reversed(sources.items()):  # the script's own imports end last
        if (size := size + len(text)) > _MAX_SCANNED_BYTES:
            break
        for changed in scan.changed_by_import(module) & sources.keys():
            importers.setdefault(changed, []).insert(0, module)
    changes += (Change(AttrPath(name), False, False, tuple(by)) for name, by in importers.items())
    return changes


def configuring_calls() -> dict[str, str]:
    """Each library's first top-level call that configures it, if nothing carries its effect."""
    nodes = list(source.top_level_statements())
    tree = ast.Module([each for each in nodes if isinstance(each, ast.Import | ast.ImportFrom)], [])
    scope, found = Scope("__main__", imports_in("__main__", tree), tree), dict[str, str]()
    for node in nodes:
        calls = [node.value] if isinstance(node, ast.Expr) else getattr(node, "decorator_list", [])
        for call in (each for each in calls if isinstance(each, ast.Call)):
            place = scope.place(call.func)
            if place and place.steps and _CONFIGURES.fullmatch(str(place.steps[-1])):
                library = place.module.partition(".")[0]
                is_installed = not (modules.is_standard(library) or modules.own_file(place.module))
                if is_installed and library not in _CARRIED:
                    used = "pandas" if place.steps[-1] == "pandas" else library  # as tqdm's does
                    found.setdefault(used, f"{ast.unparse(call.func)}()")
    return found


def _definitions(node: ast.AST, name: str) -> Iterator[Any]:
    """In a module or class, those of this name, or all if it is empty."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, (*_FUNCTIONS, ast.ClassDef)):
            if name in ("", child.name):
                yield child
        elif isinstance(child, ast.stmt):
            yield from _definitions(child, name)
