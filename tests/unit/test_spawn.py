"""Every entry in the table of sexton's own processes names a function that exists."""

import importlib
import inspect
import subprocess

import pytest

from sexton.contain import spawn

TABLE = {name: each for name, each in vars(spawn).items() if isinstance(each, spawn.OwnProcess)}


def test_the_table_is_found():
    assert {"CONTROLLER", "WORKER_FORK_SERVER", "PILOT_GUARD"} <= TABLE.keys()


@pytest.mark.parametrize("name", TABLE)
def test_an_entry_is_a_function(name):
    module, _, function = TABLE[name].entry.rpartition(".")
    assert inspect.isfunction(getattr(importlib.import_module(module), function))


@pytest.mark.parametrize("name", TABLE)
def test_an_entry_imports_with_its_own_flags(name):
    # Asks for the function's name, in place of running it.
    entry = TABLE[name].entry
    *argv, script = spawn.argv(TABLE[name])
    script = f"{script.removesuffix(f'{entry}()')}print({entry}.__name__)"
    printed = subprocess.check_output([*argv, script], text=True)
    assert printed.strip() == entry.rpartition(".")[2]
