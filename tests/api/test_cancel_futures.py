"""`shutdown(cancel_futures=True)` spares the jobs that found a free worker, however new."""

import pytest
from support import cli, procs

import sexton


@pytest.mark.parametrize("kind", ["calls", "commands", "slow start", "state"])
def test_straight_after_submits(tmp_path, kind):
    gate = tmp_path / "gate"
    settings = {
        "slow start": {"initializer": procs.until, "initargs": [gate.exists]},
        "state": {"state": tmp_path / "state"},
    }
    with sexton.Pool(2, **settings.get(kind, {})) as pool:
        if kind == "commands":
            jobs = [pool.command(cli.wait_for_file(gate)) for _ in range(6)]
        else:
            jobs = [pool.submit(procs.until, gate.exists) for _ in range(6)]
        pool.shutdown(wait=False, cancel_futures=True)
        assert [job.wait(30) for job in jobs[2:]] == ["cancelled"] * 4
        gate.touch()
        assert [job.wait(30) for job in jobs[:2]] == ["done"] * 2
