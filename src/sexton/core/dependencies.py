"""What a job waits for: other jobs, and gates, which stand for the first inputs of a group.

A gate opens once none of its inputs is live. So an input that is retried before then counts by its
retry. Inputs that join the group later are not waited for, so no two jobs can wait for each other.
"""

from sexton.core.state import ClusterState, Gate, GroupState, RangeState, Waiter
from sexton.model.groups import GateRecord
from sexton.model.jobs import Options, Outcome


def ensure_gate(cluster: ClusterState, group: GroupState, size: int, not_done: int) -> None:
    """For the jobs that are about to be submitted."""
    if size in group.gates:
        return
    live = group.live
    if live and size < group.record.size:
        live = sum(job.group is group and job.position <= size for job in cluster.jobs.values())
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


def job_not_done(job_id: int) -> Outcome:
    return Outcome(reason="dependency", error=f"it comes after job {job_id}, which was not done")


def group_not_done(name: str, count: int) -> Outcome:
    some = "1 job was" if count == 1 else f"{count:,} jobs were"
    return Outcome(reason="dependency", error=f"it comes after group {name}, where {some} not done")
