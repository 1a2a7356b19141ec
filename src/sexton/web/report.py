"""A run as one HTML file, with no script and a bounded size."""

import heapq
import time
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from importlib.resources import files
from itertools import pairwise
from typing import Any

from sexton.client.blocking import Ask, list_jobs
from sexton.model.units import show_returncode, show_size
from sexton.protocol import client as cp
from sexton.web import drawing
from sexton.web.drawing import duration, text
from sexton.web.timeline import HeldGrant, Timeline

_KEPT_BANDS = 300_000
_DRAWN_BANDS = 6000
_SLOWEST = 20
_FAILURES = 200
_COLUMNS = 300
_HEIGHT = 130


class _ReportTimeline(Timeline):
    """Also adds up the use of CPUs, and keeps the slowest attempts."""

    def __init__(self) -> None:
        super().__init__(_KEPT_BANDS)
        self.cpu_s = 0.0
        self.last_time = 0.0
        self.slowest: list[tuple[float, int, str, str, float, int, str]] = []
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
        push = heapq.heappush if len(self.slowest) < _SLOWEST else heapq.heappushpop
        costs = detail["cpu_time"], detail["peak_memory"], detail.get("reason", "done")
        push(self.slowest, (detail["wall_time"], grant.job, grant.name, node, *costs))

    def means(self, levels: Sequence[float]) -> list[float]:
        """Of equal parts of the run."""
        assert self.start is not None
        width_s, sums = max(self.end - self.start, 0.01) / _COLUMNS, [0.0] * _COLUMNS
        for times, level in zip(pairwise([*self.times, self.end]), levels, strict=True):
            left, right = (min(max(0, (each - self.start) / width_s), _COLUMNS) for each in times)
            for column in range(int(left), min(int(right) + 1, _COLUMNS)) if right > left else ():
                sums[column] += level * (min(right, column + 1) - max(left, column))
        return sums


def make(ask: Ask, title: str) -> str:
    status, run = ask(cp.Status()), _ReportTimeline()
    while run.upto < status["last_event"]:
        page = ask(cp.ListTimelineEvents(run.upto, recent=False))
        if status["controller"]["pid"] is None:  # what is still held is not known to run on
            run.last_time = page["moments"][-1][1] if page["moments"] else run.last_time
            page["time"] = run.last_time
        run.add(page)
    style = files("sexton.web").joinpath("static/style.css").read_text("utf-8")
    counts = {state: count for state, count in status["jobs"].items() if count}
    figures = {"jobs": f"{sum(counts.values()):,}"} | {k: f"{n:,}" for k, n in counts.items()}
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
    tiles = "".join(f"<li><b>{value}</b>{name}</li>" for name, value in figures.items())
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>sexton report: {text(title)}</title><style>{style}</style></head>
<body><header><h1>sexton report</h1><span class="quiet">{text(title)} {when}</span></header><main>
<section><ul class="figures">{tiles}</ul></section>
<section id="timeline"><h2>Timeline</h2>{drawing.draw(run, _DRAWN_BANDS)}</section>
<section id="utilisation"><h2>Utilisation</h2>{use}</section>
<section id="slowest"><h2>Slowest jobs</h2>{_slowest(run)}</section>
<section id="failures"><h2>Failures</h2>{_failures(ask) if "failed" in counts else _NONE}</section>
</main></body></html>
"""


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


def _table(heads: str, rows: Iterable[Iterable[object]]) -> str:
    body = "".join(f"<tr>{''.join(f'<td>{text(cell)}</td>' for cell in row)}</tr>" for row in rows)
    head = "".join(f"<th>{name}</th>" for name in heads.split(","))
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>" if body else _NONE


def _slowest(run: _ReportTimeline) -> str:
    rows = (
        (job, name, node, end, duration(wall_s), duration(cpu_s), show_size(peak))
        for wall_s, job, name, node, cpu_s, peak, end in sorted(run.slowest, reverse=True)
    )
    return _table("Job,Name,Node,End,Wall time,CPU time,Peak memory", rows)


def _cause(job: dict[str, Any]) -> str:
    if job["reason"] == "signal" and job["signal"]:
        return show_returncode(-job["signal"])
    return f"exit {job['exit_code']}" if job["reason"] == "exit" else str(job["reason"])


def _failures(ask: Ask) -> str:
    causes: Counter[str] = Counter()
    rows: list[list[object]] = []
    for job in list_jobs(ask, cp.Selection(states=["failed"], by_input=True)):
        causes[_cause(job)] += 1
        if len(rows) < _FAILURES:
            node, error = job["node"] or "", job["error"] or ""
            rows.append([job["id"], job["name"], node, _cause(job), job["attempts"], error])
    summary = ", ".join(f"{cause}: {count:,}" for cause, count in causes.most_common(12))
    more = f" These are the first {_FAILURES}." * (causes.total() > _FAILURES)
    return f"<p>{text(summary)}.{more}</p>{_table('Job,Name,Node,Cause,Attempts,Error', rows)}"
