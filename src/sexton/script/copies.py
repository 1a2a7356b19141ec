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
