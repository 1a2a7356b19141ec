"""Draws a timeline as SVG, for the live page and the report alike.

Widths are percentages, so that a drawing fits any window with no script. All that a user wrote
passes through `text`.
"""

import html
import math
import time
from collections.abc import Iterator

from sexton.model.units import printable
from sexton.web.timeline import MAX_IDS, MAX_LANES, Band, Timeline, merged

KINDS = ("running", "failed", "stopping", "stuck", "housekeeping", "hook", "held")
_WORDS = {"hook": "a hook failed"}
_LABELLED_GAP = 0.08  # of the whole width
_FEWEST_BANDS = 20  # that a lane may have
_MAX_BANDS = 1200
_HEAD = 22  # the room for a node's name, and for the axis
_PERCENT_A_LETTER = 0.65
_MARK, _MARK_PERCENT = '<rect class="failed mark"', 0.6  # so that no failure is too thin to see
_STEPS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200, 86400)


def text(value: object, longest: int = 100_000) -> str:
    """For between tags, and never for an attribute."""
    shown = printable(str(value))
    return html.escape(shown if len(shown) <= longest else f"{shown[: longest - 1]}…", quote=False)


def duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def axis(start: float, end: float, height: int) -> str:
    """Rules at round times of day, with their labels below `height`."""
    least = (end - start) / 8
    fine = (each * 10.0**power for power in (-3, -2, -1) for each in (1, 2, 5))
    step = next((s for s in (*fine, *_STEPS_S) if s >= least), math.ceil(least / 86400) * 86400)
    form = "%H:%M:%S" if step < 60 else "%H:%M" if step < 21600 else "%b %d %H:%M"
    zone = time.localtime(start).tm_gmtoff
    parts = []
    for number in range(math.ceil((start + zone) / step), math.floor((end + zone) / step) + 1):
        seconds, millis = divmod(round((number * step - zone) * 1000), 1000)
        x = 100 * (number * step - zone - start) / (end - start)
        label = time.strftime(form, time.localtime(seconds)) + f".{millis:03}" * (step < 1)
        anchor = "start" if x < 4 else "end" if x > 96 else "middle"
        parts.append(
            f'<line class="rule" x1="{x:.2f}%" x2="{x:.2f}%" y1="{_HEAD - 4}" y2="{height + 4}"/>'
            f'<text class="tick" x="{x:.2f}%" y="{height + 17}" text-anchor="{anchor}">'
            f"{label}</text>"
        )
    return "".join(parts)


