"""Submits a map's items as ranges of calls, as far as they are small and plain."""

import pickle
from itertools import groupby, repeat
from typing import Any

from sexton.client.job import Job
from sexton.client.job_range import JobRange
from sexton.client.map import labels
from sexton.client.map.labels import RangeLabel
from sexton.client.map.parts import MapParts
from sexton.client.runner import ConnectedRunner
from sexton.model.tasks import MAX_RANGE_ARGUMENT_BYTES
from sexton.wire.values import dump_plain
from sexton.worker.chunk import Columns


def _pickles(block: Columns) -> list[Any]:
    """Of each item that is plain, and None for the others."""
    calls = zip(block, repeat(dict[str, object]()))
    return list(map(dump_plain if block.bytes_if_small() is None else pickle.dumps, calls))


def _fits(pickled: bytes | None) -> bool:
    return pickled is not None and len(pickled) <= MAX_RANGE_ARGUMENT_BYTES


class _Listener:
    """Makes parts of the map from what becomes of one range."""

    def __init__(self, parts: MapParts, start: int, count: int) -> None:
        self._parts, self._start, self._left = parts, start, count

    def on_member(self, calls: JobRange, place: int, job: Job[Any]) -> None:
        args = RangeLabel(calls.arguments, self._start).of_item(self._start + place)
        self._add(job, range(place, place + 1), args)

    def on_ended(self, calls: JobRange, places: range, job: Job[Any]) -> None:
        self._add(job, places, RangeLabel(calls.arguments, self._start))

    def _add(self, job: Job[Any], places: range, label: labels.Label) -> None:
        parts = self._parts
        parts.add((job, self._start + places.start, len(places), label))
        with parts.changed:
            self._left -= len(places)
            if not self._left:
                parts.ranges.pop(self._start, None)
            parts.changed.notify_all()


def add_items(parts: MapParts, block: Columns, start: int) -> None:
    """`start` is the index of the first."""
    pickles, at = _pickles(block), 0
    do_all_fit = all(pickles) and _fits(max(pickles, key=len))
    for fits, same in [(True, pickles)] if do_all_fit else groupby(pickles, _fits):
        own = block.part(at, at + len(found := list(same)))
        if fits and len(found) > 1:
            _add_range(parts, own, found, start + at)
        else:
            for index, item in enumerate(own, start + at):
                parts.add_item(item, index)
        at += len(found)


def _add_range(parts: MapParts, items: Columns, pickles: list[bytes], start: int) -> None:
    runner, listener = parts.runner, _Listener(parts, start, len(items))
    assert isinstance(runner, ConnectedRunner)
    params = labels.params_of_all(items) if runner.keeps_params else []
    with parts.changed:  # so that it is listed before any news of it is taken
        what = parts.name, parts.function, pickles, params, parts.given
        parts.ranges[start] = runner.call_range(*what, listener)
