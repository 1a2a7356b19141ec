"""Puts the page's scripts and the report's data inside the report, so that it loads nothing."""

import base64
import re
from importlib.resources import files

import msgspec

_IMPORT = re.compile(r'(^import |from )"\./([\w./-]+)";$', re.MULTILINE)
_LICENCES = ("vendor/chart.js.LICENSE", "vendor/xterm.js.LICENSE")


def static_text(name: str) -> str:
    return files("sexton.web").joinpath("static", name).read_text("utf-8")


def _modules(name: str, found: dict[str, str]) -> dict[str, str]:
    """As data addresses. Those have no directory, so they import each other by bare names."""
    if name not in found:
        source = static_text(name)
        encoded = base64.b64encode(_IMPORT.sub(r'\1"\2";', source).encode()).decode()
        found[name] = f"data:text/javascript;base64,{encoded}"
        for _, imported in _IMPORT.findall(source):
            _modules(imported, found)
    return found


def elements(data: object, nonce: str) -> str:
    imports = msgspec.json.encode({"imports": _modules("report.js", {})}).decode()
    text = msgspec.json.encode(data).decode().replace("<", "\\u003c")  # which could end the element
    licences = "\n".join(map(static_text, _LICENCES))
    return (
        f"<!-- This file includes Chart.js and xterm.js.\n\n{licences}-->\n"
        f'<script type="application/json" id="data">{text}</script>\n'
        f'<script type="importmap" nonce="{nonce}">{imports}</script>\n'
        f'<script type="module" nonce="{nonce}">import "report.js";</script>'
    )