def draw(timeline: Timeline, most_bands: int, span_s: float | None = None, now: float = 0) -> str:
    """With a legend, and a note on what it leaves out. A span reaches back from `now`."""
    if timeline.start is None:
        return '<p class="quiet">No job has run yet.</p>'
    end = max(timeline.end, timeline.start + 0.01, now if span_s else 0)
    start = max(timeline.start, end - span_s) if span_s else timeline.start
    nodes = list(timeline.lanes(start))
    if span_s and not nodes:
        idle = duration(end - timeline.end)
        return f'<p class="quiet">No job ran in that time. The last ended {idle} ago.</p>'
    total = sum(len(lanes) for _, lanes in nodes)
    shown = min(total, MAX_LANES)
    pitch = 24 if shown <= 16 else 12 if shown <= 64 else 6
    quota = min(_MAX_BANDS, max(_FEWEST_BANDS, most_bands // max(shown, 1)))
    parts: list[str] = []
    tracks, y, room = [], 0, shown
    for name, lanes in nodes:
        if room > 0:
            tracks.append(f'<text class="node" x="0" y="{y + 15}">{text(name)}</text>')
            y += _HEAD
        for lane in lanes[: max(room, 0)]:
            tracks.append(f'<rect class="lane" y="{y}" width="100%" height="{pitch - 2}"/>')
            for band in merged(lane, quota):
                parts += _band(band, start, end, y, pitch - 2)
            y += pitch
        room -= len(lanes)
    parts.sort(key=lambda part: _MARK in part)  # on top
    for first, last in timeline.gaps + [(timeline.end, end)] * (not timeline.grants):
        if (last - max(first, start)) / (end - start) >= _LABELLED_GAP:
            x = 100 * ((max(first, start) + last) / 2 - start) / (end - start)
            parts.append(
                f'<text class="gap" x="{x:.2f}%" y="{(_HEAD + y) / 2 + 4}" text-anchor="middle">'
                f"idle {duration(last - first)}</text>"
            )
    notes = [
        f"The first {shown} of {total:,} slots." * (shown < total),
        "Earlier jobs are in the report." * (timeline.is_partial and start == timeline.start),
    ]
    legend = "".join(f'<li><span class="key {k}"></span>{_WORDS.get(k, k)}</li>' for k in KINDS)
    return (
        f'<svg class="chart" width="100%" height="{y + _HEAD}" role="group" aria-label="What each '
        f'slot did in {duration(end - start)}">{"".join(tracks)}{axis(start, end, y)}'
        f'{"".join(parts)}</svg><ul class="legend">{legend}'
        f'<li class="quiet">{" ".join(filter(None, notes))}</li></ul>'
    )


def _link(ids: tuple[int, ...], shape: str) -> str:
    """The keyboard reaches the same jobs through the table, and is spared thousands of stops."""
    if len(ids) > MAX_IDS:
        address = f"jobs?ids={ids[0]}-{ids[-1]}"
    else:
        address = f"job/{ids[0]}" if len(ids) == 1 else f"jobs?ids={','.join(map(str, ids))}"
    return f'<a href="#{address}" tabindex="-1">{shape}</a>'


def _band(band: Band, start: float, end: float, y: int, height: int) -> Iterator[str]:
    length_s = band.end - band.start
    x = min(99.9, 100 * max(0, band.start - start) / (end - start))
    width = max(0.1, 100 * (band.end - max(start, band.start)) / (end - start))
    # Shape tells them apart too, for those who cannot go by colour.
    inset = height // 4 if band.kind in ("housekeeping", "held") else 0
    box = f'x="{x:.2f}%" width="{width:.2f}%" y="{y + inset}" height="{height - 2 * inset}"'
    if band.failures and (band.job is None or width < _MARK_PERCENT):
        across = f'x="{x:.2f}%" width="{max(width, _MARK_PERCENT):.2f}%"'
        mark = f'{_MARK} {across} y="{y}" height="{max(2, height // 3)}">'
        ids = band.failed_ids or (band.job or 0,)
        title = f"job {ids[0]} failed" if len(ids) == 1 else f"{band.failures:,} failures"
        yield _link(ids, f"{mark}<title>{title}</title></rect>")
    if band.job is None:
        share = max(0.35, band.busy_s / length_s) if length_s > 0 else 1
        failures = f", {band.failures:,} failed" * bool(band.failures)
        yield _link(
            band.ids,
            f'<rect class="{band.kind}" {box} fill-opacity="{min(share, 1):.2f}"><title>'
            f"{band.jobs:,} jobs{failures}, {duration(length_s)}</title></rect>",
        )
        return
    yield _link(
        (band.job,),
        f'<rect class="{band.kind}{" apart" * (width > 0.4)}" {box} data-job="{band.job}"><title>'
        f"job {band.job} {text(band.name, 80)}\n{_WORDS.get(band.kind, band.kind)}, "
        f"{duration(length_s)}</title></rect>",
    )
    letters = min(60, int(width / _PERCENT_A_LETTER) - 1)
    is_named = band.jobs or band.kind == "stuck"  # which may last until its run is out of sight
    if is_named and height > 16 and letters >= len(str(band.job)):
        label = text(f"{band.job} {band.name}", letters) if letters > 8 else band.job
        yield f'<svg {box}><text class="label" x="5" y="15">{label}</text></svg>'
