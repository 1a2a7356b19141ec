"""Groups that come after others, and the limits of a group."""

from pathlib import Path

import pytest
from support import cli, procs, state_dirs
from support.state_dirs import lines, refused

import sexton

FIT = "--group fit --shell -- '[ {} != b -o -e mended ]' ::: a b c"


def ends(service, group):
    return [job["reason"] or job["state"] for job in service.json(f"list --group {group}")]


@pytest.mark.parametrize("has_ended", [False, True])
def test_retrying_a_failed_row_lets_its_dependants_run(service, has_ended):
    pid = service.up()
    service.ok("drain here")
    service.ok(f"submit {FIT}")
    if has_ended:
        service.ok("undrain here")
        cli.sexton("wait --all")
    service.ok("submit --group plot --after-each fit -- true ::: a b c")
    service.ok("submit --group sum --after plot -- true")
    service.ok("submit --group mail --after-any fit,plot -- true")
    state_dirs.kill(pid)
    service.up("")
    service.ok("undrain here")
    assert cli.sexton("wait --all").returncode == 1
    assert {name: ends(service, name) for name in ("fit", "plot", "sum", "mail")} == {
        "fit": ["done", "exit", "done"],
        "plot": ["done", "dependency", "done"],
        "sum": ["dependency"],
        "mail": ["done"],
    }
    assert service.job(7)["error"] == "it comes after group plot, where 1 job was not done"

    Path("mended").touch()
    done = cli.sexton("retry --group fit --failed")
    assert (done.stdout, b"also retried 2 jobs" in done.stderr) == (b"9\n", True)
    service.ok("wait --all")
    assert [job["id"] for job in service.json("list --only done")] == [1, 9, 3, 4, 10, 6, 11, 8]
    assert service.json("audit") == []


def test_each_job_waits_only_for_its_partner(service):
    service.up()
    service.ok(f"submit --group fit --shell -- '{cli.wait_for_file('{}')}' ::: a b")
    service.ok("submit --group plot --after-each fit -- true ::: a b")
    service.ok("submit --group sum --after fit -- true")
    service.ok("submit --group fit -- sleep 600")  # too late to be waited for
    Path("b").touch()
    service.ok("kill 6")
    service.ok("wait 4")
    assert (ends(service, "plot"), ends(service, "sum")) == (["waiting", "done"], ["waiting"])
    assert "group fit" in service.job(5)["why"]
    Path("a").touch()
    service.ok("wait 3 5")


def test_stages_that_cannot_work_are_refused_whole(service):
    service.up()
    service.ok("drain here")
    service.ok(f"submit {FIT}")
    assert "has 3, but there are 2 inputs" in refused("submit --after-each fit -- true ::: a b")
    piped = refused("submit --after-each fit -- true {}", input=b"a\nb\nc\nd\n")
    assert "has 3, but there are 4 inputs" in piped
    assert "there is no group 'fitt'" in refused("submit --after fitt -- true ::: a b")
    assert len(service.json("list")) == 3

    # Job 6 waits for the group, and a job with job 4's key would take over its position there.
    service.ok("submit --group first --key k -- true")
    service.ok("submit --group first -- true")
    service.ok("submit --after first -- true")
    service.ok("cancel 4")
    assert "would wait for itself" in refused("submit --group first --key k --after 6 -- true")


def test_max_running_holds_back_only_its_own_group(service):
    service.up("-j4")
    job = f"echo {{}} >>starts; {cli.wait_for_file('go{}')}"
    service.ok(f"submit --group few --max-running 2 --range 1-5 --shell -- '{job}'")
    service.ok("submit --wait -- true ::: a b c")
    procs.until(lambda: service.counts("few") == {"running": 2, "queued": 3})
    assert "may run only 2 at once" in service.job(3)["why"]
    Path("go1").touch()
    procs.until(lambda: service.counts("few") == {"done": 1, "running": 2, "queued": 2})
    procs.until(lambda: sorted(lines("starts")) == ["1", "2", "3"])


@pytest.mark.parametrize("last", [20, 2000])
def test_max_fails_cancels_the_rest_and_a_retry_takes_them_up(service, last):
    service.up()
    job = "[ {} -gt 3 -o -e mended ]"
    line = f"submit --wait --group sim --max-running 1 --max-fails 2 --range 1-{last} --shell --"
    assert cli.sexton(line, job).returncode == 1
    assert service.counts("sim") == {"failed": 2, "cancelled": last - 2}
    Path("mended").touch()
    assert len(service.ids("retry 1-10")) == 10
    service.ok("wait 1-10")
    assert service.counts("sim") == {"done": 10, "cancelled": last - 10}


def test_stages_in_python():
    with sexton.Pool(2) as pool:
        first = pool.options(group="first").map(int, "1x", return_exceptions=True)
        second = pool.options(after_each="first").map(abs, [-1, -2], return_exceptions=True)
        anyhow = pool.options(after_any="first").submit(abs, -3)
        whole = pool.options(after="first").submit(abs, -4)
        with pytest.raises(ValueError, match="has 2, but there are 3 inputs"):
            pool.options(after_each="first").map(abs, iter([1, 2, 3]))
        assert [type(each) for each in (*first, *second)] == [int, ValueError, int, sexton.JobError]
        assert (anyhow.result(), whole.wait(), whole.reason) == (3, "failed", "dependency")
