"""Keeps an actor's calls in each caller's order, and says which is next.

An actor's life is an ordinary job, and its attempt holds the grant. Its calls are jobs that need
nothing, in one lane on its node. If the node hands a call back, it hands back all behind it. A new
lane opens only when the last is empty, so no call overtakes another.
"""

from heapq import heappop, heappush

from sexton.core.state import ActorState, ClusterState, JobState, Lane, NodeState
from sexton.model import resources
from sexton.model.jobs import Final, Outcome
from sexton.model.resources import Resources
from sexton.model.units import show_returncode
from sexton.protocol.agent import NotServing, Serving

_MAX_ENDS = 1000


def state_of(cluster: ClusterState, actor_id: int) -> ActorState:
    actor = cluster.actors.get(actor_id)
    if actor is None:
        actor = cluster.actors[actor_id] = ActorState(actor_id)
    return actor


def add_call(cluster: ClusterState, job: JobState) -> None:
    actor = state_of(cluster, job.options.actor)
    heappush(actor.calls.setdefault(job.owner, []), job.id)
    mark_due(cluster, actor.id)


def mark_due(cluster: ClusterState, actor_id: int) -> None:
    if actor := cluster.actors.get(actor_id):
        (cluster.due_actors if actor_id in cluster.jobs else cluster.ended_actors)[actor] = None


def on_serving(cluster: ClusterState, event: Serving) -> None:
    """It is reported again on every connection."""
    attempt = cluster.attempts.get(event.attempt)
    if attempt and attempt.job and attempt.job.options.is_actor:
        state_of(cluster, attempt.job_id).serving = attempt
        mark_due(cluster, attempt.job_id)


def on_not_serving(cluster: ClusterState, event: NotServing) -> None:
    actor = cluster.actors.get(cluster.attempts[event.attempt].job_id)
    if actor and actor.serving and actor.serving.id == event.attempt:
        actor.serving = None


def open_lane(cluster: ClusterState, actor: ActorState) -> Lane | None:
    """The lane for its next call, if it can take one."""
    life, lane = actor.serving, actor.lane
    if not life or life.phase != "running" or life.stopping:
        return None
    if life.lane.node.presence != "connected":
        return None
    lane_key = (life.id, ActorState, life.need, (), False)
    if lane and lane.attempts:
        return lane if lane.lane_key == lane_key else None
    actor.lane = Lane(cluster.last_attempt + 1, life.lane.node, lane_key, is_reserved=True)
    return actor.lane


def first_calls(cluster: ClusterState, actor: ActorState) -> list[JobState]:
    """Each caller's."""
    found = []
    for owner, ids in list(actor.calls.items()):
        while ids and ((job := cluster.jobs.get(ids[0])) is None or job.attempt is not None):
            heappop(ids)
        if ids:
            found.append(cluster.jobs[ids[0]])
        else:
            del actor.calls[owner]
    return found


def next_call(cluster: ClusterState, actor: ActorState) -> JobState | None:
    first = first_calls(cluster, actor)
    if len(first) > 1:
        first = [each for each in first if not each.options.ends_actor] or first
        first.sort(key=lambda each: each.id)
    return next((each for each in first if each.state == "queued"), None)


def on_life_ended(cluster: ClusterState, job: JobState, final: Final) -> None:
    outcome = final.outcome
    if final.reason == "exception" and type(outcome.value) is bytes:  # of the constructor
        end = Outcome(value=outcome.value, reason="exception", error=outcome.error)
    else:
        how = "has ended" if final.state == "done" else f"is {final.state} ({final.reason})"
        lines = outcome.error.splitlines() or [""]
        detail = lines[-1 if outcome.value else 0]
        if outcome.returncode and final.reason in ("exit", "signal"):
            detail = show_returncode(outcome.returncode)
        error = f"its actor, job {job.id} ({job.name}), {how}{detail and ': '}{detail}"
        end = Outcome(reason="dependency", error=error)
    cluster.actor_ends[job.id] = end
    if len(cluster.actor_ends) > _MAX_ENDS:
        del cluster.actor_ends[next(iter(cluster.actor_ends))]
    mark_due(cluster, job.id)


def end_of(cluster: ClusterState, actor_id: int) -> Outcome:
    """What the calls of an actor that has ended fail with."""
    unknown = Outcome(reason="dependency", error=f"its actor, job {actor_id}, has ended")
    return cluster.actor_ends.get(actor_id, unknown)


def without_actors(cluster: ClusterState) -> dict[NodeState, tuple[Resources, list[int]]]:
    """For each node that has actors: all that they leave for other jobs, and their ids."""
    found: dict[NodeState, tuple[Resources, list[int]]] = {}
    for actor in cluster.actors.values():
        life = actor.serving
        if life and life.phase == "running" and life.granted and not life.stopping:
            node = life.lane.node
            rest, ids = found.setdefault(node, (resources.copy(node.total), []))
            resources.add(rest, life.need, life.devices, -1)
            ids.append(actor.id)
    return found
