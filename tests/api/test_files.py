"""Code, files and shared values reach a node that cannot see the client's files."""

import importlib
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import pytest
from support import cli, procs
from support.networks import needs_root

import sexton

MB = 1 << 20


@pytest.fixture
def far(service, tmp_path, monkeypatch):
    """An agent to which the client's directory and the state directory look empty."""
    home = tmp_path / "home"
    (home / "kit").mkdir(parents=True)
    (home / "kit/__init__.py").touch()
    (home / "kit/lazy.py").write_text("factor = 2")
    (home / "own.py").write_text(
        "state = []\ndef start(): state.append('ready')\n"
        "def twice(x):\n    from kit import lazy\n    return lazy.factor * x, state\n"
    )
    monkeypatch.chdir(home)
    monkeypatch.syspath_prepend(home)
    service.up("-j0 --listen 127.0.0.1:0")
    shutil.copy(service.state / "access.json", tmp_path)
    hide = f"""mount -t tmpfs none {service.state}; cp {tmp_path}/access.json {service.state}
        mount -t tmpfs none {home}; cd /; exec "$@" """
    prefix = ["unshare", "--mount", "sh", "-ec", hide, "-"]
    yield service.agent("far", f"-j2 --spool {tmp_path}/spool", prefix=prefix)
    sys.modules.pop("own", None)


def stored(directory, size):
    """The distinct files of at least this size."""
    found = set()
    for parent, _, names in os.walk(directory):
        for path in (Path(parent, name) for name in names):
            if path.is_file() and path.stat().st_size >= size:
                found.add(path.stat().st_ino)
    return found


def written(pid):
    return int(re.search(r"wchar: (\d+)", Path(f"/proc/{pid}/io").read_text())[1])


@needs_root
def test_own_modules_and_the_initializer_work_on_a_far_node(far, tmp_path):
    own, home, gone = importlib.import_module("own"), os.getcwd(), tmp_path / "finalized"
    with sexton.connect(initializer=own.start, finalizer=lambda: gone.touch()) as pool:
        assert pool.submit(os.listdir, home).result() == []
        assert pool.submit(own.twice, 4).result() == (8, ["ready"])
        child = pool.submit(lambda: sexton.current_pool().submit(own.twice, 5).result())
        assert child.result() == (10, ["ready"])
        error = pool.submit(lambda: __import__("absent")).exception()
        assert "absent" in str(error) and "on node far" in error.__notes__[0]
    procs.until(gone.exists)

    def fail():
        with open(tmp_path / "tries", "a") as file:
            file.write("x")
        raise KeyError("no licence")

    with sexton.connect(initializer=fail) as pool:
        error = pool.submit(int).exception()
        assert isinstance(error, BrokenProcessPool)
        assert "KeyError: 'no licence'" in str(error.__cause__)
    assert (tmp_path / "tries").read_text() == "x"


@needs_root
def test_a_module_that_the_node_lacks_is_named_with_the_node(far, monkeypatch):
    Path("site-packages").mkdir()
    Path("site-packages/installed_here.py").write_text("def work(): pass")
    monkeypatch.syspath_prepend(Path("site-packages").absolute())
    with sexton.connect() as pool:
        job = pool.submit(importlib.import_module("installed_here").work)
        with pytest.raises(sexton.JobError, match=r"node far.*'installed_here'"):
            job.result()
        assert pool.submit(abs, -1).result() == 1


@needs_root
def test_files_go_once_by_content_and_fetch_brings_results_back(far, tmp_path):
    data = os.urandom(8 * MB)
    Path("data").mkdir()
    for name in ("data/a", "data/b"):
        Path(name).write_bytes(data)
    Path("tool").write_text("#!/bin/sh\nmkdir out; wc -c <data/a >out/$1; echo spoilt >data/a")
    Path("tool").chmod(0o755)

    def look():
        return os.getcwd(), os.environ["SEXTON_SCRATCH"], Path("data/a").read_bytes() == data[:]

    with sexton.connect() as pool:
        view = pool.options(files=["data", "tool"], fetch="out/*")
        for job in [view.command(["./tool", str(n)]) for n in range(4)]:
            job.result()
        assert [Path(f"out/{n}").read_text() for n in range(4)] == [f"{8 * MB}\n"] * 4
        assert len(stored(tmp_path / "spool", 8 * MB)) == 1
        cwd, scratch, intact = pool.options(files="data").submit(look).result()
        assert cwd == scratch and intact and not os.path.exists(cwd)
        Path("data/a").write_text("new")
        assert pool.options(files="data/a").command("cat data/a").result().stdout == b"new"
    done = cli.sexton("submit --send tool --fetch '*.gz' -- gzip tool")
    assert cli.sexton(f"wait {int(done.stdout)}").returncode == 0
    assert Path("tool.gz").exists() and Path("tool").exists()


