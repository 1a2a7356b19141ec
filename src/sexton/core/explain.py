"""Says in words why a job is not running, and why a node takes none."""

from collections.abc import Iterable

from sexton.core import actors, gangs, groups, nodes, placement, prospects, shared
from sexton.core.state import Attempt, ClusterState, JobState, NodeState
from sexton.model import resources
from sexton.model.jobs import Options
from sexton.model.resources import Requirements


def node_state(cluster: ClusterState, node: NodeState) -> tuple[str, str | None]:
    if node.presence in ("lost", "left"):
        stuck = ", ".join(str(pid) for each in node.stuck.values() for pid in each)
        return node.presence, f"pid {stuck} outlived SIGKILL" if stuck else node.note or None
    reasons = [] if node.drain is None else [node.drain]
    for attempt_id, pids in node.stuck.items():
        job_id = node.attempts[attempt_id].job_id
        reasons.append(f"job {job_id} is stuck: pid {', '.join(map(str, pids))} outlived SIGKILL")
    if node.leaving:
        reasons.append(f"leaving: {node.note}")
    if node.presumed_lost:
        reasons.append("it is ending attempts that were written off")
    if node.resized:
        reasons.append("it is shrinking")
    busy = node.attempts or node.presumed_lost
    state = "up" if not reasons else "draining" if busy else "drained"
    if node.presence == "connected" and node.shortage:
        reasons.append(f"jobs wait: {node.shortage}")
    if node.presence == "away":
        left_s = (node.lease_s or 0) - nodes.silent_s(cluster, node)
        lease = f"; its lease ends in {left_s:.0f} s" if node.lease_s else ""
        reasons.append(f"not connected{lease}")
    return state, "; ".join(reasons) or None


def shortages(cluster: ClusterState) -> list[str]:
    nodes = (node for node in cluster.nodes.values() if node.presence == "connected")
    return [f"on node {node.name}, {node.shortage}" for node in nodes if node.shortage]


def _candidates(cluster: ClusterState, need: Requirements) -> list[NodeState] | str:
    """The nodes that could run it if they were open and empty, or why there are too few."""
    if why := shared.why_never(cluster, need):
        return why
    found = [node for node in cluster.nodes.values() if node.is_present]
    if need.node is not None:
        names = ", ".join(node.name for node in found[:5]) or "none"
        found = [node for node in found if node.name == need.node]
        if not found:
            return f"needs the node {need.node!r}, but there is no such node; there is {names}"
    if not found:
        pilot = next(iter(cluster.live_pilots.values()), None)
        coming = f"; pilot {pilot.id} is {pilot.state}" if pilot else ""
        return f"needs a node, but none has joined{coming}"
    for name, amount in resources.amounts(need):
        most = max(resources.amount(node.total, name) for node in found)
        if amount > most:
            shown = resources.show_amount_of(name, most)
            has = f"the largest node has {shown}" if most else "no node has any"
            if need.node is not None:
                has = f"node {need.node} has {shown if most else 'none'}"
            return f"needs {resources.describe_amount(name, amount)}, but {has}"
    found = [node for node in found if resources.fits(need, node.total)]
    if not found:
        return f"needs {resources.describe(need)}, but no node has all of that"
    loading = [node for node in found if need.can_load_on(node.info.python, node.local)]
    if not loading:
        theirs = " or ".join(sorted({node.info.python for node in found}))
        return f"needs Python {need.python} for its function, but the nodes have Python {theirs}"
    found = [node for node in loading if placement.suits(cluster, need, node)]
    if not found:
        return prospects.lack_of_time(need)
    if len(found) < need.nodes:
        return f"needs {need.nodes} nodes, but only {len(found)} can run it"
    if need.one_pilot and (most := len(gangs.largest_set(found, need.nodes))) < need.nodes:
        return (
            f"needs {need.nodes} nodes of one pilot, but none has more than {most} that can run it"
        )
    return found


def why_never(cluster: ClusterState, need: Requirements) -> str | None:
    found = _candidates(cluster, need)
    return found if isinstance(found, str) else None


