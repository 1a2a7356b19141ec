"""What requests are answered from."""

import os
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING

from sexton.controller import views
from sexton.controller.lifecycle import Lifecycle
from sexton.core import explain, groups, shared
from sexton.core.state import ClusterState
from sexton.journal.interface import History, JobRow, Journal, JournalError
from sexton.model.groups import GroupRecord

if TYPE_CHECKING:  # a pool with no pilots does not pay for importing it
    from sexton.controller.pilots.manager import PilotManager

_MAX_SHORTAGES = 20
_MAX_LIVE_GROUPS = 100
_FEW_GROUPS = 5


class BadRequest(Exception):
    """Its text is for the user."""


class ReadContext:
    """Enough for the queries that only read, which need no controller."""

    no_service = "that needs a service, and none is running; start one with `sexton up`"

    def __init__(self, cluster: ClusterState, journal: History, blobs: str) -> None:
        self.cluster = cluster
        self.journal = journal
        self.blobs = blobs

    @property
    def journal_error(self) -> str:
        return ""

    def now(self) -> float | None:
        """None without a controller, as nobody knows what has run on since."""
        return None

    def pilots_directory(self) -> str:
        return f"{os.path.dirname(self.blobs)}/pilots"

    def group(self, name: str) -> GroupRecord | None:
        live = self.cluster.groups.get(name)
        return groups.record_of(live) if live else self.journal.group(name)

    def job(self, row: JobRow) -> views.View:
        return views.job(self.cluster, self.journal, row, self.now())

    def job_in_full(self, row: JobRow) -> views.View:
        details = views.job_details(self.cluster, self.journal, row, self.journal_error)
        return self.job(row) | details

    def _current_groups(self) -> list[views.View]:
        """Those with live jobs and, if they are few, the newest of the others."""
        live = islice(self.cluster.groups.values(), _MAX_LIVE_GROUPS)
        shown = {each.record.name: each.record for each in live}
        with suppress(JournalError):
            for record in reversed(self.journal.groups((0, ""), -_FEW_GROUPS)):
                if len(shown) < _FEW_GROUPS:
                    shown.setdefault(record.name, record)
        ordered = sorted(shown.values(), key=lambda each: each.first_origin)
        return [views.group(self.cluster, each) for each in ordered]

    def status(self) -> views.View:
        controller = {"pid": None, "private": False, "closing": False, "trouble": None}
        totals = views.totals(self.cluster, self.journal)
        rest: views.View = {"audit": None, "shortages": [], "groups": self._current_groups()}
        rest["shared"] = shared.view(self.cluster)
        return {"controller": controller, **totals, **rest}


class RequestContext(ReadContext):
    journal: Journal

    def __init__(self, lifecycle: Lifecycle, pilot_manager: Callable[[], "PilotManager"]) -> None:
        """`pilot_manager` makes it when it is first needed."""
        self.controller = controller = lifecycle.controller
        super().__init__(controller.cluster, controller.journal, controller.store.directory)
        self.lifecycle = lifecycle
        self.pilot_manager = pilot_manager
        self.agents = controller.outbox.agents
        self.operations = controller.operations
        self.apply = controller.apply
        self.revision = os.urandom(8)  # another whenever jobs are forgotten
        self.last_audit: views.View | None = None
        # When an overview was lately asked for, and how many jobs had run to their end by then.
        self.end_counts: deque[tuple[float, int]] = deque()

    @property
    def journal_error(self) -> str:
        return self.controller.journal_error

    def now(self) -> float | None:
        return time.time()

    def pilots_directory(self) -> str:
        return self.pilot_manager().files.root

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
