"""Code and settings that change while a pool lives."""

import os
import subprocess
import sys

import pytest
from support.scripts import quietly, run, write

import sexton

pytestmark = pytest.mark.usefixtures("here")

EDIT = """
import importlib, os, pathlib
def edit(path, text):
    pathlib.Path(path).write_text(text)
"""


@pytest.fixture(autouse=True)
def modules(here):
    write("editor.py", EDIT)
    write("rules.py", "def rate(): return 1\n")
    write("model.py", "import rules\ndef run(): return rules.rate()\n")


@pytest.mark.parametrize(
    "pool", ["Pool(1)", "Pool(1, preload=['rules'])", "Pool(0); pool.add_pilot('local', cpus=1)"]
)
def test_calls_after_a_reload_run_the_new_code_and_earlier_ones_the_old(pool):
    quietly(f"""
        import importlib, os, time, model, rules
        from editor import edit
        def hold():
            while not os.path.exists("go"): time.sleep(0.01)
        pool = sexton.{pool}
        assert pool.submit(model.run).result() == 1
        pool.submit(hold)
        earlier = pool.submit(model.run)
        edit("rules.py", "def rate(): return 1000")
        importlib.reload(rules)
        later = [pool.submit(model.run), pool.submit(rules.rate)]
        edit("go", "")
        assert [job.result() for job in (earlier, *later)] == [1, 1000, 1000]
    """)


def test_an_edit_alone_changes_no_worker_until_they_are_restarted():
    quietly("""
        import model
        from editor import edit
        with sexton.Pool(1, max_tasks_per_child=1) as pool:
            assert pool.submit(model.run).result() == 1
            edit("rules.py", "def rate(): return 1000")
            assert pool.submit(model.run).result() == 1
            import warnings; warnings.simplefilter("ignore")
            pool.restart_workers()
            assert pool.submit(model.run).result() == 1000
    """)


def test_an_edit_between_the_import_and_the_pool_is_reported():
    _, stderr = run("""
        import rules
        from editor import edit
        edit("rules.py", "def rate(): return 1000")
        sexton.Pool(1).shutdown()
    """)
    assert "rules.py was edited after it was imported" in stderr


def test_workers_that_import_different_versions_of_a_module_are_reported():
    stdout, stderr = run("""
        from editor import edit
        def rate():
            import rules
            return rules.rate()
        with sexton.Pool(1, max_tasks_per_child=1) as pool:
            print(pool.submit(rate).result())
            edit("rules.py", "def rate(): return 1000")
            print(pool.submit(rate).result())
    """)
    assert stdout == "1\n1000\n" and "different versions" in stderr and "rules.py" in stderr


def test_a_queued_job_runs_the_code_of_its_submit_and_a_retry_the_mended_file(service):
    service.up("-j1")
    blocker = service.submit("sleep 600")
    write("rules.py", "def rate(): return 1 / 0\n")
    quietly("import rules; sexton.connect().submit(rules.rate)")
    write("rules.py", "def rate(): return 'mended'\n")
    service.ok(f"kill {blocker}")
    assert "1 / 0" in service.until(2, "failed")["traceback"]
    service.ok("retry 2")
    with sexton.connect() as pool:
        assert pool.job(3).result() == "mended"


def test_restart_workers_lets_a_running_call_end_and_replaces_every_worker():
    quietly("""
        import os, time
        def hold():
            open("began", "w").close()
            while not os.path.exists("go"): time.sleep(0.01)
            return os.getpid()
        with sexton.Pool(1, finalizer=lambda: open("ended", "w").close()) as pool:
            running, queued = pool.submit(hold), pool.submit(os.getpid)
            while not os.path.exists("began"): time.sleep(0.01)
            pool.restart_workers()
            pool.nodes()
            open("go", "w").close()
            assert running.result() != queued.result() and os.path.exists("ended")
            assert not os.path.exists(f"/proc/{running.result()}")
    """)


def test_each_call_gets_the_settings_of_its_submit_in_one_worker():
    write("conf.py", "LEVEL = 0\nTABLE = {}\n")
    quietly("""
        import conf, decimal, logging, os, sys, numpy
        def look():
            return (
                conf.LEVEL, dict(conf.TABLE), decimal.getcontext().prec, sys.getrecursionlimit(),
                logging.getLogger("app").level, numpy.geterr()["divide"],
            )
        with sexton.Pool(1) as pool:
            jobs, wanted = [], []
            for n in range(1, 40):
                conf.LEVEL, conf.TABLE[n], decimal.getcontext().prec = n // 2, n, n // 3 + 1
                sys.setrecursionlimit(2000 + n // 5)
                logging.getLogger("app").setLevel(n // 7)
                with numpy.errstate(divide="raise" if n % 4 else "ignore"):
                    wanted.append(look())
                    jobs.append(pool.submit(lambda: (look(), os.getpid())))
            assert [job.result()[0] for job in jobs] == wanted
            assert len({job.result()[1] for job in jobs}) == 1
    """)


