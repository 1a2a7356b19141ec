"""Notices a submit whose key brings back a job that was plainly given something else to do."""

import re
from collections import defaultdict

from sexton.model.jobs import Value
from sexton.model.tasks import Call, Command
from sexton.protocol.client import KeyTaken, Submit
from sexton.store.client_store import ClientStore

# A loop may make any number of keys, so each function gets warnings for only so many.
_MAX_KEYS = 10
_PLACE_IN_MAP = re.compile(r"/\d+(\+\d+)?$")


class ReusedKeys:
    def __init__(self, store: ClientStore) -> None:
        self._store = store
        # By function and by the key that the user gave: the last job that it found.
        self._reported: defaultdict[str, dict[str, int]] = defaultdict(dict)

    def warning(self, submit: Submit, taken: KeyTaken) -> str | None:
        """A key that stands for many inputs gets one for each pass over them."""
        key, is_call = submit.options.key or "", type(submit.task) is Call
        given = _PLACE_IN_MAP.sub("", key) if is_call else key.partition("/")[0]
        reported = self._reported[submit.name if is_call else ""]
        if taken.job > reported.get(given, taken.job):
            reported[given] = taken.job
            return None
        if given not in reported and len(reported) >= _MAX_KEYS:
            return None
        if not (what := self._difference(submit, taken)):
            return None
        reported[given] = taken.job
        more = f"; the same may hold for other keys under {given!r}" * (given != key)
        return (
            f"the key {key!r} belongs to job {taken.job} ({taken.name}), which has {what}. That job"
            f" is returned and nothing new runs, so give new work a new key{more}"
        )

    def _difference(self, submit: Submit, taken: KeyTaken) -> str | None:
        ours, theirs = submit.task, taken.task
        if type(ours) is Command and type(theirs) is Command:
            if ours.argv != theirs.argv:
                return "another command"
            return "other input" if _content(ours.input) != _content(theirs.input) else None
        if type(ours) is Call and type(theirs) is Call:
            is_labelled = taken.is_labelled or submit.options.name is not None
            if submit.name != taken.name and not is_labelled:
                return "another function"
            return self._between_calls(ours, theirs)
        return "another kind of task" if {type(ours), type(theirs)} == {Call, Command} else None

    def _between_calls(self, ours: Call, theirs: Call) -> str | None:
        from sexton.client import pickle_diff

        if pickle_diff.arguments_differ(ours.arguments, theirs.arguments, self._store):
            return "other arguments"
        if pickle_diff.functions_differ(ours.function, theirs.function, self._store):
            return "another function"
        return None


def _content(value: Value | None) -> bytes | int:
    """A file goes by its size, as its name is new each time."""
    return value[1] if isinstance(value, tuple) else value or b""
