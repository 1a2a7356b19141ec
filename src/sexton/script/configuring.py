"""Finds the calls by which a script configures a library, and whose effect nothing here carries."""

import ast
import re

from sexton.script import modules, source
from sexton.script.scopes import Scope, imports_in
from sexton.script.settings import SETTINGS

_VERBS = "add|register|configure|setup|install|enable|disable|patch"
_CONFIGURES = re.compile(rf"({_VERBS})(_.*)?|pandas")
# Workers get the settings of these, or of the library that they build on.
_CARRIED = {each.module for each in SETTINGS.values()} - {"pandas"}
_CARRIED |= {"seaborn", "sexton", "joblib"}


def configuring_calls() -> dict[str, str]:
    """For each library, the first such call that is a statement or a decorator at the top level."""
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
