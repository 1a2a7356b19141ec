"""What requests are answered from."""

import os
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from sexton.controller import views
from sexton.controller.lifecycle import Lifecycle
from sexton.core import explain
from sexton.core.state import ClusterState
from sexton.journal.interface import History, JobRow, Journal

if TYPE_CHECKING:  # a pool with no pilots does not pay for importing it
    from sexton.controller.pilots.manager import PilotManager

_MAX_SHORTAGES = 20


class BadRequest(Exception):
    """Its text is for the user."""


class ReadContext:
    """Enough for the queries that only read, which need no controller."""

    def __init__(self, cluster: ClusterState, journal: History) -> None:
        self.cluster = cluster
        self.journal = journal

    @property
    def journal_error(self) -> str:
        return ""

    def job_in_full(self, row: JobRow) -> views.View:
        return views.job_in_full(self.cluster, self.journal, row, self.journal_error)

    def status(self) -> views.View:
        controller = {"pid": None, "private": False, "closing": False, "trouble": None}
        totals = views.totals(self.cluster, self.journal)
        return {"controller": controller, **totals, "audit": None, "shortages": []}


class RequestContext(ReadContext):
    journal: Journal

    def __init__(self, lifecycle: Lifecycle, pilot_manager: Callable[[], "PilotManager"]) -> None:
        """`pilot_manager` makes it when it is first needed."""
        self.controller = controller = lifecycle.controller
        super().__init__(controller.cluster, controller.journal)
        self.lifecycle = lifecycle
        self.pilot_manager = pilot_manager
        self.agents = controller.outbox.agents
        self.operations = controller.operations
        self.apply = controller.apply
        self.last_audit: views.View | None = None
        # When an overview was lately asked for, and how many jobs had run to their end by then.
        self.end_counts: deque[tuple[float, int]] = deque()

    @property
    def journal_error(self) -> str:
        return self.controller.journal_error

    def status(self) -> views.View:
        controller = {
            "pid": os.getpid(),
            "private": self.lifecycle.owner is not None,
            "closing": bool(self.lifecycle.closing),
            "trouble": self.journal_error or None,
        }
        own = [f"{what}, as {why}" for what, why in self.controller.shortages.items()]
        shortages = own + explain.shortages(self.cluster)[:_MAX_SHORTAGES]
        more = {"controller": controller, "audit": self.last_audit, "shortages": shortages}
        return super().status() | more
