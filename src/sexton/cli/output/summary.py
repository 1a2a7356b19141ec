"""What `run` says at its end."""

from collections import Counter

from sexton.cli.output.status import plural, say
from sexton.client.run import CommandReport

_MAX_LINES = 10


class Summary:
    """The last lines of a run: what failed, was not read or was swept. Silent if all is well."""

    def __init__(self) -> None:
        self.states: Counter[str] = Counter()
        self.ended = 0
        self._found = self._preempted = 0
        self._problems: list[str] = []
        self._leftovers = 0
        self._jobs_with_leftovers = 0
        self._leftover_lines: list[str] = []
        self._unread = 0
        self._unread_lines: list[str] = []

    @property
    def failed(self) -> int:
        return self.states["failed"] + self.states["stuck"]

    def add(self, report: CommandReport) -> None:
        self.ended += 1
        self._found += report.found
        self.states[report.state] += 1
        is_preempted = report.row["reason"] == "preempted"
        self._preempted += is_preempted
        is_problem = is_preempted or report.state in ("failed", "stuck")
        if is_problem and len(self._problems) < _MAX_LINES:
            self._problems.append(f"{report.title}: {report.problem}")
        if report.results_error:
            self._unread += 1
            if len(self._unread_lines) < _MAX_LINES:
                self._unread_lines.append(f"{report.title}: {report.results_error}")
        if report.leftovers:
            self._leftovers += report.leftovers
            self._jobs_with_leftovers += 1
            if len(self._leftover_lines) < _MAX_LINES:
                self._leftover_lines.append(f"{report.title}: left {report.leftovers:,}")

    def show(self, total: int | None) -> None:
        if self._found:
            say(f"{self._found:,} of {plural(total or self.ended, 'job')} had been done before")
        unstarted = max(0, (total or 0) - self.ended)
        if unstarted or self.states["done"] < self.ended:
            counts = {state: self.states[state] for state in ("failed", "stuck", "cancelled")}
            counts["not started"] = unstarted
            rest = "".join(f", {count:,} {state}" for state, count in counts.items() if count)
            say(f"{self.states['done']:,} of {plural(self.ended + unstarted, 'job')} done{rest}")
            _list(self._problems, self.failed + self._preempted)
        if self._unread:
            say(f"the results of {plural(self._unread, 'job')} could not be read")
            _list(self._unread_lines, self._unread)
        if self._leftovers:
            processes = plural(self._leftovers, "leftover process")
            say(f"swept {processes} of {plural(self._jobs_with_leftovers, 'job')}")
            _list(self._leftover_lines, self._jobs_with_leftovers)


def _list(lines: list[str], count: int) -> None:
    for line in lines:
        say(line, "  ")
    if count > len(lines):
        say(f"and {count - len(lines):,} more", "  ")
