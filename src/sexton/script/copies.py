"""Notices when the copies that workers have of one thing would give a wrong answer.

A worker adds **notes** to a call's outcome. Whoever reads the results compares them, and warns.
"""

import marshal
import os
import threading
import warnings
from collections.abc import Callable
from typing import Literal

from sexton.script.reducers import digest_or_id

Kind = Literal["drew", "wrote", "imported", "set up", "configured"]
_MAX_REMEMBERED = 100_000
_WARNINGS = {
    "drew": (
        "several calls drew the same numbers, from copies of {}; give each call a seed of its "
        "own, or make the generator in the pool's initializer"
    ),
    "wrote": (
        "a call wrote into {}, but had only a copy of it; pass the name of the file or of the "
        "SharedMemory, and open it in the function"
    ),
    "imported": (
        "{} was edited while the pool ran, and its workers have imported different versions of "
        "it; pool.restart_workers() gives them all the new one"
    ),
    "set up": (
        "a call changed {} as it set a flag or filled a cache; its worker keeps those, but undoes "
        "that change, so later calls lacked it; do such set-up in the pool's initializer"
    ),
    "configured": (
        "the script calls {}, but its workers do not, and they use that library; call it in the "
        "pool's initializer, or use import_main=True"
    ),
}
# Comparing data takes time, so it is done only for the first changes of what a worker keeps.
_MAX_CHECKS = 3


class _CopyWatcher:
    """In a worker: the objects whose first change is to be noted."""

    def __init__(self) -> None:
        self._for_call: list[Callable[[], object]] = []
        self._for_good: list[Callable[[], bool]] = []
        self._notes: list[tuple[Kind, str, str, str]] = []
        self.is_active = False

    def add(self, kind: Kind, value: object, label: str, token: str, *, lasts: bool) -> None:
        before = digest_or_id(value)

        def has_changed() -> bool:
            if changed := digest_or_id(value) != before:
                self.note(kind, label, f"{token}/{before}", os.urandom(8).hex())
            return changed

        if lasts:
            self._for_good.append(has_changed)
        else:
            self._for_call.append(has_changed)
        self.is_active = True

    def after_call(self, check: Callable[[], object]) -> None:
        self._for_call.append(check)
        self.is_active = True

    def note(self, kind: Kind, label: str, key: str, version: str) -> None:
        """Two notes with one key and different versions are a conflict. With no key, one is."""
        self._notes.append((kind, label, key, version))
        self.is_active = True

    def take_notes(self) -> bytes:
        while self._for_call:
            self._for_call.pop()()
        self._for_good = [has_changed for has_changed in self._for_good if not has_changed()]
        notes, self._notes, self.is_active = self._notes, [], bool(self._for_good)
        return marshal.dumps(notes[:1000], 4) if notes else b""


class SetupCheck:
    """Notices a set-up that runs once in a worker, but whose effect does not last.

    A worker keeps a flag or a cache, but gives each call a fresh copy of other data. So in
    `if not loaded: TABLE.update(...); loaded = True`, only the first call finds the table filled.
    The sign is that one call changed both, and the next changed neither.
    """

    def __init__(self) -> None:
        self._checks = 0
        self._kept: list[tuple[Callable[[], object], object]] = []  # each with what it gave
        self._copies: dict[str, object] = {}  # those that the last call got
        self._undone: set[str] = set()  # of the process, after the last call

    @property
    def is_over(self) -> bool:
        return self._checks >= _MAX_CHECKS

    def on_undone(self, what: str) -> None:
        """The call that has just ended changed something in its process."""
        self._undone.add(what)

    def before_call(
        self, kept: list[Callable[[], object]], copies: dict[str, object], touches_process: bool
    ) -> None:
        """Each of `kept` gives the state of a flag or a cache. `copies` are the fresh globals."""
        was_set_up = self._has_kept_changed()
        earlier, undone = self._copies, self._undone
        self._kept, self._copies, self._undone = [(each, each()) for each in kept], copies, set()
        if not was_set_up:
            return
        self._checks += 1
        fresh = {name: digest_or_id(copies[name]) for name in copies.keys() & earlier.keys()}
        lost = [name for name in sorted(fresh) if digest_or_id(earlier[name]) != fresh[name]]

        def after_call() -> None:
            labels = [f"the global {n!r}" for n in lost if digest_or_id(copies[n]) == fresh[n]]
            labels += sorted(undone - self._undone) if touches_process else []
            if labels and not self._has_kept_changed():
                watch.note("set up", labels[0], "", "")

        watch.after_call(after_call)

    def forget(self) -> None:
        """What was kept has been reset, so the set-up will run again."""
        self._kept, self._copies = [], {}

    def _has_kept_changed(self) -> bool:
        return any(state() != was for state, was in self._kept)


setup_check = SetupCheck()
watch = _CopyWatcher()
_versions: dict[tuple[str, str], str] = {}
_lock = threading.Lock()


def warn_of(notes: bytes) -> None:
    """In the process that reads a result."""
    for kind, label, key, version in marshal.loads(notes):
        with _lock:
            if len(_versions) >= _MAX_REMEMBERED:
                del _versions[next(iter(_versions))]
            conflicts = _versions.setdefault((kind, key), version) != version
        if conflicts or not key.partition("/")[0]:
            warnings.warn(_WARNINGS[kind].format(label), RuntimeWarning, stacklevel=1)
