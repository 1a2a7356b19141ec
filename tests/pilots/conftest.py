"""Pilots on the real engines. Run these with `make test-pilots`, one at a time in each box.

Each cluster has a box of its own. `-m gridengine` chooses the tests for tests/bin/with-gridengine,
and `-m "not gridengine"` those for tests/bin/with-slurm.
"""

import shutil
import subprocess
import tempfile

import clusters
import pytest
from support import procs

import sexton

GRIDENGINE = pytest.param("gridengine", marks=pytest.mark.gridengine)


def pytest_configure(config):
    config.addinivalue_line("markers", "gridengine: needs tests/bin/with-gridengine")
    config.addinivalue_line("markers", "xdist_group: runs in the same box as its like")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of several boxes, only one has to start Ray."""
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        if "ray" in item.fixturenames or params.get("engine") == "ray":
            item.add_marker(pytest.mark.xdist_group("ray"))


@pytest.fixture(autouse=True)
def nothing_left_on_the_cluster(temporary, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    if clusters.HAS_SLURM or clusters.HAS_GRIDENGINE:
        jobs, left = clusters.queue(), clusters.of_pilots()
        if jobs:
            clusters.delete(*jobs)
            procs.until(lambda: not clusters.queue())
        assert (jobs, left) == ([], [])


@pytest.fixture(scope="session")
def ray_cluster(spared):
    home = tempfile.mkdtemp(prefix="ray")  # short, as it holds sockets
    try:
        with clusters.ray_cluster(home, spared) as env:
            yield env
    finally:
        shutil.rmtree(home, ignore_errors=True)


@pytest.fixture
def ray(ray_cluster, monkeypatch, temporary):
    for name, value in ray_cluster.items():
        monkeypatch.setenv(name, value)
    return clusters.Engine("ray", temporary)


@pytest.fixture
def slurm(temporary):
    clusters.require_slurm()
    return clusters.Engine("slurm", temporary)


@pytest.fixture
def gridengine(temporary):
    clusters.require_gridengine()
    return clusters.Engine("gridengine", temporary)


@pytest.fixture
def scheduler(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def in_allocation(nothing_left_on_the_cluster, temporary, monkeypatch):
    clusters.require_slurm()
    with clusters.allocation(monkeypatch) as job:
        yield clusters.Engine("here", temporary, job)


@pytest.fixture
def ssh(temporary):
    clusters.require_slurm()
    return clusters.Engine("ssh", temporary)


@pytest.fixture
def local(temporary):
    return clusters.Engine("local", temporary)


@pytest.fixture(params=["local", "ssh", "slurm", "in_allocation", "ray", GRIDENGINE])
def engine(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def interface():
    """Open MPI does not use loopback. This leads nowhere, and must come after Ray's start."""
    if not clusters.HAS_SLURM:
        yield
        return
    add = "link add mpi up type bridge\naddress add 192.0.2.1/24 dev mpi\n"
    subprocess.run(["ip", "-batch", "-"], input=add, text=True, check=True)
    yield
    subprocess.run(["ip", "link", "delete", "mpi"], check=True)


@pytest.fixture
def pool(nothing_left_on_the_cluster):
    """It has no node of its own."""
    pool = sexton.Pool(0)
    yield pool
    pool.close(timeout=0)


@pytest.fixture
def wrap(tmp_path, monkeypatch):
    return lambda program, text="": clusters.wrap(tmp_path / "bin", monkeypatch, program, text)
