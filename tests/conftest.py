"""After every test: no process, descriptor, thread or temporary file is left."""

import contextlib
import ctypes
import gc
import os
import shutil
import signal
import tempfile
import threading

import pytest
from support import procs, services

import sexton

PR_SET_CHILD_SUBREAPER = 36


def pytest_configure():
    assert ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0) == 0
    tempfile.gettempdir()  # fixed now, before tests move TMPDIR


@pytest.fixture(scope="session")
def spared():
    """The pids of servers that outlive a test, with their descendants."""
    return []


def _leaked(spared):
    everything = procs.below()
    kept = {pid for root in spared for pid in (root, *procs.below(root))}
    return [pid for pid in everything if pid not in kept and procs.alive(pid)]


@pytest.fixture(autouse=True)
def temporary(monkeypatch, tmp_path_factory, spared):
    """The directory that sexton sees as TMPDIR."""
    directory = tempfile.mkdtemp(prefix="st")
    os.chmod(directory, 0o1777)
    monkeypatch.setenv("TMPDIR", directory)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("home")))
    for name in [name for name in os.environ if name.startswith("SEXTON_")]:
        monkeypatch.delenv(name)
    descriptors = procs.descriptors()
    yield directory
    left = {pid: procs.command(pid) for pid in _leaked(spared)}
    while pids := _leaked(spared):
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    files = os.listdir(directory)
    shutil.rmtree(directory)
    assert left == {}
    assert files == []
    procs.until(lambda: not [each for each in threading.enumerate() if "sexton" in each.name], 5)
    if procs.descriptors() != descriptors:
        gc.collect()
    assert procs.descriptors().items() <= descriptors.items()


@pytest.fixture(params=["subreaper", "namespace", "group"])
def containment(request, monkeypatch):
    """List it before `pool`, to run a test under each kind."""
    monkeypatch.setenv("SEXTON_CONTAINMENT", request.param)
    return request.param


@pytest.fixture
def pool():
    pool = sexton.Pool(2)
    yield pool
    pool.close(timeout=0)


@pytest.fixture
def single():
    pool = sexton.Pool(1)
    yield pool
    pool.close(timeout=0)


@pytest.fixture
def service(tmp_path, monkeypatch):
    """Not yet up. SEXTON_STATE names it, and the working directory is `tmp_path`."""
    service = services.Service(tmp_path / "state")
    monkeypatch.setenv("SEXTON_STATE", str(service.state))
    monkeypatch.chdir(tmp_path)
    yield service
    service.end()


@pytest.fixture
def here(tmp_path, monkeypatch):
    """The working directory is `tmp_path`, and Python buffers as it does for users."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    return tmp_path
