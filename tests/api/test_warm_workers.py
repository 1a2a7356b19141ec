"""A view's own initializer, and workers that keep their devices between calls."""

import os
import signal
import sys
import time
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import pytest
from support import cli, procs, state_dirs
from support.state_dirs import lines

import sexton
from sexton.agent import environment
from sexton.contain import capacity


def load(name):
    sys.model = name
    state_dirs.note("log", f"load {name} {os.environ['CUDA_VISIBLE_DEVICES']}")


def infer(seconds=0.0):
    time.sleep(seconds)
    return sys.model, os.getpid()


def warm(pool, name="a", **more):
    given = {"gpus": 1, "initializer": load, "initargs": [name], "keep_warm": True}
    return pool.options(**given | more)


@pytest.mark.parametrize("inline", [False, True])
def test_a_view_has_its_own_hooks_and_breaks_alone(here, inline, monkeypatch):
    monkeypatch.setattr(sys, "model", None, raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with sexton.Pool(2, initializer=load, initargs=["pool"], inline=inline) as pool:
        assert pool.submit(infer).result()[0] == "pool"
        view = pool.options(initializer=load, initargs=["view"], finalizer=Path("ended").touch)
        assert view.options(name="chained").submit(infer).result()[0] == "view"
        bad = pool.options(initializer=lambda: 1 / 0)
        with pytest.raises(BrokenProcessPool):
            for job in [bad.submit(int) for _ in range(20)]:
                assert "ZeroDivisionError" in repr(job.exception().__cause__)
            bad.submit(int)
        assert view.submit(abs, -1).result() == pool.submit(abs, -1).result() == 1
    assert Path("ended").exists()


def test_a_model_is_loaded_once_for_each_device(containment, here):
    with sexton.Pool(2, gpus=2) as pool:
        pids = {pid for _, pid in warm(pool).map(infer, [0.05] * 8 + [0] * 300)}
        assert isinstance(warm(pool).submit(int, "x").exception(), ValueError)
        pids |= {warm(pool).submit(infer).result()[1] for _ in range(5)}
        assert len(pids) <= 2 and sorted(lines("log")) == ["load a 0", "load a 1"]
        free = procs.until(lambda: (free := pool.nodes()[0]["free"])["cpus"] == 2 and free)
        assert (free["gpus"], pool.audit()) == (0, [])
        assert pool.options(cpus=2).submit(abs, -1).result() == 1
        assert warm(pool).submit(infer).result()[1] in pids


def test_it_is_gone_before_its_device_goes_to_another_job(here):
    def stubborn(name):
        load(name)
        os.system("(trap '' TERM; setsid sleep 600 &)")

    hook = "echo {} $CUDA_VISIBLE_DEVICES >>log"
    hooks = {"prolog": hook.format("prolog"), "housekeeping": hook.format("housekeeping")}
    with sexton.Pool(2, gpus=1, **hooks) as pool:
        view = warm(pool, initializer=stubborn, finalizer=lambda: state_dirs.note("log", "end"))
        (pid,) = {pid for _, pid in view.map(infer, [0] * 5)}
        pids = [pid, *cli.sleepers(1)]
        alive = pool.options(gpus=1).submit(lambda: [os.path.exists(f"/proc/{n}") for n in pids])
        assert alive.result() == [False, False]
    ours = ["prolog 0", "load a 0", "end", "housekeeping 0"]
    assert lines("log") == [*ours, "prolog 0", "housekeeping 0"]


def test_it_does_not_yield_to_each_passing_job_and_starves_none(here):
    with sexton.Pool(2, gpus=1) as pool:
        views = [warm(pool, name) for name in "ab"]
        jobs = [view.submit(infer, 0.01) for _ in range(20) for view in views]
        assert [job.result()[0] for job in jobs] == ["a", "b"] * 20
        assert len(lines("log")) <= 4
        passing = pool.options(gpus=1).submit(int)
        while not passing.done():
            views[1].submit(infer).result()


def test_a_crash_or_a_cancel_costs_one_call(here):
    with sexton.Pool(2, gpus=1) as pool:
        view = warm(pool)
        first = view.submit(infer).result()[1]
        jobs = [view.submit(os._exit, 1), *(view.submit(infer) for _ in range(5))]
        assert isinstance(jobs.pop(0).exception(), sexton.JobCrashed)
        (second,) = {job.result()[1] for job in jobs}
        os.kill(second, signal.SIGKILL)
        procs.until(lambda: pool.nodes()[0]["free"]["gpus"] == 1)
        running, queued = view.submit(os.system, "sleep 600"), view.submit(infer)
        cli.sleepers(1)
        running.cancel()
        assert queued.result()[1] not in (first, second) and not procs.running("sleep 600")
        assert pool.audit() == []


@pytest.mark.parametrize("victim", ["controller", "agent", "none"])
def test_on_a_service_the_device_comes_back(service, victim):
    pid = service.up("-j2 --gpus 1 --name here")
    with sexton.connect() as pool:
        worker = warm(pool).submit(infer).result()[1]
        assert "warm worker" in str(service.node("here")["holders"])
        assert service.json("housekeeping list") == []
        if victim != "none":
            state_dirs.kill(pid if victim == "controller" else service.node("here")["pid"])
            service.up("")
    procs.until(lambda: service.node("here")["free"]["gpus"] == 1)
    assert not procs.alive(worker) and service.json("audit") == []


def test_amd_devices(tmp_path, monkeypatch):
    """Their driver's files are faked, as they need the hardware."""
    for node, (simds, minor) in enumerate([(0, 0), (304, 128), (304, 129), (304, 130)]):
        (tmp_path / str(node)).mkdir()
        (tmp_path / f"{node}/properties").write_text(
            f"simd_count {simds}\ndrm_render_minor {minor}\n"
        )
    monkeypatch.setattr(capacity, "_KFD_NODES", str(tmp_path))
    monkeypatch.setattr(os, "access", lambda path, _: path.startswith("/dev/dri/renderD1"))
    monkeypatch.setattr(os.path, "exists", lambda _: False)
    cases = [
        ({}, ("0", "1", "2")),
        ({"ROCR": "2,1"}, ("2", "1")),
        ({"ROCR": "1,2", "CUDA": "1,2"}, ("1", "2")),
        ({"ROCR": "1,2", "HIP": "1"}, ("2",)),
        ({"HIP": ""}, ()),
    ]
    for given, expected in cases:
        for name in ("ROCR", "HIP", "CUDA"):
            monkeypatch.delenv(f"{name}_VISIBLE_DEVICES", raising=False)
            if name in given:
                monkeypatch.setenv(f"{name}_VISIBLE_DEVICES", given[name])
        assert capacity.gpus() == expected
    monkeypatch.setattr(environment, "_has_amd_gpus", lambda: True)
    assert sorted(environment._device_variables(["1", "2"]).values()) == [b"0,1", b"0,1", b"1,2"]
