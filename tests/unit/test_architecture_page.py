"""The pages for contributors agree with the code."""

import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_state_diagram_is_that_of_the_table():
    script = runpy.run_path(str(ROOT / "scripts/state_diagram.py"))
    page = script["PAGE"].read_text("utf-8")
    assert page == script["redrawn"](page), "run scripts/state_diagram.py"


def test_the_files_that_they_name_exist():
    for page in ("docs/architecture.md", "CONTRIBUTING.md"):
        names = re.findall(r"`([\w/]+/\w+\.(?:py|md))`", (ROOT / page).read_text("utf-8"))
        assert names
        for name in names:
            assert (ROOT / name).exists() or (ROOT / "src/sexton" / name).exists(), (page, name)
