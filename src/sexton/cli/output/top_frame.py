"""Lays an overview out as lines that fit a terminal. No text from outside is read as markup."""

import textwrap
import time
from collections.abc import Sequence
from typing import NamedTuple

from rich.text import Text

from sexton.cli.output import words
from sexton.cli.output.words import JsonView, cell
from sexton.model.jobs import FINAL
from sexton.model.units import printable

_STYLES = {
    "done": "green", "failed": "red", "stuck": "bold red", "running": "cyan", "stopping": "yellow",
    "draining": "yellow", "drained": "yellow", "pending": "yellow", "away": "red",
}  # fmt: skip
_ORDER = ("stuck", "done", "failed", "cancelled", "running", "stopping", "queued", "waiting")
_WIDEST_CELL = 24


class _Section(NamedTuple):
    head: Text
    rows: list[list[Text]]  # each may take several lines
    total: int


def frame(
    view: JsonView | str, path: str, width: int, height: int | None, *, plain: bool
) -> list[Text]:
    """`view` is an overview, or why there is none. With `plain`, only ASCII is drawn."""
    clock = time.strftime("%H:%M:%S") + ("  q quits" if height else "")
    room = max(4, width - len(clock) - 10)
    path = printable(path)
    path = path if len(path) <= room else f"...{path[3 - room :]}"
    lines = [Text.assemble(("sexton", "bold"), "  ", (f"{path:{room}}  {clock}", "dim"))]
    if isinstance(view, dict):
        lines += _summary(view, width, plain)
        sections = [_problems(view, width), _groups(view, plain), _nodes(view, plain)]
        sections += _pilots(view), _running(view)
        lines += _fit([each for each in sections if each.rows], height and height - len(lines))
    elif view:
        lines += [Text(), *_wrapped("! stopped  ", view, width, "bold red")]
        lines += [Text(), Text("This view goes on when the controller answers.", "dim")]
    for line in lines:
        line.rstrip()
        if line.cell_len > width:
            line.truncate(max(0, width - 3))
            line.append("..."[:width])
    return lines[:height]


def _fit(sections: list[_Section], room: int | None) -> list[Text]:
    """Sections get a row each in turn, so that a long one cannot push another off the screen."""
    gap = int(room is None or room >= 4 * len(sections))

    def lines(section: _Section, count: int) -> list[Text]:
        more = section.total - count
        rest = [Text(f"  and {more:,} more", "dim")] if more and gap else []
        shown = [line for row in section.rows[:count] for line in row]
        head = section.head + Text(f"  (+{more:,})" if more and not gap else "", "dim")
        return [Text()] * gap + [head, *shown, *rest] if count else []

    def all_lines(counts: list[int]) -> list[Text]:
        return [line for pair in zip(sections, counts, strict=True) for line in lines(*pair)]

    if room is None:
        return all_lines([len(each.rows) for each in sections])
    counts, grown = [1] + [0] * (len(sections) - 1), True
    while sections and grown:
        grown = False
        for at, section in enumerate(sections):
            tried = [count + (index == at) for index, count in enumerate(counts)]
            if tried[at] <= len(section.rows) and len(all_lines(tried)) <= room:
                counts, grown = tried, True
    return all_lines(counts[: len(sections)])


def _wrapped(label: str, text: str, width: int, style: str) -> list[Text]:
    parts = textwrap.wrap(printable(text), max(10, width - len(label)), max_lines=3) or [""]
    labels = [label] + [label[0] * (label[0] == "!")] * 2
    return [
        Text.assemble((f"{first:{len(label)}}", style), part)
        for first, part in zip(labels, parts, strict=False)
    ]


def _meter(share: float, width: int, style: str, plain: bool) -> Text:
    full = max(int(min(1, share) * width), share > 0)
    on, off = "#." if plain else "█░"
    return Text.assemble((on * full, style), (off * (width - full), "dim"))


def _summary(view: JsonView, width: int, plain: bool) -> list[Text]:
    total, rate = view["total"], view["rate"]
    if not total:
        return [Text("no jobs")]
    ended = total - view["live"]
    figures = f"{ended * 100 // total}%  {ended:,}/{total:,}"
    if rate:
        figures += f"  {rate:,.1f}/s" if rate >= 0.1 else f"  {rate * 3600:,.1f}/h"
        figures += f"  {words.span(view['time_left'])} left"
    room = min(40, width - len(figures) - 2)
    meter = [_meter(ended / total, room, "green", plain), Text("  ")] if room >= 5 else []
    lines = [Text.assemble(*meter, (figures, "bold")), Text()]
    for state in _ORDER:
        if count := view["jobs"][state]:
            part = Text(f"{count:,} {state}  ", _STYLES.get(state, ""))
            if lines[-1] and len(lines[-1]) + len(part) > width + 2:
                lines.append(Text())
            lines[-1].append(part)
    if (first := view["next"]) and first["why"]:
        lines += _wrapped("next: ", f"job {first['id']} {first['why']}", width, "dim")
    return lines


