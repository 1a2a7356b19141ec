"""A type's name means one thing, so that a search for it finds one definition."""

import ast
import re
from collections import defaultdict
from pathlib import Path

import sexton

ROOT = Path(sexton.__file__).parent


def type_names(statement):
    """Classes and aliases. A private name counts as the public one."""
    if isinstance(statement, ast.ClassDef):
        return [statement.name.lstrip("_")]
    targets = map(ast.unparse, statement.targets) if isinstance(statement, ast.Assign) else ()
    return [name.lstrip("_") for name in targets if re.fullmatch(r"_?[A-Z][a-z]\w+", name)]


def test_no_two_types_share_a_name():
    homes = defaultdict(list)
    for path in ROOT.rglob("*.py"):
        for statement in ast.parse(path.read_text()).body:
            for name in type_names(statement):
                homes[name].append(str(path.relative_to(ROOT)))
    assert sorted(homes.pop("Pool")) == ["client/pool.py", "multiprocessing.py"]  # a stand-in
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}
