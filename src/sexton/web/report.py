"""A run as one HTML file, which loads nothing and has a bounded size."""

import secrets
import time
from array import array
from collections.abc import Iterable, Sequence
from contextlib import closing
from itertools import pairwise
from typing import Any
from urllib.parse import quote

from sexton.client.blocking import Ask, list_groups
from sexton.model.jobs import STATES
from sexton.model.units import show_size
from sexton.protocol import client as cp
from sexton.web import drawing, report_data, report_scripts
from sexton.web.drawing import duration, text
from sexton.web.live_table import LiveTable, TableScope
from sexton.web.report_data import MAX_GROUPS
from sexton.web.search import Search
from sexton.web.table import JobTable, Row
from sexton.web.timeline import HeldGrant, HookFailure, Timeline

_KEPT_BANDS = 300_000
_DRAWN_BANDS = 6000
_SLOWEST = 20
_FAILURES = 200
_COLUMNS = 300
_HEIGHT = 130


class _ReportTimeline(Timeline):
    """Also adds up the use of CPUs, and keeps the failures of hooks."""

    def __init__(self) -> None:
        super().__init__(_KEPT_BANDS)
        self.cpu_s = 0.0
        self.hook_failures: list[HookFailure] = []
        # The CPUs held, and those offered, from each of these times on.
        self.times, self.held, self.offered = (array("d", [0]) for _ in range(3))
        self._sizes: dict[str, float] = {}

    def _step(self, time: float) -> None:
        if time > self.times[-1]:
            self.times.append(time)
            self.held.append(self.held[-1])
            self.offered.append(self.offered[-1])

    def on_held(self, time: float, more_cpus: float) -> None:
        self._step(time)
        self.held[-1] += more_cpus

    def on_size(self, node: str, time: float, cpus: float) -> None:
        super().on_size(node, time, cpus)
        self._step(time)
        self.offered[-1] += cpus - self._sizes.get(node, 0)
        self._sizes[node] = cpus

    def on_finish(self, grant: HeldGrant, node: str, time: float, detail: dict[str, Any]) -> None:
        super().on_finish(grant, node, time, detail)
        self.cpu_s += detail["cpu_time"]

    def on_hook_failed(self, failure: HookFailure) -> None:
        self.hook_failures.append(failure)

    def means(self, levels: Sequence[float]) -> list[float]:
        """Of equal parts of the run."""
        assert self.start is not None
        width_s, sums = max(self.end - self.start, 0.01) / _COLUMNS, [0.0] * _COLUMNS
        for times, level in zip(pairwise([*self.times, self.end]), levels, strict=True):
            left, right = (min(max(0, (each - self.start) / width_s), _COLUMNS) for each in times)
            for column in range(int(left), min(int(right) + 1, _COLUMNS)) if right > left else ():
                sums[column] += level * (min(right, column + 1) - max(left, column))
        return sums


def is_report(start: bytes) -> bool:
    """Whether a file that begins so was written by this or an earlier version."""
    return start.startswith(b"<!doctype html>") and b"<title>sexton report" in start


def make(ask: Ask, title: str) -> str:
    last_event, run = ask(cp.Status())["last_event"], _ReportTimeline()
    while run.upto < last_event:
        run.add(ask(cp.ListTimelineEvents(run.upto, recent=False)))
    inputs = LiveTable(ask, TableScope())
    with closing(inputs.table) as table:
        inputs.read_once()
        groups = list(list_groups(ask))
        figures, use, when = _figures(run, table.counts(), groups)
        timeline = drawing.draw(run, _DRAWN_BANDS)
        rest = f"""<section id="timeline"><h2>Timeline</h2>{timeline}</section>
<section id="utilisation"><h2>Utilisation</h2>{use}</section>
{_hook_failures(run)}"""
        slowest = f'<section id="slowest"><h2>Slowest jobs</h2>{_slowest(table)}</section>'
        data = report_data.gather(ask, table, groups[-MAX_GROUPS:], slowest + rest)
    nonce = secrets.token_urlsafe()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'nonce-{nonce}'"
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>sexton report: {text(title)}</title>
<style>{report_scripts.static_text("style.css")}</style></head>
<body><header><h1><a href="#">sexton report</a></h1>
<span class="quiet">{text(title)} {when}</span></header>
<div class="home"><section><ul class="figures">{figures}</ul></section>{_groups(groups)}</div>
<main tabindex="-1">
<section id="failures"><h2>Failures</h2>{_failures(data["causes"][""])}</section>
<p>The table of jobs and the pictures of results need JavaScript.</p></main>
<div class="home">{rest}{slowest}</div>
{report_scripts.elements(data, nonce)}
</body></html>
"""


def _figures(
    run: _ReportTimeline, counts: dict[str, int], groups: list[Row]
) -> tuple[str, str, str]:
    """Also the picture of the CPUs' use, and when the run began."""
    unsubmitted = sum(group["unsubmitted"] for group in groups)
    figures = {"jobs": f"{sum(counts.values()) + unsubmitted:,}"}
    figures |= {state: f"{counts[state]:,}" for state in STATES if state in counts}
    figures |= {"not submitted": f"{unsubmitted:,}"} if unsubmitted else {}
    use, when = '<p class="quiet">No job has run yet.</p>', ""
    if run.start is not None:
        held, offered = run.means(run.held), run.means(run.offered)
        use = _use(run.start, max(run.end, run.start + 0.01), held, offered)
        when = time.strftime("from %Y-%m-%d %H:%M:%S %Z", time.localtime(run.start))
        figures |= {
            "first start to last end": duration(run.end - run.start),
            "of the CPUs held": f"{min(1, sum(held) / (sum(offered) or 1)):.0%}",
            "CPU time": duration(run.cpu_s),
        }
    return "".join(f"<li><b>{value}</b>{name}</li>" for name, value in figures.items()), use, when


