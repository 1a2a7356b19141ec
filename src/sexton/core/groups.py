"""Counts a group's inputs, gives them their positions, and holds it to its `max_running`.

Jobs that the limit keeps back are taken out of the queue as they reach its front, so they block no
other group's.
"""

from heapq import heappop, heappush

from msgspec import structs

from sexton.core import queues
from sexton.core.events import FoundForGroup, Replaced
from sexton.core.state import ClusterState, Gate, GroupState, JobState
from sexton.model.groups import GroupRecord, Positions
from sexton.model.jobs import FINAL, STATES, State
from sexton.model.records import Adoption, EventRecord, Replacement


def load(cluster: ClusterState, record: GroupRecord) -> GroupState:
    """A group with no live job is in the state only until the next commit."""
    group = cluster.groups.get(record.name)
    if group is None:
        counts = dict.fromkeys(STATES, 0) | record.ended
        group = cluster.groups[record.name] = GroupState(structs.replace(record), counts)
        group.gates = {each.size: Gate(structs.replace(each)) for each in record.gates}
    cluster.unsaved.groups[group] = None
    return group


def record_of(group: GroupState) -> GroupRecord:
    ended = {state: group.counts[state] for state in STATES if state in FINAL}
    gates = [structs.replace(gate.record) for gate in group.gates.values()]
    return structs.replace(group.record, ended=ended, gates=gates)


def add_inputs(cluster: ClusterState, group: GroupState, origin: int, count: int = 1) -> int:
    """Returns the position of the first."""
    record = group.record
    if origin != record.next_origin:
        cluster.unsaved.positions.append(Positions(record.name, record.size + 1, origin))
        record.first_origin = min(record.first_origin, origin)
    record.size += count
    record.next_origin = origin + count
    record.last_origin = max(record.last_origin, origin + count - 1)
    return record.size - count + 1


def count_live(group: GroupState, position: int, state: State, count: int) -> None:
    """So many live jobs, at this position and the next ones, come or go."""
    group.counts[state] += count
    group.live += count
    for size, gate in group.gates.items():
        if position <= size:
            gate.live += count


def on_ended(cluster: ClusterState, group: GroupState, job: JobState) -> None:
    cluster.unsaved.groups[group] = None
    group.live -= job.count
    if job.attempt is not None:
        group.placed -= job.count
        if job.state != "cancelled":
            group.runs, group.ran_at = group.runs + job.count, cluster.now
    for size, gate in group.gates.items():
        if job.position <= size:
            gate.live -= job.count
            gate.record.not_done += job.count * (job.state != "done")
            if not gate.live:
                cluster.due_gates.append((group, gate))
    if job.state == "failed" and has_failed(group):
        cluster.failing_groups[group] = None
    if not group.live:
        group.held.clear()
        group.busy_at, group.runs = None, 0
        cluster.holding_groups.pop(group, None)


def has_failed(group: GroupState) -> bool:
    return 0 < group.record.max_fails <= group.counts["failed"]


def replace(cluster: ClusterState, old: Replaced, retry: int) -> None:
    cluster.log(EventRecord("retry", old.job, None, None, {"as": retry}))
    cluster.unsaved.replacements[old.job] = Replacement(old.job, old.state, retry)
    if old.group:
        group = load(cluster, old.group)
        group.counts[old.state] -= 1
        for size, gate in group.gates.items():
            if old.position <= size and old.state != "done":
                gate.record.not_done -= 1


def on_found(cluster: ClusterState, event: FoundForGroup) -> None:
    """The input takes its position in any case, so that later ones keep theirs."""
    group = load(cluster, event.group)
    position = add_inputs(cluster, group, event.origin)
    if event.adopts:
        group.counts["done"] += 1
        adoption = Adoption(event.job, group.record.name, position, event.params)
        cluster.unsaved.adoptions.append(adoption)


def on_placed(cluster: ClusterState, group: GroupState, count: int = 1) -> None:
    group.placed += count
    if group.busy_at is None:
        group.busy_at = cluster.now


def is_full(group: GroupState) -> bool:
    return 0 < group.record.max_running <= group.placed


def hold(cluster: ClusterState, group: GroupState, job: JobState) -> None:
    heappush(group.held, job.sort_key)
    cluster.holding_groups[group] = None


def release_held(cluster: ClusterState) -> bool:
    """Queues as many of the jobs that were kept back as may run. Returns whether there were any."""
    has_released = False
    for group in list(cluster.holding_groups):
        room = group.record.max_running - group.placed
        while room > 0 and group.held:
            if job := queues.job_at(cluster, heappop(group.held)):
                queues.enqueue(cluster, job)
                room, has_released = room - 1, True
        if not group.held:
            del cluster.holding_groups[group]
    return has_released


def time_left_s(cluster: ClusterState, group: GroupState) -> float | None:
    """At the rate that it had when its last job ended. None while none of its jobs runs."""
    if not (group.placed and group.runs and group.busy_at is not None):
        return None
    each_s = (group.ran_at - group.busy_at) / group.runs
    left = group.live + group.record.unsubmitted
    return max(0.0, left * each_s - (cluster.now - group.ran_at))