@needs_root
def test_a_shared_value_is_pickled_once_and_crosses_once(far, tmp_path):
    pickled = []

    class Counted:
        def __reduce__(self):
            pickled.append(1)
            return bytes, (os.urandom(10 * MB),)

    with sexton.connect() as pool:
        shared, before = pool.share(Counted()), written(far.pid)
        jobs = [pool.submit(lambda held: len(held["in"][0]), {"in": [shared]}) for _ in range(40)]
        assert {job.result() for job in jobs} == {10 * MB}
        assert pool.submit(lambda: len(shared)).result() == 10 * MB
        assert 10 * MB <= written(far.pid) - before < 15 * MB
        assert len(pickled) == 1
        with sexton.Pool(1) as other, pytest.raises(sexton.JobError, match="pool that made it"):
            other.submit(len, shared).result()


def test_a_job_cannot_change_a_shared_array_for_the_next():
    numpy = pytest.importorskip("numpy")

    def spoil(array):
        total = array.sum()
        array[:] = 0
        return total

    with sexton.Pool(1) as pool:
        shared = pool.share(numpy.ones(MB))
        assert list(pool.map(spoil, [shared] * 3)) == [MB] * 3


def test_each_job_finds_its_scratch_directory_empty():
    def litter():
        found = os.listdir(scratch := os.environ["SEXTON_SCRATCH"])
        os.mkdir(f"{scratch}/locked", 0)
        return found

    with sexton.Pool(1) as pool:
        assert [pool.submit(litter).result() for _ in range(2)] == [[], []]
        script = "cd $SEXTON_SCRATCH && ls && touch litter"
        assert [pool.command(script).result().stdout for _ in range(2)] == [b"", b""]


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("--send data -- true", 2),
        ("--fetch out --shell 'mkdir -p out/shut; touch out/a; chmod 0 out/*/'", 1),
    ],
)
def test_a_directory_that_cannot_be_read_is_not_passed_over(tmp_path, line, status):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/shut").mkdir(0)
    bound_by_modes = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]
    argv = bound_by_modes * (os.geteuid() == 0) + cli.words(f"run {line}")
    done = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.returncode == status
    assert "/shut'" in done.stderr and "Permission denied" in done.stderr


def test_bad_files_fail_with_their_names_and_the_node(pool, tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    node = re.escape(pool.nodes()[0]["name"])
    with pytest.raises(FileNotFoundError, match=f"absent.*{node}"):
        pool.options(files="absent").submit(int)
    with open("huge", "wb") as file:
        file.truncate(5 << 30)
    with pytest.raises(ValueError, match=r"huge.*limited to"):
        pool.options(files="huge").submit(int)
    for pattern in ("../up", "/etc/passwd"):
        with pytest.raises(ValueError, match="leads outside"):
            pool.options(fetch=pattern)
    (tmp_path / "secret").write_text("kept")
    os.symlink(tmp_path, "door")
    for script, pattern, words in [
        ("true", "*.csv", rf"{node}: '\*.csv' matches nothing"),
        ("truncate -s 5G big", "big", f"{node}: with 'big', they pass the limit"),
        (f"ln -s {tmp_path}/secret link", "link", f"{node}: 'link' leads outside"),
        ("mkdir door; echo spoilt >door/secret", "door", "'door/secret' leads outside"),
    ]:
        with pytest.raises(sexton.JobError, match=words):
            pool.options(fetch=pattern).command(script).result()
    assert (tmp_path / "secret").read_text() == "kept"
    assert pool.options(files="../secret").command("ls").result().stdout == b"secret\n"
    failed = pool.options(fetch="log").command("echo why >log; exit 3")
    assert failed.exception().returncode == 3 and Path("log").read_text() == "why\n"
