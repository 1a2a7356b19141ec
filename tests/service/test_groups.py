"""Groups on a service: selecting their jobs, counting them, retrying and forgetting."""

import os
import re
import signal
from pathlib import Path

import pytest
from support import cli, procs, state_dirs
from support.state_dirs import lines, refused

import sexton

GRID = "lr,seed\n0.1,1\n0.1,2\n0.01,1\n0.01,2\n"
FIT = "echo {lr} {seed}; [ {seed} = 1 -o -e mended ] && echo loss=-{lr} >$SEXTON_RESULT"


@pytest.fixture
def fit(service):
    """Jobs 1 and 3 are done, and 2 and 4 have failed."""
    service.up()
    Path("grid.csv").write_text(GRID)
    done = cli.sexton(f"submit --wait --group fit --table grid.csv --shell -- '{FIT}'")
    assert (done.returncode, done.stdout) == (1, b"1\n2\n3\n4\n")
    return service


def listed(service, flags):
    return [job["id"] for job in service.json(f"list {flags}")]


def test_a_group_and_params_select_wherever_ids_do(fit):
    fit.ok("submit --wait --group other --table grid.csv -- true {lr}")
    assert (fit.counts("fit"), fit.counts("other")) == ({"done": 2, "failed": 2}, {"done": 4})
    selections = {
        "--group fit": [1, 2, 3, 4],
        "--where lr=0.1": [1, 2, 5, 6],
        "--group fit --where ' LR = 0.1 ' --where seed=2": [2],
        "--group fit --where lr=0.1 --where lr=0.01 --failed": [2, 4],
        "3-6 --where seed=1": [3, 5],
        "--where lr=0.10": [],
    }
    assert {flags: listed(fit, flags) for flags in selections} == selections
    one = "--group fit --where lr=0.01 --where seed=1"
    job = fit.json(f"show {one}")
    assert (job["group"], job["params"]) == ("fit", {"lr": "0.01", "seed": "1"})
    assert (job["results"], fit.ok(f"logs {one}")) == ({"loss": -0.01}, "0.01 1\n")
    assert {event["job"] for event in fit.events("--group fit --where seed=2")} == {2, 4}
    assert re.search(r"\n3 +done +here +[\d.]+s +fit +lr=0.01 seed=1 ", fit.ok("list"))
    assert [cli.sexton(f"wait --group fit --where seed={n}").returncode for n in "12"] == [0, 1]

    complaints = {
        "wait --group fitt": "there is no group 'fitt'",
        "wait --where rate=0.1": "no param 'rate'; they have lr, seed",
        "kill --where lr=0.10": "no job has lr=0.10; params are compared as text",
        "list --where lr": "must be NAME=VALUE",
        "logs --group fit": "jobs 1, 2, 3 and more, but one is needed",
        **{f"submit --group {name} -- true": "as a job's id" for name in ("7", "1-3")},
    }
    for line, complaint in complaints.items():
        assert complaint in refused(line)


def test_a_retry_replaces_its_inputs_row(fit):
    assert fit.ids("retry --failed 1-4") == [5, 6]
    assert cli.sexton("wait --all").returncode == 1
    Path("mended").touch()
    assert fit.ids("retry --group fit --where lr=0.01 --memory 64M --env A=b") == [7]
    assert fit.ids("retry --failed 1-4") == [8]
    fit.ok("wait --all")
    fit.ok("wait 2")
    assert (fit.ids("retry --failed 1-4"), fit.ids("retry --failed")) == ([], [])

    assert fit.counts("fit") == {"done": 4}
    assert fit.json("status")["jobs"]["failed"] == 0
    rows = [(row["lr"], row["seed"], row["id"], row["loss"]) for row in fit.table()]
    assert rows == [
        ("0.1", "1", "1", "-0.1"),
        ("0.1", "2", "8", "-0.1"),
        ("0.01", "1", "3", "-0.01"),
        ("0.01", "2", "7", "-0.01"),
    ]
    assert listed(fit, "--all --group fit") == list(range(1, 9))
    assert (fit.job(2)["retried_as"], fit.job(7)["needs"]["memory"]) == (5, 64 << 20)
    assert "fills in no placeholders" in refused("retry 1 --stdout {seed}.out")
    assert "fills in no placeholders" in refused("retry 1 --env A={seed}")

    assert fit.json("forget --older-than 1h")["forgotten"] == 0
    assert fit.json("forget 8")["forgotten"] == 3
    assert (fit.counts("fit"), fit.json("audit")) == ({"done": 3}, [])
    fit.ok("forget --older-than 0s")
    assert (fit.json("groups"), fit.json("list")) == ([], [])


