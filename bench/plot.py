"""Draws how many times better or worse sexton is than each peer, on a logarithmic axis."""

import math
from html import escape

_ROW, _AXIS, _DECADE, _WIDTH = 20, 540, 130, 900


def draw(rows):
    """Each row is a label, and a factor above 1 if sexton is the better."""
    height = _ROW * len(rows) + 40
    parts = [f'<rect width="{_WIDTH}" height="{height}" fill="#fff"/>']
    for factor, label in ((0.1, "10x worse"), (1, "equal"), (10, "10x better"), (100, "100x")):
        x = _AXIS + _DECADE * math.log10(factor)
        parts.append(f'<path d="M{x} 24V{height - 8}" stroke="#bbb"/>')
        parts.append(f'<text x="{x}" y="16" text-anchor="middle">{label}</text>')
    for number, (label, factor) in enumerate(rows):
        y, length = 30 + number * _ROW, _DECADE * math.log10(factor)
        colour = "#2b6cb0" if factor >= 1 else "#c05621"
        box = f'x="{_AXIS + min(0, length):.0f}" y="{y}" width="{abs(length):.0f}" height="13"'
        words = f"{factor:.1f}x" if factor >= 1 else f"{1 / factor:.1f}x worse"
        parts.append(f'<text x="8" y="{y + 11}">{escape(label)}</text>')
        parts.append(f'<rect {box} fill="{colour}"/>')
        parts.append(f'<text x="{_AXIS + max(0, length) + 5:.0f}" y="{y + 11}">{words}</text>')
    head = f'viewBox="0 0 {_WIDTH} {height}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {head}>', *parts, "</svg>\n"])
