"""Programs that cannot get a fork's answer, and so must be told; and their harmless neighbours."""

from pathlib import Path

import pytest
from support.scripts import quietly, run, write

pytestmark = pytest.mark.usefixtures("here")

SET_UP_ONCE = {
    "'TABLE'": "if not loaded: TABLE.update(a=1); loaded = True",
    "'STATE'": "set_up()",
    "environment": "if not loaded: os.environ['MODELS'] = 'x'; loaded = True",
}
HARMLESS = [
    "loaded = True; TABLE['calls'] = 1",
    "loaded = True; os.environ['MODELS'] = 'x'",
    "loaded = True; TABLE.get('a')",
]
CALLS = """
    import functools, os, types
    loaded, TABLE, STATE = False, {"default": 0}, types.SimpleNamespace(scale=1)
    @functools.cache
    def set_up(): STATE.scale = 10
    def work(_):
        global loaded
        %s
    list(sexton.Pool(1).map(work, range(4)))
"""


@pytest.mark.parametrize("lost", SET_UP_ONCE)
def test_a_set_up_whose_effect_does_not_last_brings_a_warning(lost):
    _, stderr = run(CALLS % SET_UP_ONCE[lost])
    assert lost in stderr and "initializer" in stderr


@pytest.mark.parametrize("statement", HARMLESS)
def test_a_flag_beside_changes_that_every_call_makes_brings_none(statement):
    quietly(CALLS % statement)


def test_a_cleared_cache_and_a_deleted_attribute_reach_the_worker():
    stdout = quietly("""
        import functools, pathlib
        class Model: noise = 0.5
        @functools.cache
        def load(name): return pathlib.Path(name).read_text()
        def work(): return load("data"), getattr(Model, "noise", 0)
        with sexton.Pool(1) as pool:
            pathlib.Path("data").write_text("old")
            print(*pool.submit(work).result())
            pathlib.Path("data").write_text("new")
            print(*pool.submit(work).result())
            load.cache_clear()
            print(*pool.submit(work).result())
            del Model.noise
            print(*pool.submit(work).result())
    """)
    assert stdout.splitlines() == ["old 0.5", "old 0.5", "new 0.5", "new 0"]


def test_a_change_to_a_global_that_workers_import_brings_a_warning():
    _, stderr = run("""
        import threading, types
        model = types.SimpleNamespace(lock=threading.Lock(), scale=1)
        def work(): return model.scale
        def main():
            model.scale = 10
            sexton.Pool(1).submit(work).result()
        if __name__ == "__main__":
            main()
    """)
    assert "the global 'model'" in stderr and "line 7" in stderr


def test_a_top_level_that_removes_files_is_not_run_again_unasked():
    stdout = quietly("""
        import os, shutil, threading
        shutil.rmtree("out", ignore_errors=True)
        lock = threading.Lock()
        def work(): return lock.locked()
        if __name__ == "__main__":
            os.mkdir("out")
            print(sexton.Pool(1).submit(work).exception())
    """)
    assert "would run line 4" in stdout and Path("out").is_dir()


@pytest.mark.parametrize(
    ("arguments", "submitted", "warns"),
    [("", "len, lib.CODECS", False), ("", "work", True), ("initializer=add", "work", False)],
)
def test_configuring_a_library_that_workers_use_brings_a_warning(arguments, submitted, warns):
    write("site-packages/lib.py", "CODECS = []\ndef register_codec(name): CODECS.append(name)")
    _, stderr = run(f"""
        import os, sys
        sys.path.append(os.path.abspath("site-packages"))
        import lib
        lib.register_codec("x")
        def add(): lib.register_codec("x")
        def work(): return lib.CODECS
        sexton.Pool(1, {arguments}).submit({submitted}).result()
    """)
    assert ("the script calls lib.register_codec()" in stderr) == warns


def test_no_joblib_batch_sees_what_another_did_to_a_global():
    stdout = quietly("""
        import joblib, sexton.joblib
        events, steps = [], 0
        def simulate():
            global steps
            events.append(1)
            steps += 1
            return len(events), steps
        parallel = joblib.Parallel(2, backend="sexton", batch_size=1)
        print(set(parallel(joblib.delayed(simulate)() for _ in range(8))))
    """)
    assert stdout == "{(1, 1)}\n"
