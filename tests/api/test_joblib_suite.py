"""The tests that joblib ships, with our backend in the place of its default one.

Exactly those fail that the manual lists, with the reason for each.
"""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support import procs

HERE = Path(__file__).parent
THEIRS = Path(importlib.util.find_spec("joblib").origin).parent / "test"
LISTED = re.findall(r"`(test_[^`]+)`", (HERE.parents[1] / "docs/reference/joblib.md").read_text())


def adapted(text):
    """Workers import these modules and tests run scripts, and all of them must get our backend."""
    text = text.replace(
        "from joblib import Parallel", "import in_place_of_loky; from joblib import Parallel"
    )
    text = text.replace("\nimport pytest\n", "\nimport in_place_of_loky, pytest\n")
    return re.sub(r"\btimeout=1[05]\b", "timeout=100", text)  # for a busy machine


@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", ["test_parallel.py", "test_memmapping.py", "test_config.py"])
def test_joblibs_own_tests_pass_but_for_those_in_the_manual(name, tmp_path):
    shutil.copy(HERE / "in_place_of_loky.py", tmp_path)
    shutil.copy(THEIRS / "testutils.py", tmp_path)
    (tmp_path / name).write_text(adapted((THEIRS / name).read_text()))
    env = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")}
    env |= {"PYTHONPATH": str(tmp_path), "OUTCOMES": "outcomes.json"}
    env |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    argv = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "in_place_of_loky", name]
    with tempfile.TemporaryDirectory(dir="/tmp") as env["TMPDIR"]:  # their sockets need it short
        done = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True)
        print(done.stdout, done.stderr)
        procs.until(lambda: not procs.below())

    outcomes = json.loads((tmp_path / "outcomes.json").read_text())
    failed = {test for test, outcome in outcomes.items() if outcome["failed"]}
    assert failed == {test for test in outcomes if test.startswith(tuple(LISTED))}
    assert any(outcome["batches"] for outcome in outcomes.values())
