"""What happens when, as the end of a node's allocation nears.

    the last start ─► jobs are told to stop ─► they are killed ─► the limit

A job whose grace is longer than the time from the second to the third is told to stop earlier.
"""

from typing import NamedTuple

from sexton.model.jobs import DEFAULT_GRACE_S

_MAX_MARGIN_S = 120.0


class Deadlines(NamedTuple):
    """In seconds from now."""

    last_start_s: float  # of a job with no more than the default grace
    stop_s: float
    kill_s: float

    @property
    def grace_s(self) -> float:
        """What any job that starts in time can count on."""
        return self.kill_s - self.last_start_s

    def stop_s_for(self, grace_s: float) -> float:
        if grace_s <= DEFAULT_GRACE_S:  # a pilot of a few seconds has no room even for that
            grace_s = min(grace_s, self.grace_s)
        return min(self.stop_s, self.kill_s - grace_s)


def deadlines(left_s: float, margin_s: float | None) -> Deadlines:
    """The time after the kill is for sweeping, and for the last reports."""
    usual_s = min(max(left_s / 10, 1.0), _MAX_MARGIN_S, left_s / 2)
    reports_s = min(usual_s, margin_s or usual_s) / 3
    for_grace_s = min(reports_s + DEFAULT_GRACE_S, left_s / 2)
    margin_s = min(margin_s or max(usual_s, for_grace_s), left_s)
    return Deadlines(left_s - max(margin_s, for_grace_s), left_s - margin_s, left_s - reports_s)