def why_unschedulable(cluster: ClusterState, need: Requirements) -> str | None:
    if cluster.live_pilots and (why := prospects.why_never(cluster, need)):
        return why
    found = _candidates(cluster, need)
    if isinstance(found, str):
        return found
    if sum(node.open for node in found) >= need.nodes:
        return None
    closed = next(node for node in found if not node.open)
    return f"waits for node {closed.name}, which takes no jobs: {node_state(cluster, closed)[1]}"


def why_actors_block(cluster: ClusterState, need: Requirements) -> str | None:
    """For a job that would fit, but for what actors hold."""
    found, left = _candidates(cluster, need), actors.without_actors(cluster)
    if isinstance(found, str):
        return None
    full = [node for node in found if node in left and not resources.fits(need, left[node][0])]
    lives = [each for each in shared.holders(cluster) if each.job and each.job.options.is_actor]
    if not shared.fits_beside(cluster, need, lives):
        ids, what = [each.job_id for each in lives], _describe_shared(need.shared)
    elif len(found) - len(full) < need.nodes:
        ids, what = [each for node in full for each in left[node][1]], resources.describe(need)
    else:
        return None
    names = ", ".join(f"job {each} ({cluster.jobs[each].name})" for each in ids[:5])
    return (
        f"needs {what}, and cannot start until an actor ends: {names}{' and more' * (len(ids) > 5)}"
    )


def _describe_shared(amounts: Iterable[tuple[str, int]]) -> str:
    return ", ".join(resources.describe_amount(*each) for each in amounts)


def _held_by(held: list[Attempt]) -> str:
    names = [f"{each.job_id}{_phase_note(each)}" for each in held[:6]]
    return f"held by job {', '.join(names[:5])}{' and more' * (len(names) > 5)}"


def _dependencies(cluster: ClusterState, options: Options) -> str:
    live = [str(each) for each in (*options.after, *options.after_any) if cluster.is_live(each)]
    ids = [f"job {', '.join(live[:10])}{' and more' * (len(live) > 10)}"] if live else []
    names = [f"group {each.group}" for each in options.after_groups if each.group in cluster.groups]
    return " and ".join(ids + names) or "its turn to be ended"


def _holds(attempt: Attempt) -> bool:
    return attempt.granted and not (attempt.job and attempt.job.options.actor)


def _phase_note(attempt: Attempt) -> str:
    return " (warm worker)" if attempt.is_warm else " (housekeeping)" * (attempt.phase != "running")


def why_waiting(cluster: ClusterState, job: JobState) -> str | None:
    if job.id in cluster.lacking:
        return "waits for its client to pass on the results among its arguments"
    if job.state == "waiting":
        return f"waits for {_dependencies(cluster, job.options)}"
    if job.state != "queued":
        return None
    if job.options.actor:
        return f"waits for its turn on its actor, job {job.options.actor}"
    if ranks := cluster.ranks(job):
        node = ranks[0].lane.node
        if node.shortage:
            return f"waits on node {node.name}, where {node.shortage}"
        return f"is starting on node {node.name}"
    if job.group and groups.is_full(job.group):
        record = job.group.record
        return f"waits as group {record.name} may run only {record.max_running:,} at once"
    if why := why_unschedulable(cluster, job.need) or why_actors_block(cluster, job.need):
        return why
    found = _candidates(cluster, job.need)
    assert not isinstance(found, str)
    if lacking := dict(shared.lacking(cluster, job.need)):
        held = [each for each in shared.holders(cluster) if lacking.keys() & dict(each.need.shared)]
        return f"waits for {_describe_shared(lacking.items())}, {_held_by(held)}"
    free = [node for node in found if node.open and resources.fits(job.need, node.free)]
    if not gangs.may_span_pilots(cluster, job.need, found):
        free = gangs.largest_set(free, job.need.nodes)
    if len(free) >= job.need.nodes:
        return "waits its turn: what is free is saved for a job ahead of it"
    full = [node for node in found if node.open and not resources.fits(job.need, node.free)]
    held = [each for node in full[:10] for each in node.attempts.values() if _holds(each)]
    return f"waits for {resources.describe(job.need)}, {_held_by(held)}"
