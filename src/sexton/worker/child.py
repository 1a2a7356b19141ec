"""Makes a worker look, to `multiprocessing` and to its calls, like the child of any other pool.

Each part is put in place when its module is imported, so a worker that uses none pays for none.
"""

import io
import os
import pickle
import sys
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from sexton.contain.messages import RelayFunction
from sexton.script import modules, rebuild
from sexton.script.reducers import BasePickler, Reduced

# Runs in a spawned child, before multiprocessing has given it its import path.
_LOAD_SCRIPT = """
import sys
sys.path[:] = path
from sexton.worker.child import load_script
load_script(pickled, package)
"""


class Child:
    def __init__(self, number: int, authkey: bytes, relay: RelayFunction) -> None:
        """`relay` gets the names of shared memory that the client is to look after."""
        self.name = f"SextonWorker-{number}"
        self.has_own_session = False
        self._number = number
        self._authkey = authkey
        self._relay = relay
        self._pid = os.getpid()
        self._parts = {
            "multiprocessing.process": self._name_process,
            "multiprocessing.spawn": self._spawn_with_script,
            "multiprocessing.shared_memory": self._share_tracker,
        }
        for name in self._parts.keys() & sys.modules.keys():
            self.on_import(name)
        self._setsid, os.setsid = os.setsid, self.setsid

    def on_import(self, name: str) -> None:
        if name in self._parts:
            self._parts[name](sys.modules[name])

    def setsid(self) -> None:
        """The leader of a process group may not start a session, so the worker leaves it first."""
        if os.getpid() == self._pid and os.getsid(0) != self._pid:
            os.setpgid(0, os.getpgid(os.getppid()))
            self.has_own_session = True
        self._setsid()

    def _name_process(self, process: Any) -> None:
        me = process.current_process()
        me.name, me._identity = self.name, (self._number,)
        if self._authkey:
            me.authkey = self._authkey
        # A worker never outlives its parent, so nothing need ever close this pipe.
        process._parent_process = process._ParentProcess("MainProcess", os.getppid(), os.pipe()[0])

    def _share_tracker(self, shared_memory: Any) -> None:
        """A tracker of the worker's own would remove each block as soon as the worker ends."""
        shared_memory.resource_tracker = SimpleNamespace(
            register=lambda name, _: self._relay("register", os.fsencode(name)),
            unregister=lambda name, _: self._relay("unregister", os.fsencode(name)),
        )

    @staticmethod
    def _spawn_with_script(spawn: Any) -> None:
        """A spawned child gets the script's definitions from here, and does not run the script."""
        prepare = spawn.get_preparation_data

        def get_preparation_data(name: str) -> dict[str, Any]:
            data: dict[str, Any] = prepare(name)
            if not rebuild.has_imported_script():
                data.pop("init_main_from_path", None)
                package = modules.script_globals().get("__package__")
                given = {"path": sys.path, "pickled": _dump_script(), "package": package}
                data["sexton"] = Reduced(exec, (_LOAD_SCRIPT, given))
            return data

        spawn.get_preparation_data = get_preparation_data


def _dump_script() -> bytes:
    """The script's functions and classes, less those that cannot be pickled."""

    def dump(definitions: dict[str, object]) -> bytes:
        pickler = BasePickler(file := io.BytesIO(), 5)
        pickler.globals_ref[id(modules.script_globals())] = Reduced(modules.script_globals, ())
        pickler.dump(definitions)
        return file.getvalue()

    found = {
        name: value
        for name, value in list(modules.script_globals().items())
        if callable(value) and getattr(value, "__module__", None) == "__main__"
    }
    with suppress(Exception):
        return dump(found)
    for name in list(found):
        try:
            dump({name: found[name]})
        except Exception:
            del found[name]
    return dump(found)


def load_script(pickled: bytes, package: str | None) -> None:
    modules.script_globals().update(pickle.loads(pickled), __package__=package)
