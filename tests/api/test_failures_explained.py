"""A failure says where it happened, and what a job printed or logged reaches its client."""

import ctypes
import signal
import time
from pathlib import Path

import pytest
from support import procs, scripts
from support.scripts import quietly, run

import sexton

pytestmark = pytest.mark.usefixtures("here")

POOLS = {
    "private": "pool = sexton.Pool(1)",
    "pilot": "pool = sexton.Pool(0); pool.add_pilot('local', cpus=1)",
    "service": "pool = sexton.connect()",
}


@pytest.fixture(params=POOLS)
def opening(request):
    if request.param == "service":
        request.getfixturevalue("service").up("-j1")
    return POOLS[request.param]


def sleep_for_long():
    time.sleep(600)


def hold_the_gil():
    signal.signal(signal.SIGTERM, lambda *_: None)
    sum(range(10**15))


def read_null():
    ctypes.string_at(0)


@pytest.mark.parametrize(
    ("function", "kind", "line"),
    [
        (sleep_for_long, sexton.JobTimeout, "time.sleep(600)"),
        (hold_the_gil, sexton.JobTimeout, "sum(range(10**15))"),
        (read_null, sexton.JobCrashed, "ctypes.string_at(0)"),
    ],
)
def test_a_timeout_or_a_crash_shows_the_stack(function, kind, line):
    with sexton.Pool(1) as pool:
        pool.submit(id, function).result()  # its module is imported before the clock starts
        error = pool.options(timeout=1, grace=0.5).submit(function).exception()
    assert type(error) is kind and ", in " in str(error)
    assert f"in {function.__name__}\n    {line}" in str(error.__cause__)
    assert "worker/main.py" not in str(error.__cause__)


def test_a_call_that_times_out_reports_its_own_time_and_its_stack_is_kept(service):
    service.up("-j1")
    with sexton.connect() as pool:
        pool.submit(time.sleep, 1).result()
        began = time.monotonic()
        job = pool.options(timeout=0.3).submit(lambda: time.sleep(600))
        job.wait()
        took = time.monotonic() - began
    view = service.job(job.id)
    assert view["wall_time"] <= took and "<lambda>" in view["traceback"]


def test_an_exception_that_cannot_be_rebuilt_is_quoted(pool):
    class Picky(Exception):
        def __init__(self, one, two):
            super().__init__(f"{one}\nand {two}")

    def throw():
        raise Picky("this", "that")

    assert "Picky: this and that" in str(pool.submit(throw).exception())


def test_a_breakpoint_points_to_the_inline_pool(pool):
    assert "inline=True" in str(pool.submit(lambda: breakpoint()).exception())
    quiet = pool.options(env={"PYTHONBREAKPOINT": "0"})
    assert quiet.submit(lambda: breakpoint()).result() is None


def test_what_a_job_printed_survives_its_crash_or_kill(opening):
    stdout = quietly(f"""
        import ctypes, os, time
        def crash():
            ctypes.CDLL(None).puts(b"native")
            print("line"); print("half a line", end=" ")
            ctypes.string_at(0)
        def hang():
            print("hanging", end=""); open("began", "w").close(); sum(range(10**15))
        {opening}
        pool.submit(crash).wait()
        job = pool.submit(hang)
        while not os.path.exists("began"): time.sleep(0.01)
        job.kill(), job.wait()
    """)
    assert stdout == "native\nline\nhalf a line hanging"


def test_output_comes_from_a_pilot_as_it_is_printed_and_once():
    source = f"""
        import os, time
        def train():
            print("épo", os.environ["SEXTON_ATTEMPT"])
            while not os.path.exists("go"): time.sleep(0.01)
            print("end")
            assert os.environ["SEXTON_ATTEMPT"] == "2"
        {POOLS["pilot"]}
        pool.options(retries=1).submit(train).result()
        list(pool.map(print, range(300)))
    """
    with scripts.start(source) as client:
        assert client.stdout.readline() == "épo 1\n"
        Path("go").touch()
        assert client.stdout.read().split() == ["end", "épo", "2", "end", *map(str, range(300))]


def test_records_reach_the_clients_handlers_once_from_anywhere(opening):
    _, stderr = run(f"""
        import logging, os
        handlers = [logging.FileHandler("run.log"), logging.StreamHandler()]
        logging.basicConfig(level=logging.INFO, format="%(name)s %(message)s", handlers=handlers)
        def crash():
            logging.getLogger("app").debug("unwanted")
            logging.getLogger("app").info("item %d", 7)
            os._exit(1)
        {opening}
        pool.submit(crash).wait()
        assert open("run.log").read() == "app item 7\\n"
    """)
    assert stderr == "app item 7\n"


def test_an_initializer_and_a_finalizer_log_too():
    assert quietly("""
        import logging, sys
        logging.basicConfig(level=logging.INFO, format="%(message)s", stream=sys.stdout)
        def down(): logging.info("down")
        with sexton.Pool(1, initializer=logging.info, initargs=["up"], finalizer=down) as pool:
            pool.submit(logging.info, "call").result()
    """).split() == ["up", "call", "down"]


def test_a_service_keeps_the_records_of_a_client_that_has_left(service):
    service.up("-j1")
    blocker = service.submit("sleep 600")
    quietly("""
        import logging
        logging.basicConfig(level=logging.INFO, format="[{message}]", style="{")
        sexton.connect().submit(logging.info, "kept")
    """)
    service.ok(f"kill {blocker}"), service.ok("wait 2")
    with scripts.start("from sexton.cli.main import main; main()", "logs", "2") as logs:
        assert logs.communicate()[1] == "[kept]\n"


def test_shared_memory_outlives_its_worker_but_not_its_client():
    stdout, _ = run("""
        from multiprocessing.shared_memory import SharedMemory
        with sexton.Pool(1, max_tasks_per_child=1) as pool:
            name = pool.submit(lambda: SharedMemory(create=True, size=8).name).result()
            assert pool.submit(lambda: SharedMemory(name).size).result() == 8
        print(name)
    """)
    procs.until(lambda: not Path("/dev/shm", stdout.strip()).exists())


def test_a_thread_that_outlasts_its_workers_grace_is_named():
    _, stderr = run("""
        import threading
        def leave(): threading.Thread(target=threading.Event().wait, name="uploader").start()
        with sexton.Pool(1) as pool:
            pool.submit(leave).result()
    """)
    assert "still waits for the thread uploader" in stderr
