"""A job that is signalled along with its node is never done, in whatever order the signals come."""

import contextlib
import os
import signal
import time

import pytest
from support import cli, procs

import sexton
from sexton.agent import interruptions
from sexton.model.jobs import Options, Outcome
from sexton.model.tasks import Command
from sexton.protocol import agent as ap

# Each exits 0 when its processes get SIGTERM.
SCRIPTS = {
    "trap": "trap 'exit 0' TERM; sleep 600 & wait",
    "child only": "trap : TERM; sleep 600; true",
    "grandchild only": "trap : TERM; sh -c 'trap : TERM; sleep 600; true'; true",
    "leftovers": "(trap '' TERM; exec sleep 601) & trap 'exit 0' TERM; sleep 600 & wait",
}


def terminate(*pids):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)


def keeper_above(pid):
    while "forkserver" not in procs.command(pid):
        pid = procs.parent(pid)
    return pid


def await_delivery(pid):
    """Until it has handled its signals, and sleeps again."""
    procs.until(lambda: b"ShdPnd:\t" + b"0" * 16 in procs._read(pid, "status"))
    procs.until(lambda: procs.state(pid) == "S")


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_command_that_ends_before_its_agent_is_signalled(service, script):
    service.up()
    agent = service.node("here")["pid"]
    job = service.submit(SCRIPTS[script], "--grace 0.1")
    (sleeper,) = cli.sleepers(1)
    keeper = keeper_above(sleeper)
    terminate(keeper)
    await_delivery(keeper)
    terminate(*procs.below(keeper))
    procs.until(lambda: not procs.below(keeper))
    terminate(agent)
    assert service.until(job, "cancelled")["exit_code"] == 0


def test_a_function_that_returns_a_partial_result_runs_again_on_resuming(tmp_path):
    def work(path):
        stopped = []
        signal.signal(signal.SIGTERM, lambda *_: stopped.append(True))
        if path.exists():
            return "whole"
        path.write_text(str(os.getpid()))
        while not stopped:
            time.sleep(0.001)
        path.unlink()
        return "partial"

    path = tmp_path / "pid"
    with sexton.Pool(1, state=tmp_path / "state") as pool:
        job = pool.options(key="work").submit(work, path)
        worker = int(procs.until(lambda: path.exists() and path.read_text()))
        agent, keeper = pool.nodes()[0]["pid"], procs.parent(worker)
        terminate(keeper)
        await_delivery(keeper)
        terminate(worker)
        procs.until(lambda: not path.exists())
        terminate(agent)
        assert job.wait(30) == "cancelled"
    path.touch()
    with sexton.Pool(1, state=tmp_path / "state") as pool:
        assert pool.options(key="work").submit(work, path).result() == "whole"


@pytest.mark.parametrize("order", [1, -1])
def test_a_run_whose_every_process_is_signalled_resumes_its_jobs(tmp_path, order):
    script = f"[ -e {tmp_path}/again ] && echo whole && exit; {SCRIPTS['trap']}"
    line = ("run -j2 --range 1-2 --state", tmp_path / "state", "--", "sh", "-c", script, "sh", "{}")
    with cli.started(*line) as run:
        sleepers = cli.sleepers(2)
        # Between two calls of `kill`, a busy machine may pause this process for any time.
        terminate(*map(keeper_above, sleepers))
        terminate(*[run.pid, *procs.below(run.pid)][::order])
        run.wait(30)
    procs.until(lambda: not procs.below())
    (tmp_path / "again").touch()
    assert cli.sexton(*line).stdout == b"whole\nwhole\n"


def test_the_spool_keeps_the_cancel_for_the_next_controller(service):
    controller = service.up()
    agent = service.node("here")["pid"]
    job = service.submit(SCRIPTS["leftovers"], "--grace 0.1")
    keeper = keeper_above(cli.sleepers(1)[0])
    os.kill(controller, signal.SIGKILL)
    os.kill(agent, signal.SIGSTOP)
    terminate(keeper, *procs.below(keeper))
    procs.until(lambda: not procs.below(keeper))
    terminate(agent)
    os.kill(agent, signal.SIGCONT)
    procs.until(lambda: not procs.alive(agent))
    service.up()
    service.until(job, "cancelled")


