"""The limits of the archive of the user's own modules."""

import io
import sys
import warnings
import zipfile

import pytest

import sexton
from sexton.client import own_code


@pytest.fixture
def home(tmp_path, monkeypatch):
    home = tmp_path / "home"
    home.mkdir()
    monkeypatch.syspath_prepend(home)
    return home


def warnings_of(*calls):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for call in calls:
            call()
    assert all((each.category, each.filename) == (RuntimeWarning, __file__) for each in caught)
    return [str(each.message) for each in caught]


def test_too_many_files_are_named_once_at_the_first_call(service, home):
    service.up()
    with sexton.connect() as pool:
        assert warnings_of(lambda: pool.submit(int)) == []
    for number in range(2001):
        (home / f"own{number:04}.py").touch()
    with sexton.connect() as pool:
        (text,) = warnings_of(lambda: pool.submit(int), lambda: pool.map(abs, [1]))
    assert "at most 2,000 files" in text and f"leaves out {home}/own" in text


def test_a_file_that_is_too_large_is_named_at_the_first_pilot(home):
    (home / "tables.py").write_bytes(b"#" * (17 << 20))
    with sexton.Pool(0) as pool:
        (text,) = warnings_of(lambda: pool.add_pilot("local", cpus=1))
        assert pool.submit(abs, -1).result() == 1
    assert "at most 16 MiB" in text and f"leaves out {home}/tables.py;" in text


def test_data_beside_a_module_does_not_crowd_it_out(home, monkeypatch):
    monkeypatch.setattr(own_code, "MAX_FILES", 2)
    monkeypatch.setattr(sys, "path", [str(home)])
    for number in range(25):
        (home / f"image{number}.png").touch()
        (home / f"run{number}").mkdir()
    (home / "train.py").touch()
    archive, limits = own_code.archive()
    assert (zipfile.ZipFile(io.BytesIO(archive)).namelist(), limits) == (["train.py"], [])
