"""A job's states, and the one function that changes them.

    waiting ─► queued ─► running ─► stopping ─► done | failed | cancelled
                                      │ ▲
                                      ▼ │
                                     stuck

A job leaves `running` directly when its tree is empty as it ends. A move that the table lacks
is a bug, and raises. The final states have no row, so they never change.
"""

from typing import Literal

from sexton.core.state import ClusterState, JobState
from sexton.model.jobs import State

Move = Literal["ready", "start", "stop", "stick", "unstick", "requeue", "succeed", "fail", "cancel"]

TABLE: dict[State, dict[Move, State]] = {
    "waiting": {"ready": "queued", "fail": "failed", "cancel": "cancelled"},
    "queued": {
        "start": "running",
        "stop": "stopping",  # it was sent to a node, and may have begun
        "requeue": "queued",
        "fail": "failed",
        "cancel": "cancelled",
    },
    "running": {
        "stop": "stopping",
        "requeue": "queued",
        "succeed": "done",
        "fail": "failed",
        "cancel": "cancelled",  # withdrawn, and its node confirms that it never began
    },
    "stopping": {
        "stick": "stuck",
        "requeue": "queued",
        "succeed": "done",
        "fail": "failed",
        "cancel": "cancelled",
    },
    "stuck": {"stick": "stuck", "unstick": "stopping"},
}


def move(cluster: ClusterState, job: JobState, how: Move) -> None:
    was, count = job.state, job.count
    job.state = TABLE[was][how]
    cluster.counts[was] -= count
    cluster.counts[job.state] += count
    if job.group:
        job.group.counts[was] -= count
        job.group.counts[job.state] += count
