"""A cleaner removes our temporary folders, or only the files in them."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import cloudpickle
import pytest
from support import cli, procs
from support.holdings import all_is_free, began, gate, kill, let_go
from support.unkillable import needs_root

import sexton

cloudpickle.register_pickle_by_value(sys.modules[__name__])

SIZE = 100_000
USES_SCRATCH = 'touch "$SEXTON_SCRATCH/x"'


def remove_all(temporary):
    for each in Path(temporary).iterdir():
        shutil.rmtree(each, ignore_errors=True)


def age_out(temporary):
    """As tmpwatch does, it leaves the top directories, which have changed lately."""
    subprocess.run(["find", temporary, "-mindepth", "2", "-delete"], check=False)


def parent_of_children():
    print("x" * SIZE)
    os.system(USES_SCRATCH)
    return os.listdir(os.environ["SEXTON_SCRATCH"]), sexton.current_pool().submit(abs, -1).result()


def work_goes_on(pool, clean):
    """Jobs with output run while it cleans, and jobs of every kind come straight after."""
    pool.submit(abs, 0).result(30), pool.command("true").result(30)
    loud = f"head -c {SIZE} /dev/zero"
    command = pool.command(f"{loud}; {gate('a')}; {loud}")
    call = pool.submit(lambda: (os.system(gate("b")), bytes(SIZE))[1])
    began("a", "b")
    clean()
    let_go("a", "b")
    later = [pool.command(USES_SCRATCH) for _ in range(5)]
    assert pool.submit(parent_of_children).result(30) == (["x"], 1)
    assert command.result(30).stdout == bytes(2 * SIZE)
    assert call.result(30) == bytes(SIZE)
    assert {job.wait(30) for job in later} == {"done"}
    all_is_free(pool)


@pytest.mark.parametrize("clean", [remove_all, age_out])
def test_a_service_goes_on(service, temporary, clean):
    controller = service.up()
    with sexton.connect() as pool:
        work_goes_on(pool, lambda: clean(temporary))
    clean(temporary)
    assert service.json("status")["controller"]["pid"] == controller
    service.submit("exec sleep 600")
    cli.sleepers(1)
    clean(temporary)
    service.ok("down")
    procs.until(lambda: not procs.below())


def test_a_private_pool_goes_on(here, temporary):
    with sexton.Pool(2) as pool:
        work_goes_on(pool, lambda: remove_all(temporary))


def test_a_file_system_that_ignores_modes_is_no_sign_of_another_user(pool, temporary):
    [folder] = Path(temporary).iterdir()
    folder.chmod(0o777)
    assert pool.command("true").wait(30) == "done"


def test_a_pilot_goes_on_and_can_still_clean_up_after_its_agent(service, temporary):
    service.up("-j0")
    with sexton.connect() as pool:
        pilot = pool.add_pilot("local", cpus=2)
        work_goes_on(pool, lambda: remove_all(temporary))
        job = pool.command("exec sleep 600")
        cli.sleepers(1)
        kill(pool.nodes()[0]["pid"])
        assert isinstance(job.exception(30), sexton.JobLost)
        assert "its agent was killed" in str(job.exception())
        pilot.wait(30)


def test_down_ends_a_controller_that_is_frozen_and_has_no_socket(service, temporary):
    controller = service.up()
    service.submit("exec sleep 600")
    cli.sleepers(1)
    os.kill(controller, signal.SIGSTOP)
    remove_all(temporary)
    service.ok("down")
    procs.until(lambda: not procs.below())


@needs_root
def test_a_folder_whose_name_another_user_took_is_not_used(service, temporary):
    controller = service.up()
    agent, folders = service.node("here")["pid"], list(Path(temporary).iterdir())
    with sexton.connect() as pool:
        for pid in (controller, agent):
            os.kill(pid, signal.SIGSTOP)
        remove_all(temporary)
        for folder in folders:
            folder.mkdir()
            os.chown(folder, 65534, 65534)
        for pid in (controller, agent):
            os.kill(pid, signal.SIGCONT)
        job = pool.command("true")
        assert "another user has taken" in procs.until(lambda: pool.nodes()[0]["reason"])
        assert not job.done() and not any(any(folder.iterdir()) for folder in folders)
        job.cancel()
    service.ok("down")
    procs.until(lambda: not procs.below())
    remove_all(temporary)


def test_a_folder_is_locked_and_kept_young_but_not_what_jobs_made(tmp_path):
    ours = [tmp_path / "lock", tmp_path / "spool/blobs/1.result"]
    for path in (*ours, theirs := tmp_path / "scratch-1/output"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        os.utime(path, (0, 0))
    check = f"""
from sexton.store.run_directory import RunDirectory
from sexton.wire.loop import Loop
import subprocess
RunDirectory(Loop(), {str(tmp_path)!r}).touch()
assert subprocess.call(["flock", "--nonblock", {str(tmp_path)!r}, "true"])
"""
    subprocess.run([sys.executable, "-c", check], check=True)
    assert all(path.stat().st_mtime for path in ours) and theirs.stat().st_mtime == 0
