"""Turns a service's events into bands on lanes, and merges those that are too thin to see.

A grant takes its node's lowest free lanes, one for each CPU or part of one, until its release.
Times are those at which the controller recorded the events.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from heapq import nlargest
from itertools import count, islice, pairwise
from typing import Any, NamedTuple

import msgspec

from sexton.model.jobs import CANCELLING

MAX_LANES = 400  # of one node
MAX_IDS = 30  # that a merged band names one by one
_KEPT_GAPS = 20

# What a grant is used for after each of these events, and what it was used for before.
_AFTER = {
    "start": "running",
    "stopping": "stopping",
    "stuck": "stuck",
    "finish": "held",
    "housekeeping": "housekeeping",
    "cleaned": "held",
}
_BEFORE = {
    "stopping": "running",
    "finish": "running",
    "signal": "running",
    "stuck": "stopping",
    "cleaned": "housekeeping",
    "kill_housekeeping": "housekeeping",
}
# A job whose start and end were recorded together is taken to have filled a grant this short.
_SHORT_GRANT_S = 0.1


class Band(NamedTuple):
    start: float
    end: float
    kind: str
    busy_s: float  # less than its length only if it stands for several
    jobs: int  # that ran in it
    failures: int
    job: int | None = None  # None if it stands for several
    name: str = ""
    ids: tuple[int, ...] = ()  # of the jobs that it stands for; if they are many, see `_few`
    failed_ids: tuple[int, ...] = ()


class HookFailure(NamedTuple):
    job: int
    node: str
    hook: str
    error: str


@dataclass
class HeldGrant:
    job: int
    name: str
    cpus: float
    lanes: list[int]
    phases: list[tuple[float, str]]
    failed: bool = False

    def bands(self, end: float) -> Iterator[Band]:
        for (start, kind), (until, _) in pairwise([*self.phases, (end, "")]):
            ran = kind == "running"
            if ran or kind == "hook" or until > start:
                failed = ran and self.failed
                kind = "failed" if failed else kind
                until = max(start, until)
                yield Band(
                    start,
                    until,
                    kind,
                    until - start,
                    ran,
                    failed or kind == "hook",
                    self.job,
                    self.name,
                )


@dataclass
class NodeLanes:
    lanes: list[list[Band]] = field(default_factory=list)
    taken: set[int] = field(default_factory=set)

    def widen(self, lanes: int) -> None:
        self.lanes += ([] for _ in range(min(lanes, MAX_LANES) - len(self.lanes)))


class Timeline:
    def __init__(self, kept: int) -> None:
        """Past `kept` bands the older ones are merged, so that its size is bounded."""
        self._kept = kept
        self.clear()

    def clear(self) -> None:
        self.upto = 0  # the last event that it has
        self.start: float | None = None
        self.end = 0.0
        self.is_partial = False
        self.nodes: dict[str, NodeLanes] = {}
        self.grants: dict[tuple[int, str], HeldGrant] = {}
        self.gaps: list[tuple[float, float]] = []  # the longest in which nothing was held
        self._bands = 0

    def add(self, page: dict[str, Any]) -> None:
        """Takes an answer to `ListTimelineEvents`."""
        if page["held"] is not None:
            self._begin_anew(page)
        for _, time, event, job, attempt, node, detail, name in page["moments"]:
            if self.grants:
                self.end = max(self.end, time)
            if event == "grant":
                cpus = msgspec.json.decode(detail)["resources"].get("cpus", 1)
                self._grant((attempt, node), job, name or "", cpus, (time, "held"))
            elif grant := self.grants.get((attempt, node)):
                if event == "release":
                    self._release((attempt, node), time)
                elif event == "finish":
                    self.on_finish(grant, node, time, msgspec.json.decode(detail))
                elif event == "return":  # it never began after all
                    grant.phases = [(grant.phases[0][0], "held")]
                elif event == "cleaned" and detail:
                    grant.phases[-1:] = [(grant.phases[-1][0], "hook"), (time, "held")]
                    error = msgspec.json.decode(detail)["error"]
                    self.on_hook_failed(HookFailure(job, node, "housekeeping", error))
                elif event in _AFTER:
                    grant.phases.append((time, _AFTER[event]))
            elif event in ("join", "capacity"):
                self.on_size(node, time, msgspec.json.decode(detail)["total"]["cpus"])
            elif event in ("left", "lost"):
                self.on_size(node, time, 0)
        self.upto = page["upto"]
        if self.grants:
            self.end = max(self.end, page["time"] if page["upto"] == page["last"] else 0)
        if self._bands > self._kept:
            self._shrink()

    def _begin_anew(self, page: dict[str, Any]) -> None:
        """Events were skipped, so it works out which grants were held as these begin."""
        self.clear()
        self.is_partial = True
        events = page["moments"]
        start = events[0][1] if events else page["time"] or self.end
        for name, cpus in page["sizes"].items():
            self.on_size(name, start, cpus)
        first: dict[tuple[int, str], str] = {}
        held = {(attempt, node): tuple(rest) for attempt, node, *rest in page["held"]}
        for _, _, event, job, attempt, node, _, _ in events:
            if first.setdefault((attempt, node), event) != "grant" and event == "release":
                held[attempt, node] = job, "", "held", 1
        for key, (job, name, kind, cpus) in held.items():
            if first.get(key) != "grant":
                kind = _BEFORE.get(first[key], "held") if key in first else kind
                self._grant(key, job, name, cpus, (start, kind))

    def _grant(
        self, key: tuple[int, str], job: int, name: str, cpus: float, phase: tuple[float, str]
    ) -> None:
        node = self.nodes.get(key[1]) or self.nodes.setdefault(key[1], NodeLanes())
        free = (lane for lane in islice(count(), MAX_LANES) if lane not in node.taken)
        lanes = list(islice(free, math.ceil(cpus)))
        if self.start is not None and not self.grants and phase[0] > self.end:
            gaps = [*self.gaps, (self.end, phase[0])]
            self.gaps = nlargest(_KEPT_GAPS, gaps, key=lambda gap: gap[1] - gap[0])
        node.taken.update(lanes)
        node.widen(max(lanes, default=0) + 1)
        self.grants[key] = HeldGrant(job, name, cpus, lanes, [phase])
        self.start = phase[0] if self.start is None else self.start
        self.end = max(self.end, phase[0])
        self.on_held(phase[0], cpus)

    def _release(self, key: tuple[int, str], time: float) -> None:
        grant, node = self.grants.pop(key), self.nodes[key[1]]
        bands = list(grant.bands(time))
        for lane in grant.lanes:
            node.lanes[lane] += bands
        node.taken.difference_update(grant.lanes)
        self._bands += len(bands) * len(grant.lanes)
        self.end = max(self.end, time)
        self.on_held(time, -grant.cpus)

    def on_finish(self, grant: HeldGrant, node: str, time: float, detail: dict[str, Any]) -> None:
        granted = grant.phases[0][0]
        if detail.get("reason") == "prolog":  # so the job itself never ran
            grant.phases = [(granted, "hook"), (time, "held")]
            self.on_hook_failed(HookFailure(grant.job, node, "prolog", detail.get("error", "")))
            return
        if grant.phases[-1] == (time, "running"):
            began = time - detail["wall_time"]
            grant.phases[-1] = (granted if began < granted + _SHORT_GRANT_S else began, "running")
        grant.failed = detail.get("reason") not in (None, *CANCELLING)
        grant.phases.append((time, "held"))

    def on_size(self, node: str, time: float, cpus: float) -> None:
        self.nodes.setdefault(node, NodeLanes()).widen(math.ceil(cpus))

    def on_held(self, time: float, more_cpus: float) -> None:
        """For those who add up the use."""

    def on_hook_failed(self, failure: HookFailure) -> None:
        """For those who list them."""

    def _shrink(self) -> None:
        lanes = [lane for node in self.nodes.values() for lane in node.lanes]
        for lane in lanes:
            older = len(lane) * 3 // 4
            lane[:older] = merged(lane[:older], older // 3)
        self._bands = sum(map(len, lanes))

    def lanes(self, since: float) -> Iterator[tuple[str, list[list[Band]]]]:
        """The nodes that ran something since then, with what is held now drawn up to the end."""
        live: dict[tuple[str, int], list[Band]] = {}
        for (_, name), grant in self.grants.items():
            live |= {(name, lane): list(grant.bands(self.end)) for lane in grant.lanes}
        for name, node in sorted(self.nodes.items()):
            lanes = [
                [band for band in lane + live.get((name, at), []) if band.end >= since]
                for at, lane in enumerate(node.lanes)
            ]
            if any(lanes):
                yield name, lanes


def merged(bands: list[Band], most: int) -> list[Band]:
    """About `most` at most: any two neighbours among them span more than twice an even share."""
    if len(bands) <= max(most, 1):
        return bands
    width_s = 2 * (bands[-1].end - bands[0].start) / max(most, 1)
    groups = [[bands[0]]]
    for band in islice(bands, 1, None):
        if band.end - groups[-1][0].start <= width_s:
            groups[-1].append(band)
        else:
            groups.append([band])
    return [_one(group) if len(group) > 1 else group[0] for group in groups]


def _one(group: list[Band]) -> Band:
    """It has the kind that took the longest."""
    seconds: dict[str, float] = defaultdict(float)
    for band in group:
        seconds[band.kind] += band.busy_s
    kind = max(seconds, key=seconds.__getitem__)
    jobs, failures = sum(band.jobs for band in group), sum(band.failures for band in group)
    ids = _few([band.ids or (band.job or 0,) for band in group])
    failed = _few([band.failed_ids or (band.job or 0,) for band in group if band.failures])
    times = group[0].start, group[-1].end
    return Band(*times, kind, sum(seconds.values()), jobs, failures, ids=ids, failed_ids=failed)


def _few(lists: list[tuple[int, ...]]) -> tuple[int, ...]:
    """In order. Of more than MAX_IDS it keeps one too many, and among them the first and last."""
    ids = sorted({each for some in lists for each in some})
    return (*ids[:MAX_IDS], *ids[MAX_IDS:][-1:])