def test_a_live_group_shows_its_progress_and_stops_as_one(service):
    service.up()
    service.ok("submit --group naps -- sleep {} ::: 0.1 0.1 600 600 600")
    procs.until(lambda: service.counts("naps") == {"done": 2, "running": 2, "queued": 1})
    service.ok("submit -- sleep 600")
    assert service.json("groups")[0]["time_left"] is not None
    for command in ("groups", "status", "top"):
        assert re.search(r"naps .* 2/5 ", service.ok(command)), command
    assert service.job(3)["elapsed"] > 0
    assert service.json("signal -s CONT --group naps") == [3, 4]
    service.ok("cancel --group naps")
    assert service.counts("naps") == {"done": 2, "cancelled": 3}
    service.until(6, "running")


def test_a_job_climbs_its_ladders_and_each_attempt_can_be_read(service):
    service.up()
    script = "echo attempt $SEXTON_ATTEMPT; [ $SEXTON_ATTEMPT = 3 ] || exec sleep 600"
    service.ok(f"wait {service.submit(script, '--timeout 0.2,0.3,1m')}")
    logs = [service.ok(f"logs 1 --attempt {number}") for number in (1, 2, 3)]
    assert logs == ["attempt 1\n", "attempt 2\n", "attempt 3\n"]
    assert "it has had 3" in refused("logs 1 --attempt 4")
    assert "each step must be more" in refused("submit --memory 8G,2G -- true")

    def fill():
        held = bytearray(b"x") * (150 << 20)
        return len(held) if os.environ["SEXTON_ATTEMPT"] == "2" else signal.pause()

    with sexton.connect() as pool:
        climbs = pool.options(memory=["100M", "400M"]).submit(fill)
        short = pool.options(timeout=[0.1, 0.2]).command("sleep 600")
        fails = pool.options(timeout=[60, 120]).command("false")
        ends = [(job.wait(60), job.reason, job.attempts) for job in (climbs, short, fails)]
    assert ends == [("done", None, 2), ("failed", "timeout", 2), ("failed", "exit", 1)]


def test_a_long_range_is_like_any_other_group_and_outlives_its_controller(service):
    pid = service.up("-j1 --name here")
    job = f"echo $SEED {{#}} >>starts; [ {{}} -lt 3 ] || {{ {cli.wait_for_file('go')}; }}"
    line = f"submit --group many --range 000001-300000 --env SEED={{}} --shell -- '{job}'"
    assert service.ids(line) == list(range(1, 300_001))
    wanted = {"done": 2, "running": 1, "queued": 299_997}
    procs.until(lambda: service.counts("many") == wanted)
    far = service.json("show --where 1=250000")
    assert (far["id"], far["state"], far["params"]) == (250_000, "queued", {"1": "250000"})
    service.ok("cancel 4-200")

    state_dirs.kill(pid)
    assert service.counts("many") == wanted | {"queued": 299_800, "cancelled": 197}
    service.up("")
    Path("go").touch()
    procs.until(lambda: len(lines("starts")) > 5)
    service.ok("drain here")
    assert lines("starts")[:5] == [f"{n:06} {n}" for n in (1, 2, 3, 201, 202)]
    assert service.json("audit") == []
    assert "limit of 10,000,000 jobs" in refused("submit --range 1-9999999 -- true {}")


def test_maps_and_views_are_groups_in_python(service):
    service.up()
    with sexton.connect() as pool:
        assert list(pool.options(group="powers").map(pow, [2, 3], [4, 2])) == [16, 9]
        last = pool.options(group="powers", name="last", key="k").submit(pow, 2, 2)
        assert (last.result(), list(pool.map(abs, [-1]))) == (4, [1])
        assert [job.result() for job in pool.jobs(group="powers")] == [16, 9, 4]
        view = service.job(last.id)
        usage = ("attempts", "wall_time", "cpu_time", "peak_memory")
        for name in ("name", "key", "group", "node", *usage):
            assert getattr(last, name) == getattr(pool.job(last.id), name) == view[name], name
        with pytest.raises(ValueError, match="as a job's id"):
            pool.options(group="12")
    assert service.job(2)["params"] == {"1": "3", "2": "2"}
    assert re.fullmatch(r"powers abs-\w{8}", " ".join(g["name"] for g in service.json("groups")))
