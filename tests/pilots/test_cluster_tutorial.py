"""The manual's pages that need Slurm print what they show."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


PAGES = ["tutorial/cluster", "tutorial/mpi", "how-to/allocation", "how-to/engine"]


@pytest.mark.parametrize("page", PAGES)
def test_the_page_shows_what_its_examples_print(page, slurm, interface):
    argv = [sys.executable, ROOT / "scripts/run_examples.py", ROOT / f"docs/{page}.md"]
    done = subprocess.run(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout
