"""What a job waits for: other jobs, and gates, which stand for the first inputs of a group.

A gate opens once none of its inputs is live. So an input that is retried before then counts by its
retry. Inputs that join the group later are not waited for. So only a job that takes an old position
can come to wait for itself, and `would_wait_for_itself` is asked before it does.
"""

from sexton.core import call_ranges
from sexton.core.state import ClusterState, Gate, GroupState, RangeState, Waiter
from sexton.model.groups import GateRecord
from sexton.model.jobs import Options, Outcome


def ensure_gate(cluster: ClusterState, group: GroupState, size: int, not_done: int) -> None:
    """For the jobs that are about to be submitted."""
    if size in group.gates:
        return
    live = group.live
    if live and size < group.record.size:
        members = (job for job in cluster.jobs.values() if job.group is group)
        live = sum(job.count for job in members if job.position <= size)
        for record in (each.record for each in cluster.ranges.values() if each.group is group):
            if record.pattern.position <= size:
                live += record.size()
    gate = group.gates[size] = Gate(GateRecord(size, cluster.last_job + 1, not_done), live)
    if not live:
        cluster.due_gates.append((group, gate))


def register(cluster: ClusterState, waiter: Waiter, job_id: int, options: Options) -> None:
    """What is not live, and a gate that is gone, count as passed."""
    for ids, must_be_done in ((options.after, True), (options.after_any, False)):
        for earlier in filter(cluster.is_live, set(ids)):
            call_ranges.isolate(cluster, earlier, earlier)
            cluster.dependants.setdefault(earlier, []).append((waiter, must_be_done))
            waiter.waits += 1
    for after in options.after_groups:
        group = cluster.groups.get(after.group)
        gate = group.gates.get(after.size) if group else None
        if gate and job_id >= gate.record.first_waiter:
            gate.waiters.append((waiter, after.must_be_done))
            waiter.waits += 1
    if waiter.waits:
        waiter.state = "waiting"


def is_waiting(cluster: ClusterState, waiter: Waiter) -> bool:
    if type(waiter) is RangeState:
        return waiter.record.pattern.id in cluster.ranges
    return waiter.state == "waiting"


def would_wait_for_itself(
    cluster: ClusterState, group: GroupState, position: int, options: Options
) -> bool:
    """Whether a job at this position would hold up something that it is to come after."""
    ids = {*options.after, *options.after_any}
    sizes = [(cluster.groups.get(each.group), each.size) for each in options.after_groups]
    earlier = filter(None, (cluster.jobs.get(each) or cluster.range_of(each) for each in ids))
    if not any(each.waits for each in earlier) and not any(
        of and of.counts["waiting"] for of, _ in sizes
    ):
        return False
    seen: set[int] = set()
    waiters = _behind_gates(group, position, seen)
    for waiter, _ in waiters:
        if id(waiter) in seen or not is_waiting(cluster, waiter):
            continue
        seen.add(id(waiter))
        if isinstance(waiter, RangeState):
            position = waiter.record.pattern.position
            own = [n for n in (*ids, *cluster.dependants) if cluster.range_of(n) is waiter]
        else:
            position, own = waiter.position, [waiter.id]
        if ids.intersection(own):
            return True
        if waiter.group:
            if any(of is waiter.group and position <= size for of, size in sizes):
                return True
            waiters += _behind_gates(waiter.group, position, seen)
        for job_id in own:
            waiters += cluster.dependants.get(job_id, ())
    return False


def _behind_gates(group: GroupState, position: int, seen: set[int]) -> list[tuple[Waiter, bool]]:
    gates = [each for size, each in group.gates.items() if position <= size]
    waiters = [waiter for gate in gates if id(gate) not in seen for waiter in gate.waiters]
    seen.update(map(id, gates))
    return waiters


def job_not_done(job_id: int) -> Outcome:
    return Outcome(reason="dependency", error=f"it comes after job {job_id}, which was not done")


def group_not_done(name: str, count: int) -> Outcome:
    some = "1 job was" if count == 1 else f"{count:,} jobs were"
    return Outcome(reason="dependency", error=f"it comes after group {name}, where {some} not done")
