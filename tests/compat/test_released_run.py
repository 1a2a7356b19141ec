"""A run that sexton 0.1.0 began is read as it stands, and then resumed."""

import csv
import runpy
import shutil
from pathlib import Path

from support import cli

SAMPLE = Path(__file__).parents[1] / "samples/run-0.1.0"


def test_it_resumes_and_its_table_is_whole(service, tmp_path):
    shutil.copytree(SAMPLE / "state", service.state)
    service.state.chmod(0o700)  # which git does not keep
    states = [job["state"] for job in service.json("list")]
    assert states == ["done", "failed", "running", "done", "running", "queued"]
    assert (service.ok("logs 4"), service.json("groups")) == ("old 4\n", [])
    assert not list(service.state.glob("*.format-1"))

    job = runpy.run_path(SAMPLE / "make.py")["JOB"]
    line = f"run -k --state {service.state} --results {tmp_path}/out.csv --shell -- '{job}' :::"
    for _ in range(2):
        done = cli.sexton(line, *"123456", cwd="/")
        assert (done.returncode, done.stdout) == (0, b"old 1\nnew 2\nnew 3\nold 4\nnew 5\nnew 6\n")
        table = Path("out.csv").read_text()
        rows = [(row["1"], row["state"]) for row in csv.DictReader(table.splitlines())]
        assert rows == [(value, "done") for value in "123456"]
        (group,) = service.json("groups")
        assert {state: count for state, count in group["jobs"].items() if count} == {"done": 6}
        assert service.ok("list --csv") == table
    assert (service.state / "journal.db.format-1").exists()
    service.ok("wait --all")