def _problems(view: JsonView, width: int) -> _Section:
    found: list[tuple[str, str, str]] = []
    if journal_error := view["controller"]["trouble"]:
        found.append(("service", journal_error, "bold red"))
    if view["controller"]["closing"]:
        found.append(("service", "it is going down", "yellow"))
    if view["audit"] and view["audit"]["findings"]:
        found.append(("audit", "the last one had findings; see `sexton audit`", "red"))
    for job in view["stuck"]:
        pids = ", ".join(map(str, job["pids"]))
        where = f"job {job['id']} on {job['node']} for {words.span(job['age'])}"
        found.append(("stuck", f"{where}: pid {pids} outlived SIGKILL", "bold red"))
    for node in view["closed_nodes"]:
        state = _node_state(node)
        found.append((state, f"node {node['name']}: {node['reason']}", _STYLES.get(state, "red")))
    for job in view["housekeeping"]:
        what = f"job {job['id']} holds {words.amounts(job['resources'])} on {job['node']}"
        why = ", until its other nodes are clean" * (job["state"] == "held")
        found.append(("housekeeping", f"{what} for {words.span(job['age'])}{why}", "magenta"))
    lists = ("stuck", "closed_nodes", "housekeeping")
    unlisted = sum(view["totals"][name] - len(view[name]) for name in lists)
    widest = max((len(label) for label, _, _ in found), default=0)
    rows = [_wrapped(f"! {label:{widest}}  ", text, width, style) for label, text, style in found]
    return _Section(Text("ATTENTION", "bold yellow"), rows, len(rows) + unlisted)


def _table(heads: str, rows: Sequence[Sequence[object]], total: int) -> _Section:
    """A head that ends in > is of a column that is set to the right. An empty column is dropped."""
    names = heads.split()
    columns = []
    for at, name in enumerate(names):
        values = [row[at] for row in rows]
        if all(value is None for value in values):
            continue
        texts = [Text(name.rstrip(">"), "bold")]
        for value in values:
            style = _STYLES.get(str(value), "") if name == "STATE" else ""
            texts.append(value if isinstance(value, Text) else Text(cell(value), style))
        if at < len(names) - 1:
            width = min(_WIDEST_CELL, max(text.cell_len for text in texts))
            for text in texts:
                if text.cell_len > width:
                    text.truncate(width - 3)
                    text.append("...")
                text.align("right" if name.endswith(">") else "left", width)
        columns.append(texts)
    head, *lines = [Text("  ").join(row) for row in zip(*columns, strict=True)] or [Text()]
    return _Section(head, [[line] for line in lines], total)


def _groups(view: JsonView, plain: bool) -> _Section:
    def row(group: JsonView) -> list[object]:
        jobs, left = group["jobs"], group["time_left"]
        share = sum(jobs[state] for state in FINAL) / (group["total"] + group["unsubmitted"] or 1)
        return [
            group["name"], _meter(share, 8, "green", plain), words.ended(group),
            jobs["running"] or None, jobs["failed"] or None, left and words.span(left),
        ]  # fmt: skip

    groups = sorted(view["groups"], key=lambda group: not group["jobs"]["running"])
    return _table(
        "GROUP PROGRESS ENDED> RUNNING> FAILED> LEFT>", list(map(row, groups)), len(groups)
    )


def _node_state(node: JsonView) -> str:
    return "away" if node["state"] == "up" and not node["connected"] else str(node["state"])


def _nodes(view: JsonView, plain: bool) -> _Section:
    def use(node: JsonView, name: str) -> str | None:
        used, total = node["used"].get(name, 0), node["total"].get(name)
        if name == "memory":
            return f"{used / 2**30:.1f}/{total / 2**30:.0f}G" if used else None
        return f"{used:g}/{total:g}" if total else None

    def row(node: JsonView) -> list[object]:
        share = node["used"]["cpus"] / (node["total"]["cpus"] or 1)
        named = [name for name in node["total"] if name not in ("cpus", "gpus", "memory")]
        return [
            node["name"], _node_state(node), _meter(share, 8, "cyan", plain), use(node, "cpus"),
            use(node, "gpus"), use(node, "memory"), node["jobs"],
            " ".join(f"{name}={use(node, name) or 0}" for name in named) or None,
        ]  # fmt: skip

    heads = "NODE STATE USE CPUS> GPUS> MEMORY> JOBS> OTHER"
    return _table(heads, list(map(row, view["nodes"])), view["totals"]["nodes"])


def _pilots(view: JsonView) -> _Section:
    rows = [
        [
            each["id"], each["engine"], each["state"],
            "auto" if each["auto"] else f"{each['joined']}/{each['nodes']}", each["reason"],
        ]
        for each in view["pilots"]
    ]  # fmt: skip
    return _table("PILOT> ENGINE STATE NODES> REASON", rows, view["totals"]["pilots"])


def _running(view: JsonView) -> _Section:
    def row(job: JsonView) -> list[object]:
        node = job["node"] + (f" +{job['nodes'] - 1}" if job["nodes"] > 1 else "")
        held = job["resources"]
        return [
            job["id"], job["state"], words.span(job["age"]), node, held["cpus"],
            held["gpus"] or None, job["name"],
        ]  # fmt: skip

    heads = "JOB> STATE AGE> NODE CPUS> GPUS> NAME"
    return _table(heads, list(map(row, view["running"])), view["totals"]["running"])
