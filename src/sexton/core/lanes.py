"""How many short jobs are queued ahead at a node, and where."""

import math

from sexton.core.state import Attempt, ClusterState, Lane, LaneKey
from sexton.protocol.agent import Exited, StopAttempt

# A lane holds about this much measured work behind its first attempt.
AHEAD_S = 0.012
MAX_DEPTH = 256
MAX_CALLS = 3072  # in the ranges of one lane
# Calls that take longer are sent ahead one by one.
_MAX_RANGE_CALL_S = 0.0005
_MAX_DURATIONS = 1024


def _fitting(duration_s: float, most: int) -> int:
    return most if duration_s * most < AHEAD_S else 1 + int(AHEAD_S / duration_s)


def depth(cluster: ClusterState, lane_key: LaneKey) -> int:
    return _fitting(cluster.duration_s.get(lane_key, math.inf), MAX_DEPTH)


def _mean_s(cluster: ClusterState, lane_key: LaneKey) -> float:
    time_s, count = cluster.recent_work.get(lane_key, (math.inf, 1))
    return time_s / count


def _ahead(lane: Lane) -> int:
    return len(lane.attempts) + lane.extra - lane.exited


def _depth_of(cluster: ClusterState, lane: Lane, lane_key: LaneKey) -> int:
    return (
        _fitting(_mean_s(cluster, lane_key), MAX_CALLS) if lane.extra else depth(cluster, lane_key)
    )


def calls_to_add(cluster: ClusterState, lane_key: LaneKey) -> int:
    """How many calls of a range a lane with room takes together."""
    mean_s = _mean_s(cluster, lane_key)
    return 1 if mean_s > _MAX_RANGE_CALL_S else _fitting(mean_s, MAX_CALLS) // 2


def measure(cluster: ClusterState, lane_key: LaneKey, wall_s: float, count: int = 1) -> None:
    """The estimate rises at once and falls slowly, as queueing behind a long job is worse.

    Ranges go by the mean of the latest work instead, which one call that was held up hardly moves.
    """
    was_s = cluster.duration_s.get(lane_key, 0.0)
    if lane_key not in cluster.duration_s and len(cluster.duration_s) >= _MAX_DURATIONS:
        cluster.duration_s.clear()
        cluster.recent_work.clear()
    cluster.duration_s[lane_key] = max(wall_s, (was_s + wall_s) / 2)
    time_s, earlier = cluster.recent_work.get(lane_key, (0.0, 0.0))
    kept = max(0.0, 1 - wall_s * count / (2 * AHEAD_S))
    cluster.recent_work[lane_key] = kept * time_s + wall_s * count, kept * earlier + count


def mark_refillable(cluster: ClusterState, lane: Lane) -> None:
    """A lane is refilled when half empty, so that its node is written to, and woken, less often."""
    lane_key = lane.lane_key
    if (
        lane_key
        and not lane.is_reserved
        and 2 * _ahead(lane) <= _depth_of(cluster, lane, lane_key) + 1
    ):
        lanes = cluster.refillable.get(lane_key)
        if lanes is None:
            lanes = cluster.refillable[lane_key] = {}
        lanes[lane] = None


def with_room(cluster: ClusterState, lane_key: LaneKey) -> Lane | None:
    lanes = cluster.refillable.get(lane_key)
    while lanes:
        lane = next(iter(lanes))
        del lanes[lane]
        if has_room(cluster, lane, lane_key):
            lanes[lane] = None
            return lane
    return None


def has_room(cluster: ClusterState, lane: Lane, lane_key: LaneKey) -> bool:
    """Where a job's timeout must fit into its node's time, it is sent only to start at once."""
    ahead, need, node = _ahead(lane), lane_key[2], lane.node
    if node.ends_at and ((ahead and need.time_s) or not node.has_time(need, cluster.now)):
        return False
    return ahead - lane.extra < MAX_DEPTH and ahead < _depth_of(cluster, lane, lane_key)


def on_exited(cluster: ClusterState, event: Exited) -> None:
    attempt = cluster.attempts.get(event.attempt)
    if attempt and attempt.phase == "running" and not attempt.exited:
        attempt.exited = True
        lane = attempt.lane
        lane.exited += 1
        mark_refillable(cluster, lane)
        if lane.lane_key and not lane.is_reserved and lane.exited == len(lane.attempts):
            cluster.exited_lanes[lane] = None


def has_slot(attempt: Attempt) -> bool:
    """It waits behind no other."""
    return next((each for each in attempt.lane.attempts if not each.exited), None) is attempt


def close(cluster: ClusterState, lane: Lane) -> None:
    """Queues nothing more behind the attempts that the lane has."""
    if lane.is_reserved and lane.lane_key in cluster.warm_lanes:
        lane.is_paused = True
    elif lane.lane_key:
        cluster.exited_lanes.pop(lane, None)
        lanes = cluster.refillable.get(lane.lane_key, {})
        lanes.pop(lane, None)
        if not lanes:
            cluster.refillable.pop(lane.lane_key, None)
        lane.lane_key = None


def end_warm(cluster: ClusterState, lane: Lane) -> None:
    """Its worker takes no more calls, and is told to end once it is idle."""
    if lane.lane_key in cluster.warm_lanes:
        del (lanes := cluster.warm_lanes[lane.lane_key])[lane]
        if not lanes:
            del cluster.warm_lanes[lane.lane_key]
    lane.lane_key = None
    if lane.attempts and lane.attempts[0].is_warm:
        cluster.send(lane.node, StopAttempt(lane.attempts[0].id, "cancel"))
