"""The disk of the state directory fills, and later has room again."""

import ctypes
import os
import subprocess
from contextlib import suppress

import pytest
from support import cli, procs, state_dirs

import sexton

pytestmark = state_dirs.root_only

CLONE_NEWNS = 0x20000


class Disk:
    def __init__(self, root):
        self.filler = root / "filler"

    def fill(self):
        with open(self.filler, "ab", buffering=0) as file, suppress(OSError):
            file.write(bytes(16 << 20))
        assert os.statvfs(self.filler).f_bavail == 0

    def free(self):
        self.filler.unlink()


@pytest.fixture
def disk(service, tmp_path, monkeypatch):
    """A small tmpfs. The test run moves to a mount namespace, so that no mount outlives it."""
    (root := tmp_path / "disk").mkdir()
    assert ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0
    subprocess.run(["mount", "--make-rslave", "/"], check=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", root], check=True)
    service.state = root / "state"
    monkeypatch.setenv("SEXTON_STATE", str(service.state))
    yield Disk(root)
    service.end()
    subprocess.run(["umount", "--lazy", root], check=True)


def submit_until_refused(pool):
    """Returns the ids that were acknowledged."""
    ids = []
    with suppress(sexton.JobError):
        for _ in range(5000):
            ids.append(pool.options(node="here").submit(len, "x" * 2000).id)
        pytest.fail("nothing was refused")
    return ids


def test_submits_are_refused_kill_works_and_the_service_resumes(service, disk):
    controller = service.up("-j1 --name here")
    service.submit(state_dirs.STUBBORN, "--grace 1h")
    pids = cli.sleepers(2)
    with sexton.connect() as pool:
        disk.fill()
        ids = submit_until_refused(pool)
        assert "full" in service.json("status")["controller"]["trouble"]
        assert "full" in state_dirs.refused("submit -- true")
        service.ok("kill 1")
        assert not any(map(procs.alive, pids))
        disk.free()
    procs.until(lambda: not service.json("status")["controller"]["trouble"])
    service.ok(f"wait {service.submit('true')}")
    assert state_dirs.controller(service.state) == controller
    state_dirs.kill(controller)
    service.up("")
    assert [job["id"] for job in service.json("list --only done")] == [*ids, len(ids) + 2]


def test_kill_works_even_when_the_reserve_is_eaten(service, disk):
    service.up("-j2 --name here")
    service.ok("submit --grace 1h -- sleep {} ::: 600 600")
    pids = cli.sleepers(2)
    service.ok("submit --range 1-1900 -- true {}")
    service.ok("forget --all")  # which cuts the journal's log back, so that it has no room to spare
    (service.state / "journal.db.reserve").unlink()
    disk.fill()
    assert "the kill was sent, but is not recorded yet" in state_dirs.refused("kill --all")
    procs.until(lambda: not any(map(procs.alive, pids)))
    assert "full" in service.json("status")["controller"]["trouble"]
    disk.free()
    procs.until(lambda: service.json("status")["jobs"]["cancelled"] == 1902)
    procs.until(lambda: cli.sexton("submit -- true").returncode == 0)
    service.ok("wait 1903")


def test_forget_makes_room_on_a_disk_that_output_filled(service, disk):
    service.up("-j1 --name here")
    service.ok("submit --range 1-1000 -- true {}")
    service.ok("wait --all")
    service.submit("head -c 30000000 /dev/zero")
    assert cli.sexton("wait --all").returncode == 1
    procs.until(lambda: service.json("status")["controller"]["trouble"])
    assert service.json("forget --all")["forgotten"] == 1001
    procs.until(lambda: not service.json("status")["controller"]["trouble"])
    service.ok(f"wait {service.submit('head -c 3000000 /dev/zero')}")


def test_a_result_that_does_not_fit_fails_its_job_alone(service, disk):
    with sexton.Pool(1, state=service.state) as pool:
        with pytest.raises((sexton.JobError, OSError), match="No space"):
            pool.submit(os.urandom, 30 << 20).result(30)
        with pytest.raises((sexton.JobError, OSError), match="No space"):
            pool.submit(len, bytes(30 << 20)).result(30)
        procs.until(lambda: not pool.submit(abs, 0).exception(30))  # it may have seen the disk full
        assert len(pool.submit(os.urandom, 3 << 20).result(30)) == 3 << 20


def test_a_service_is_restarted_and_taken_down_on_a_full_disk(service, disk):
    controller = service.up("-j1 --name here")
    service.submit(state_dirs.STUBBORN, "--grace 0.1")
    cli.sleepers(2)
    service.submit("true")
    state_dirs.kill(controller)
    disk.fill()
    assert service.json("up")["jobs"]["running"] == 1
    disk.fill()
    service.ok("down --timeout 0")
    assert not procs.running("sleep 600")
    assert not state_dirs.ours()
    disk.free()
    service.up()
    service.ok("wait 2")
    assert service.job(1)["state"] == "cancelled"


def test_a_first_up_on_a_full_disk_says_so_and_spoils_nothing(service, disk):
    disk.fill()
    said = state_dirs.refused("up -j1")
    assert "full" in said or "No space" in said
    disk.free()
    service.up()
    service.ok(f"wait {service.submit('true')}")