def test_what_an_import_computes_stays_the_workers_own():
    write("conf.py", "import os\nPID, LEVEL = os.getpid(), 0\n")
    quietly("""
        import conf, os
        conf.LEVEL = 1
        with sexton.Pool(1) as pool:
            assert pool.submit(lambda: (conf.LEVEL, conf.PID == os.getpid())).result() == (1, True)
    """)


@pytest.mark.parametrize(
    ("lines", "twice"),
    [("import conf, user; conf.N = 5", 2), ("import conf\nconf.N = 5\nimport user", 10)],
)
def test_a_module_that_reads_another_as_it_is_imported_sees_what_it_saw_in_the_client(lines, twice):
    write("conf.py", "N = 1\n")
    write("user.py", "import conf\nTWICE = 2 * conf.N\n")
    call = "sexton.Pool(1).submit(lambda: (conf.N, user.TWICE)).result()"
    assert quietly(f"{lines}\nprint({call})") == f"(5, {twice})\n"


def test_an_assignment_that_cannot_travel_is_reported():
    write("conf.py", "hook = None\n")
    _, stderr = run("import conf, threading\nconf.hook = threading.Lock()\nsexton.Pool(1)")
    assert "conf.hook cannot reach the workers" in stderr


def test_a_call_runs_in_the_new_directory_of_an_old_name():
    quietly("""
        import os
        with sexton.Pool(1) as pool:
            for name in ("old", "new"):
                os.makedirs(f"run/{name}"), os.chdir("run")
                assert pool.submit(os.listdir).result() == [name]
                os.chdir(".."), os.rename("run", name)
    """)


def test_ipython_cells_and_autoreload():
    cells = [
        "%load_ext autoreload",
        "%autoreload 2",
        "import os, sexton, rules, model; pool = sexton.Pool(1)",
        "def share(n):\n    return 100 // n",
        "assert '100 // n' in str(pool.submit(share, 0).exception().__cause__)",
        "assert pool.submit(model.run).result() == 1",
        "open('rules.py', 'w').write('def rate(): return 1000'); os.utime('rules.py', (4e9, 4e9))",
        "assert pool.submit(model.run).result() == rules.rate() == 1000",
        "rules.LEVEL = 3",
        "assert pool.submit(lambda: rules.LEVEL).result() == 3",
    ]
    driver = f"""
import sys
from IPython import InteractiveShell
shell = InteractiveShell.instance()
sys.exit(not all(shell.run_cell(cell, store_history=True).success for cell in {cells!r}))
"""
    env = os.environ | {"IPYTHONDIR": os.getcwd()}
    done = subprocess.run([sys.executable, "-c", driver], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


SOURCES_IN_A_FILE = """
    import gc, time, large
    pool = sexton.Pool(1, preload=["slow"])
"""


def write_large_and_slow_modules():
    """The sources are too large to travel in a message, and workers start a second late."""
    write("large.py", f"TEXT = {os.urandom(400_000).hex()!r}")
    write("slow.py", "import time; time.sleep(1)")
    write("later.py", "def answer(): return 42")


def test_an_import_does_not_take_the_sources_from_a_worker_that_was_started_ahead():
    write_large_and_slow_modules()
    quietly(f"""{SOURCES_IN_A_FILE}
    import later
    assert pool.submit(later.answer).result() == 42
    assert [worker["id"] for worker in pool.workers()] == [1]
    """)


def test_a_job_does_not_fail_for_the_lost_sources_of_one_that_was_withdrawn():
    write_large_and_slow_modules()
    quietly(f"""{SOURCES_IN_A_FILE}
    import contextlib, pathlib
    pathlib.Path("earlier.py").touch()
    import earlier
    view = pool.options(env={{"OWN": "worker"}})
    with contextlib.suppress(TimeoutError):
        next(view.map(int, [0], timeout=0.3))
    time.sleep(0.2)
    import later
    job = view.submit(later.answer)
    gc.collect()
    assert job.result() == 42
    """)
