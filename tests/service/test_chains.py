"""Jobs that come after jobs whose ids the client does not know yet."""

import os
import signal
from contextlib import closing

import pytest
from support import procs

import sexton


def append(path, number):
    with open(path, "a") as file:
        file.write(f"{number}\n")


@pytest.mark.parametrize("then", [signal.SIGCONT, signal.SIGKILL])
def test_a_chain_is_submitted_while_the_controller_answers_nothing(service, tmp_path, then):
    controller, order = service.up(), tmp_path / "order"
    with closing(sexton.connect()) as pool:
        old = pool.options(key="old").submit(int)
        old.result(30)
        os.kill(controller, signal.SIGSTOP)
        try:
            jobs = [pool.options(key="old").submit(int)]
            for number in range(40):
                view = pool.options(after=[jobs[-1], jobs[0], old], priority=number)
                jobs.append(view.submit(append, order, number))
                pool.submit(int)
            refused = pool.options(after=10**6).submit(int)
            after_refused = pool.options(after=refused).submit(int)
            after_failed = pool.options(after=pool.command("exit 1")).submit(int)
        finally:
            os.kill(controller, then)
        if then == signal.SIGKILL:
            procs.until(lambda: not procs.alive(controller))
            service.up()
        jobs[-1].result(30)
        assert order.read_text().split() == list(map(str, range(40)))
        assert service.job(jobs[9].id)["after"] == [old.id, jobs[8].id]
        with pytest.raises(sexton.JobError, match="after a job that was refused"):
            after_refused.result(30)
        assert (after_failed.wait(30), after_failed.reason) == ("failed", "dependency")


def test_a_long_chain_fails_from_its_broken_link_on(pool):
    jobs = [pool.submit(int)]
    for number in range(1, 3000):
        jobs.append(pool.options(after=jobs[-1]).submit(divmod, 1, number - 2500))
    assert [job.wait(60) for job in jobs] == ["done"] * 2500 + ["failed"] * 500
