"""Pickles the calls of one pool, and finds a way for the variables that fail to pickle.

A large variable becomes a part of its own, ahead of the rest, so that its bytes are the same from
call to call and need to be stored and sent only once. One pickler writes all the parts, so objects
that they share stay shared.
"""

import re
import warnings
import zlib
from typing import NamedTuple

from sexton.script import modules, objects, rebuild, source
from sexton.script.pickler import Held, ScriptPickler
from sexton.script.reducers import CachedFunction, NotSendable, TooLarge, digest, digest_or_id
from sexton.script.variables import TOUCHES_PROCESS, is_empty_container, simple, variables
from sexton.wire import values

_MACHINERY = re.compile(r".*\._\w*_")  # attributes that a class gets from Python


class Parts(NamedTuple):
    pickled: list[values.Pickled]
    large: list[str]  # the keys of the first parts; the value itself is the next
    versions: dict[str, int]  # but for those of the large variables
    imported: list[str]  # the globals that the worker must have from the script
    globals: list[str]  # all that it reads


def _is_data(value: object) -> bool:
    return not isinstance(value, (*modules.DEFINITIONS, CachedFunction))


def _version(held: Held) -> int:
    value = held.value
    if not _is_data(value):
        is_own = getattr(value, "__module__", None) in modules.SCRIPT_NAMES
        text = rebuild.token_of(value) if is_own else str(getattr(value, "__name__", ""))
    elif is_empty_container(value):
        return id(value)  # `cache = {}` a second time empties the workers' too
    elif simple(value) is not None:
        text = ascii(simple(value)) if type(value) is not int else hex(value)
    else:
        return digest_or_id(value)
    return zlib.crc32(text.encode(errors="backslashreplace"))


def _warn_if_changed(held: Held, met: dict[str, Held]) -> None:
    name = str(held.name).partition(".")[0]
    holds_no_data = type(held.value).__module__ in ("_thread", "threading", "_io")
    if not holds_no_data and (line := source.use_under_guard(name, met)):
        warnings.warn(
            f"{held.label} cannot be pickled, so workers make their own by importing the script; "
            f"they will not see what line {line} may have changed in it",
            RuntimeWarning,
            stacklevel=1,
        )


class CallPickler:
    def __init__(self, import_main: bool) -> None:
        self.objects = objects.Objects()
        self.large: dict[str, None] = {}
        self.needs_script = import_main
        self._by_name = import_main
        self._bound_in_guard = source.bound_in_guard() if import_main else frozenset()
        # Each by its key, with the id of the value for which it holds.
        self._imported: dict[str, int] = {}
        self._left_out: dict[str, int] = {}
        self._small: dict[str, int] = {}
        self._initializer_sets = variables.set_by_initializer()  # in a job, the parent's
        self._initializer_uses: set[str] = set()

    def leaves_out(self, held: Held) -> bool:
        is_spare = held.is_optional or self._is_initializers(held)
        return is_spare and self._left_out.get(held.key) == id(held.value)

    def imports(self, held: Held) -> bool:
        if self._by_name and held.name:
            return held.name.partition(".")[0] not in self._bound_in_guard
        return self._imported.get(held.key) == id(held.value)

    def _is_initializers(self, held: Held) -> bool:
        names = self._initializer_sets
        return bool(names) and (held.key in names or held.key.rpartition(".")[2] in names)

    def pickle(self, value: object, *, is_initializer: bool = False, label: str = "") -> Parts:
        """An error that it raises has a note that names the variable, and the way round.

        With a `label` the value is a setting, and is loaded as the middle of three items.
        """
        ahead: list[Held] = []
        while True:
            writer = values.Writer()
            keys = [held.key for held in ahead]
            pickler, pickled = ScriptPickler(writer, self, keys), []
            try:
                top = pickler.marked_copy(Held(label, label, value)) if label else value
                for each in (*map(pickler.marked, ahead), top):
                    pickler.dump(each)
                    pickled.append(writer.take())
                while subclasses := pickler.unmet_subclasses():
                    pickler.dump(subclasses)
                    pickled.append(writer.take())
            except Exception as error:
                if is_initializer:
                    self._initializer_sets |= pickler.assigned
                if self._work_around(pickler, error):
                    ahead = []
                    continue
                raise
            if sum(pickled[len(ahead)].sizes) > values.INLINE_BYTES:
                self._find_large(pickler.met)
            wanted = [pickler.met[key] for key in list(self.large) if key in pickler.met]
            if all(held.key in keys for held in wanted):
                return self._parts(pickler, pickled, keys, is_initializer)
            ahead = wanted

    def _parts(
        self, pickler: ScriptPickler, pickled: list[values.Pickled], large: list[str], first: bool
    ) -> Parts:
        met = {key: held for key, held in pickler.met.items() if not held.home}
        if first:
            self._initializer_sets |= pickler.assigned
            self._initializer_uses = {
                key for key, held in met.items() if _is_data(held.value) and not simple(held.value)
            }
        versions = {}
        if first or pickler.may_have_cache() or not self._initializer_uses.isdisjoint(met):
            versions = dict.fromkeys(pickler.tokens, 0) | {
                key: 0 if key in large else _version(held)
                for key, held in met.items()
                if not _MACHINERY.fullmatch(key)
            }
            versions |= pickler.cache_versions
            if pickler.touches_process:
                versions[TOUCHES_PROCESS] = 0
        names = [] if self._by_name else [held.name for held in pickler.imported.values()]
        imported = [n for n in names if n and n.rpartition(".")[2] not in pickler.assigned]
        return Parts(pickled, large, versions, imported, [key for key in met if "." not in key])

    def _find_large(self, met: dict[str, Held]) -> None:
        for key, held in met.items():
            if key in self.large or self._small.get(key) == id(held.value):
                continue
            try:
                if _is_data(held.value):
                    digest(held.value, values.INLINE_BYTES)
            except TooLarge:
                self.large[key] = None
                continue
            except Exception:  # it has a part that travels by name
                pass
            self._small[key] = id(held.value)

    def _work_around(self, pickler: ScriptPickler, error: Exception) -> bool:
        inside = pickler.inside  # the variables in which the pickling failed, the outermost first
        for held in reversed(inside):
            if held.is_optional or self._is_initializers(held):
                is_new = not self.leaves_out(held)
                self._left_out[held.key] = id(held.value)
                if is_new:
                    return True
        if not inside:
            return False
        named = next((held for held in reversed(inside) if held.name), None)
        advice = "" if isinstance(error, NotSendable) else "; make it in the pool's initializer"
        if advice and named and named.name and not self.imports(named):
            if named.name.partition(".")[0] in source.bound_in_guard():
                advice += ", or outside the main guard"
            elif not self.needs_script and (line := source.destructive_line()):
                advice += f"; workers could import the script for it, but would run line {line}"
            elif rebuild.has_imported_script() or source.is_inside_guard():
                _warn_if_changed(named, pickler.met)
                self._imported[named.key] = id(named.value)
                self.needs_script = True
                return True
            elif source.path():
                advice += ', or submit under `if __name__ == "__main__":`'
        where = inside[-1].label
        if named and named is not inside[-1] and _is_data(named.value):
            where += f" of {named.label}"
        error.add_note(f"it is in {where}{advice}")
        return False
