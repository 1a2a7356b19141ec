"""A Pool and a Job as HTML, for notebooks. They show the moment at which they were displayed."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from html import escape
from typing import Any

from sexton.model.units import printable

_MAX_ROWS = 10
_MAX_CHARACTERS = 300
# They stand out on a light page and on a dark one.
_COLOURS = {"done": "#2e9e4f", "running": "#2f86d6", "failed": "#e0443e", "stuck": "#e0443e"}
_CELL = 'style="text-align:left"'


def _text(value: object) -> str:
    text = "" if value is None else str(value)
    text = printable(text[:_MAX_CHARACTERS]) + "..." * (len(text) > _MAX_CHARACTERS)
    # Jupyter sets what is between two dollars as mathematics, unless they are in separate elements.
    return escape(text).replace("$", "<span>$</span>")


def _state(state: str, text: str) -> str:
    return f'<b style="color:{_COLOURS.get(state, "inherit")}">{_text(text)}</b>'


def _table(heads: Sequence[str], rows: Sequence[Iterable[object]], total: int) -> str:
    def line(tag: str, values: Iterable[object]) -> str:
        return f"<tr>{''.join(f'<{tag} {_CELL}>{_text(each)}</{tag}>' for each in values)}</tr>"

    body = "".join(line("td", row) for row in rows[:_MAX_ROWS])
    more = f"<div>and {total - _MAX_ROWS:,} more</div>" * (total > _MAX_ROWS)
    return body and f"<table><thead>{line('th', heads)}</thead><tbody>{body}</tbody></table>{more}"


def of_job(
    job_id: int | None,
    name: str,
    state: str,
    reason: str | None,
    pids: tuple[int, ...],
    leftovers: int,
    error: BaseException | None,
) -> str:
    notes = []
    if pids:
        notes.append(f"pid {', '.join(map(str, pids))} outlived SIGKILL")
    if leftovers:
        notes.append(f"leftover processes swept: {leftovers}")
    if error is not None:
        notes.append(type(error).__name__)
        with suppress(Exception):  # its __str__ is the user's
            notes[-1] += f": {error}"
    head = f"<b>sexton.Job {job_id or '(new)'}</b> <code>{escape(printable(name))}</code>"
    shown = _state(state, f"{state} ({reason})" if reason else state)
    return f"<div>{head} {shown}{''.join(f'<div>{_text(each)}</div>' for each in notes)}</div>"


def of_pool(view: dict[str, Any] | str) -> str:
    """`view` is the controller's overview, or why there is none."""
    if isinstance(view, str):
        return f"<div><b>sexton.Pool</b>: {_text(view)}</div>"
    cpus, totals, first = view["cpus"], view["totals"], view["next"]
    parts = [f"<b>sexton.Pool</b>: {cpus['used']:g} of {cpus['total']:g} CPUs in use"]
    if total := view["total"]:
        counts = [_state(state, f"{n:,} {state}") for state, n in view["jobs"].items() if n]
        bar = f'<progress value="{total - view["live"]}" max="{total}"></progress>'
        parts.append(f"{bar} {', '.join(counts)}")
    if first and first["why"]:
        parts.append(_text(f"Job {first['id']} {first['why']}."))
    nodes = [
        [n["name"], n["state"], f"{n['used']['cpus']:g}/{n['total']['cpus']:g}", n["reason"]]
        for n in view["nodes"]
    ]
    held = ("stuck", "running", "housekeeping")
    jobs = [[j["id"], j["state"], j["node"], j["name"]] for name in held for j in view[name]]
    pilots = [[p["id"], p["engine"], p["state"], p["reason"]] for p in view["pilots"]]
    parts += [
        _table(("Node", "State", "CPUs", ""), nodes, totals["nodes"]),
        _table(("Pilot", "Engine", "State", ""), pilots, totals["pilots"]),
        _table(("Job", "State", "Node", "Name"), jobs, sum(totals[name] for name in held)),
    ]
    return "".join(f"<div>{part}</div>" for part in parts if part)
