"""The manual's tutorial on Slurm prints what its page shows."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_page_shows_what_its_examples_print(slurm):
    argv = [sys.executable, ROOT / "scripts/run_examples.py", ROOT / "docs/tutorial/cluster.md"]
    done = subprocess.run(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout
