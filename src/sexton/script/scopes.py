"""Resolves the names in a piece of source to places in the modules that have been imported."""

import ast
import sys
from types import ModuleType

from sexton.script import modules
from sexton.script.caches import is_getter
from sexton.script.places import AttrPath, Key, Result
from sexton.script.variables import ABSENT


class Scope:
    """What the names in one function, or at the top of a script, stand for."""

    def __init__(self, module: str, imports: dict[str, AttrPath], node: ast.AST) -> None:
        self.module = module
        self.position = (0, 0)  # the cell and line of the script that lead here
        self.is_script = module in modules.SCRIPT_NAMES
        self.names = dict(imports)
        self.declared = {
            n for each in ast.walk(node) if isinstance(each, ast.Global) for n in each.names
        }
        self._local = {
            each.arg if isinstance(each, ast.arg) else each.id
            for each in ast.walk(node)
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
            return getter.then(Result()) if is_getter(getter.value()) else None
        if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
            owner = self.place(node.value)
            return (
                owner.then(Key(node.slice.value))
                if owner and hasattr(owner.value(), "keys")
                else None
            )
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
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                found[alias.asname or top] = AttrPath(alias.name if alias.asname else top)
        elif isinstance(node, ast.ImportFrom):
            base = package.split(".")[: package.count(".") + 2 - node.level] if node.level else []
            origin = AttrPath(".".join(filter(None, [*base, node.module])))
            for alias in node.names:
                names = [alias.name] if alias.name != "*" else data_names(origin.value(), all_=True)
                found |= {alias.asname or name: origin.then(name) for name in names}
    return found


def data_names(owner: object, *, all_: bool = False) -> list[str]:
    return [
        name
        for name, value in getattr(owner, "__dict__", {}).items()
        if not name.startswith("_")
        and (
            all_ or not (callable(value) or isinstance(value, ModuleType | classmethod | property))
        )
    ]
