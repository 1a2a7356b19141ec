"""Notices a set-up that runs once in a worker, but whose effect does not last.

A worker keeps a flag or a cache, but gives each call a fresh copy of other data. So in
`if not loaded: TABLE.update(...); loaded = True`, only the first call finds the table filled. The
sign is that one call changed both, and the next changed neither.
"""

from collections.abc import Callable

from sexton.script.copies import watch
from sexton.script.reducers import digest_or_id

# Comparing data takes time, so it is done only for the first changes of what a worker keeps.
_MAX_CHECKS = 3


class SetupCheck:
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