_NONE = '<p class="quiet">None.</p>'


def _use(start: float, end: float, held: list[float], offered: list[float]) -> str:
    top = max(*held, *offered) or 1

    def area(kind: str, levels: list[float]) -> str:
        steps = "".join(f"V{1 - level / top:.3f}h1" for level in levels)
        return f'<path class="{kind}" d="M0 1{steps}V1z"/>'

    return (
        f'<svg class="chart" width="100%" height="{_HEIGHT + 44}" role="img" '
        f'aria-label="CPUs held and offered over time">'
        f'<text class="node" y="15">{top:.4g} CPUs</text><svg y="22" height="{_HEIGHT}" '
        f'width="100%" viewBox="0 0 {_COLUMNS} 1" preserveAspectRatio="none">'
        f"{area('lane', offered)}{area('running', held)}</svg>"
        f'{drawing.axis(start, end, _HEIGHT + 22)}</svg><ul class="legend">'
        '<li><span class="key running"></span>held by jobs</li>'
        '<li><span class="key lane"></span>free</li></ul>'
    )


def _table(heads: str, rows: Iterable[Iterable[str]]) -> str:
    """The cells are markup. A head that ends in * takes the room that is left."""
    names = heads.split(",")
    starts = [
        f'<td data-label="{n.rstrip("*")}"' + ' class="long"' * n.endswith("*") for n in names
    ]
    cells = ("".join(f"{a}>{b}</td>" for a, b in zip(starts, row, strict=True)) for row in rows)
    body = "".join(f"<tr>{each}</tr>" for each in cells)
    head = "".join(f"<th>{name.rstrip('*')}</th>" for name in names)
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>" if body else _NONE


def _job_link(job: int) -> str:
    return f'<a href="#job/{job}">{job}</a>'


def _groups(groups: list[Row]) -> str:
    def row(group: Row) -> list[str]:
        link = f'<a href="#group/{quote(group["name"], safe="")}">{text(group["name"])}</a>'
        counts = group["jobs"] | {"not submitted": group["unsubmitted"]}
        words = ", ".join(f"{count:,} {state}" for state, count in counts.items() if count)
        return [link, f"{sum(counts.values()):,}", words]

    more = f"<p>These are the newest of {len(groups):,}.</p>" * (len(groups) > MAX_GROUPS)
    table = _table("Group,Jobs,States*", map(row, groups[-MAX_GROUPS:]))
    return f'<section id="groups"><h2>Groups</h2>{table}{more}</section>' * bool(groups)


def _slowest(table: JobTable) -> str:
    rows = (
        [
            _job_link(job["id"]), text(job["name"]), text(job["node"]), job["reason"] or "done",
            duration(job["wall_time"]), duration(job["cpu_time"]), show_size(job["peak_memory"]),
        ]
        for job in table.rows(Search(sort="-wall_time"), 0, _SLOWEST)
        if job["wall_time"] is not None and job["reason"] != "prolog"
    )  # fmt: skip
    return _table("Job,Name*,Node,End,Wall time,CPU time,Peak memory", rows)


def _failures(found: Row) -> str:
    """For a reader that runs no script."""
    rows = (
        [f"{each['count']:,}", text(each["cause"]), text(each["job"]["name"])]
        for each in found["causes"]
    )
    more = found["total"] - len(found["causes"])
    return _table("Jobs,Cause*,Such as*", rows) + f"<p>And {more:,} rarer causes.</p>" * bool(more)


def _hook_failures(run: _ReportTimeline) -> str:
    rows = ([_job_link(job), *map(text, rest)] for job, *rest in run.hook_failures[:_FAILURES])
    count = len(run.hook_failures)
    more = f"<p>These are the first {_FAILURES} of {count:,}.</p>" * (count > _FAILURES)
    table = _table("Job,Node,Hook,Error*", rows)
    return f'<section id="hooks"><h2>Hooks that failed</h2>{table}{more}</section>' * bool(count)
