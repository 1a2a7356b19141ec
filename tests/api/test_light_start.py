"""What a plain pool does without, so that it starts soon and stays small."""

import os
import subprocess
import sys

from support import procs, scripts

import sexton
from sexton.contain.directories import remove_tree


def imported_by(source):
    """The modules that any process of a script has imported, those of its pool included."""
    scripts.write("main.py", source)
    env = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = subprocess.run([sys.executable, "main.py"], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return [line.rpartition("|")[2].strip() for line in done.stderr.splitlines()]


def test_the_pickler_is_imported_only_once_a_pool_is_starting(here):
    imported = imported_by("from sexton import Pool")
    assert "sexton.client.pool" in imported
    assert not {"cloudpickle", "sexton.client.connection"} & set(imported)


def test_a_plain_call_imports_nothing_for_other_features(here):
    imported = imported_by("""
        import sexton

        def never_called():
            from concurrent.futures import ProcessPoolExecutor
            return ProcessPoolExecutor(2), ProcessPoolExecutor

        with sexton.Pool(1) as pool:
            assert pool.submit(abs, -1).result() == 1
    """)
    assert {"sexton.mains.private", "sexton.worker.main"} <= set(imported)
    unwanted = """
        json multiprocessing sexton.client.actor sexton.client.map
        sexton.agent.slots.actor sexton.controller.requests.dispatch
    """
    assert not set(unwanted.split()) & set(imported)
    assert imported.count("inspect") == 2  # cloudpickle's, in the client and the fork server


def test_the_command_line_runs_commands_without_a_pickler(here):
    imported = imported_by("""
        import sys
        from sexton.cli.main import main
        sys.argv[1:] = ["run", "true"]
        main()
    """)
    assert "sexton.client.run" in imported
    assert "cloudpickle" not in imported


def test_an_interrupt_of_the_late_imports_leaves_nothing(here, monkeypatch, temporary):
    class Interrupting:
        def __getattr__(self, name):
            raise KeyboardInterrupt

    make, before, interrupted = sexton.Pool, (set(procs.below()), os.listdir(temporary)), False
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "sexton.client.runner", Interrupting())
        try:
            make(1)
        except KeyboardInterrupt:
            interrupted = True
    assert interrupted
    assert (set(procs.below()), os.listdir(temporary)) == before


def test_an_exit_handler_from_before_the_first_pool_may_still_use_it(here):
    stdout = scripts.quietly("""
        import atexit
        from sexton import Pool
        atexit.register(lambda: print(pool.submit(abs, -1).result()))
        pool = Pool(1)
    """)
    assert stdout == "1\n"


def test_removing_a_tree_follows_no_link(here):
    scripts.write("kept/file", "")
    scripts.write("tree/a/b/file", "")
    for link in ("tree/a/link", "link"):
        os.symlink(os.path.abspath("kept"), link)
    os.symlink("nothing", "tree/broken")
    os.mkfifo("tree/pipe")
    for path in ("tree", "link", "missing"):
        remove_tree(path)
    assert not os.path.lexists("tree")
    assert os.listdir("kept") == ["file"]