def test_a_signal_that_never_reaches_the_agent_leaves_the_outcome_alone(pool):
    assert pool.command("kill -TERM $PPID").wait(30) == "done"


def test_an_external_worker_that_is_stopped_returns_no_partial_result(service, tmp_path):
    def work():
        stopped = []
        signal.signal(signal.SIGTERM, lambda *_: stopped.append(True))
        (tmp_path / "began").touch()
        while not stopped:
            time.sleep(0.001)

    service.up()
    with cli.started("worker") as worker, sexton.connect() as pool:
        procs.until(lambda: any(each["external"] for each in pool.workers()))
        job = pool.submit(work)
        procs.until((tmp_path / "began").exists)
        worker.terminate()
        assert job.wait(30) == "cancelled"
        worker.wait(30)


class Scene:
    """One lane of an agent, on a clock that the test moves."""

    def __init__(self):
        self.now, self.caught, self.timers = 0.0, set(), []
        self.delivered, self.said = [], []
        assign = ap.Assign(1, 1, 1, 1, 0, Command([b"true"]), Options())
        self.interruptions = interruptions.Interruptions(
            self,
            lambda _: assign,
            self.delivered.append,
            self.said.append,
            lambda _: None,
            interruptions.REMOTE,
        )
        self.interruptions.end_on(signal.SIGTERM)
        self.report = self.interruptions.report

    def time(self):
        return self.now

    def on_signal(self, signum, callback):
        pass

    def wake_at(self, when, timer):
        self.timers.append((when, timer))

    def wait(self, seconds):
        end = self.now + seconds
        while self.timers and (first := min(self.timers, key=lambda each: each[0]))[0] <= end:
            self.timers.remove(first)
            self.now = max(self.now, first[0]) + 1e-6
            first[1].wake(first[0])
        self.now = end

    def reasons(self):
        return [each.outcome.reason for each in self.delivered if type(each) is ap.Finished]


def test_a_delayed_end_frees_its_slot_at_once_and_is_not_overtaken():
    scene = Scene()
    reports = [ap.Finished(1, Outcome(wall_s=10)), ap.Started(2), ap.Finished(2, Outcome())]
    for report in reports:
        scene.report(report)
    assert (scene.delivered, scene.said) == ([], [ap.Exited(1), ap.Exited(2)])
    scene.wait(1)
    assert (scene.delivered, scene.reasons()) == (reports, [None, None])


def test_a_very_short_job_is_reported_at_once():
    scene = Scene()
    scene.report(ap.Finished(1, Outcome(wall_s=0.0001)))
    assert (scene.reasons(), scene.said) == ([None], [])


@pytest.mark.parametrize(("keeper_too", "reason"), [(True, "cancel"), (False, None)])
def test_the_job_first_and_then_the_agent(keeper_too, reason):
    """If no keeper is signalled, neither was the job, which had just finished."""
    scene = Scene()
    scene.report(ap.Finished(1, Outcome(wall_s=10, returncode=0)))
    scene.wait(0.1)
    scene.caught.add(signal.SIGTERM)
    if keeper_too:
        scene.interruptions.warn()
    scene.wait(1)
    assert scene.reasons() == [reason]


def test_slurms_sigcont_covers_the_shortest_job_and_the_latest_signal():
    scene = Scene()
    scene.interruptions.expect_slurm()
    scene.caught.add(signal.SIGCONT)
    scene.report(ap.Finished(1, Outcome(wall_s=0.0001, returncode=0)))
    scene.wait(1.5)
    scene.caught.add(signal.SIGTERM)
    scene.wait(1)
    assert scene.reasons() == ["cancel"]


def test_a_job_that_had_finished_before_its_leftovers_were_signalled_stays_done():
    scene = Scene()
    scene.report(ap.Started(1))
    scene.wait(10)
    scene.report(ap.Stopping(1, None))
    scene.wait(1)
    scene.caught.add(signal.SIGTERM)
    scene.interruptions.warn()
    scene.report(ap.Finished(1, Outcome(wall_s=11, returncode=0)))
    assert scene.delivered[1] == ap.Stopping(1, None)
    assert scene.reasons() == [None]
