"""Memory maps and large arrays in joblib's calls, on nodes with and without the client's files."""

import os
import signal
import subprocess
import sys
import tempfile
import types

import numpy
import pytest
from joblib import Parallel, delayed, parallel_config
from support import procs

import sexton
import sexton.joblib

VIEWS = [
    lambda a: a,
    lambda a: a[1],
    lambda a: a.T,
    lambda a: a[::-1, 1::2],
    lambda a: numpy.asarray(a)[1:, :2],
    lambda a: a[2, 3, ...],
    lambda a: a.reshape(-1, order="A")[3:9].reshape(2, 3).T,
    lambda a: numpy.lib.stride_tricks.as_strided(a, (3,), (16,)),
]
LARGE = 200_000  # elements, which take more than joblib's default max_nbytes


@pytest.fixture
def near():
    with parallel_config(backend="sexton", n_jobs=2):
        yield


@pytest.fixture
def far(service, tmp_path):
    """Calls run on a node that has a directory of its own in place of `tmp_path / "data"`."""
    (tmp_path / "data").mkdir(exist_ok=True)
    service.up("-j0 --listen 127.0.0.1:0")
    # Another file of the same name and size is there.
    line = 'mount -t tmpfs none data && head -c 96 /dev/zero >data/out && exec "$@"'
    service.agent("far", "-j2", prefix=["unshare", "-rm", "sh", "-c", line, "sh"])
    with (
        sexton.connect() as pool,
        parallel_config(backend="sexton", pool=pool, temp_folder=tmp_path / "data"),
    ):
        yield


@pytest.fixture(params=["near", "far"])
def data(request, tmp_path):
    (tmp_path / "data").mkdir()
    request.getfixturevalue(request.param)
    return tmp_path / "data"


def negate(holder):
    seen = numpy.array(holder.array)
    holder.array[...] = -seen
    return seen, type(holder.array)


def test_calls_read_and_write_through_any_view(data):
    for order in "CF":
        out = numpy.memmap(data / "out", "i8", "w+", shape=(3, 4), order=order)
        for view in VIEWS:
            out[:] = expected = numpy.arange(1, 13).reshape(3, 4).copy(order)
            [(seen, kind)] = Parallel()([delayed(negate)(types.SimpleNamespace(array=view(out)))])
            assert numpy.array_equal(seen, view(expected)) and kind is type(view(out))
            view(expected)[...] *= -1
            assert numpy.array_equal(numpy.fromfile(data / "out", "i8"), expected.ravel("K"))


def test_calls_that_write_side_by_side_all_count(data):
    def fill(out, field, n):
        out[field][n] = n + 1

    kind = numpy.dtype([("a", ">f8"), ("b", "i2"), ("when", "M8[s]")])
    out = numpy.memmap(data / "records", kind, "w+", shape=8, offset=3)
    Parallel(batch_size=1)(delayed(fill)(out[:], field, n) for n in range(8) for field in "ab")
    assert out["a"].tolist() == out["b"].tolist() == list(range(1, 9))


def test_large_arrays_are_mapped_in_the_mode_that_was_asked_for(data):
    def change(array):
        assert isinstance(array, numpy.memmap)
        array += 1
        return array

    large = numpy.arange(LARGE).reshape(-1, 4)
    for array in (large, large.T, large[::-1]):
        for result in Parallel(batch_size=1)([delayed(change)(array)] * 3):
            assert numpy.array_equal(result, array + 1) and result.flags.writeable
    with pytest.raises(ValueError, match="read-only"):
        Parallel(mmap_mode="r")([delayed(change)(large)])
    for unmapped in ({"max_nbytes": None}, {"mmap_mode": None}, {"max_nbytes": "2M"}):
        assert Parallel(**unmapped)([delayed(type)(large)]) == [numpy.ndarray]
    assert os.listdir(data) == []


def test_a_map_whose_file_does_not_hold_its_data_arrives_right(near, tmp_path):
    numpy.ones(4).tofile(tmp_path / "a")
    private = numpy.memmap(tmp_path / "a", "f8", "c")
    private += 1
    replaced = numpy.memmap(tmp_path / "b", "f8", "w+", shape=4)
    (tmp_path / "b").unlink()
    numpy.ones(4).tofile(tmp_path / "b")
    with tempfile.TemporaryFile() as file:
        nameless = numpy.memmap(file, "f8", "w+", shape=4)
    found = Parallel()(delayed(negate)(types.SimpleNamespace(array=a)) for a in [private, replaced])
    assert [seen.sum() for seen, _ in found] == [8, 0]
    Parallel()([delayed(numpy.ndarray.fill)(nameless, 3)])
    assert nameless.tolist() == [3] * 4


def test_an_array_that_changed_between_calls_is_sent_anew(near):
    large = numpy.zeros(LARGE)
    with Parallel() as parallel:
        for n in range(3):
            assert parallel([delayed(numpy.max)(large)] * 2) == [n, n]
            large += 1


def test_a_temporary_file_goes_with_its_array(near, tmp_path):
    def count_files(array):
        return len(os.listdir(os.path.dirname(array.filename)))

    calls = (delayed(count_files)(numpy.ones(9)) for _ in range(60))
    assert max(Parallel(max_nbytes=1, temp_folder=tmp_path, batch_size=1)(calls)) < 20


def test_a_map_in_a_result_is_a_map_if_its_file_lasts(pool, tmp_path):
    def make(folder):
        made = numpy.memmap(f"{folder or os.environ['SEXTON_SCRATCH']}/made", "i8", "w+", shape=4)
        made[:] = range(4)
        return made[1:]

    parallel = Parallel(backend="sexton", pool=pool)
    lasting, passing = parallel(delayed(make)(folder) for folder in (tmp_path, None))
    assert lasting.tolist() == passing.tolist() == [1, 2, 3]
    lasting[0] = 9
    assert numpy.fromfile(tmp_path / "made", "i8").tolist() == [0, 9, 2, 3]
    assert [each.filename for each in pool.map(make, [tmp_path])] == [None]


def test_a_map_in_a_result_from_elsewhere_is_a_copy(far, tmp_path):
    def make():
        made = numpy.memmap(tmp_path / "data/out", "i8", "r+")
        made[:] = 7
        return made

    numpy.zeros(12, "i8").tofile(tmp_path / "data/out")
    assert Parallel()([delayed(make)()])[0].tolist() == [7] * 12


def test_a_killed_client_leaves_no_temporary_file(temporary, tmp_path):
    script = """if True:
        import time, joblib, numpy, sexton.joblib
        def stay(array):
            print(array.filename, flush=True)
            time.sleep(600)
        joblib.Parallel(2, backend="sexton")([joblib.delayed(stay)(numpy.ones(10**6))])
    """
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as client:
        assert os.path.exists(client.stdout.readline().strip())
        client.send_signal(signal.SIGKILL)
    procs.until(lambda: not procs.below() and not os.listdir(temporary))
