"""An engine from another package."""

import clusters
import pytest
from support import cli

SOURCE = """
from sexton.engines import EngineError
from sexton.engines.local import Local

class Mine(Local):
    def submit(self, allocation):
        match allocation.request.arguments:
            case [b"refuse"]:
                raise EngineError("out of credit")
            case [b"bug"]:
                raise KeyError("oops")
        return super().submit(allocation)
"""


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    (info := tmp_path / "site/mine-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[sexton.engines]\nmine = mine:Mine\nlost = no:Such\n")
    (info.parent / "mine.py").write_text(SOURCE)
    monkeypatch.setenv("PYTHONPATH", str(info.parent))


def test_it_runs_jobs():
    done = cli.sexton("run --pilot mine -- echo hello")
    assert (done.returncode, done.stdout) == (0, b"hello\n"), done.stderr


def test_its_errors_fail_only_the_pilot(service):
    service.up("-j0")
    for flags, words in [
        ("mine -- refuse", "out of credit"),
        ("mine -- bug", "KeyError: 'oops'"),
        ("lost", "No module named 'no'"),
    ]:
        number = int(service.ok(f"pilot add {flags}"))
        assert words in clusters.await_pilot(service, number, "failed")["reason"]
