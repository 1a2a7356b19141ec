"""The examples of the tutorials and how-to pages print what the pages show."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = sorted({*DOCS.glob("tutorial/*.md"), *DOCS.glob("how-to/*.md")})
PAGES.remove(DOCS / "tutorial/cluster.md")  # these run with the tests of pilots
PAGES.remove(DOCS / "tutorial/mpi.md")
PAGES.remove(DOCS / "how-to/allocation.md")
PAGES.remove(DOCS / "how-to/engine.md")


def run_examples(page):
    argv = [sys.executable, ROOT / "scripts/run_examples.py", page]
    return subprocess.run(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(DOCS)))
def test_a_page_shows_what_its_examples_print(page):
    done = run_examples(page)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("session", "complaint"),
    [
        ("$ echo 41\n42\n", "- 42\n+ 41"),
        ("$ echo a; echo b >&2\na\n", "+ b"),
        ("$ seq 3\n...\n2\n", "+ 3"),
        ("$ echo a\na\n$ false\n", "exit status 1"),
        ("$ true\n", "no example shows its output"),
    ],
)
def test_a_wrong_example_is_caught(session, complaint, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"```console\n{session}```\n")
    done = run_examples(page)
    assert done.returncode == 1
    assert complaint in done.stdout
