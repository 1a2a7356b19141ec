"""An error from `map` names its item."""

import dataclasses
import gc
import json
import os
import pathlib
import threading
import time
import weakref

import pytest

import sexton


def note_of(results, kind):
    with pytest.raises(kind) as caught:
        list(results)
    (note,) = caught.value.__notes__
    return note


@pytest.mark.parametrize("buffersize", [None, 2])
@pytest.mark.parametrize("chunksize", [1, 3, 100])
def test_an_exception_names_its_item_and_stays_itself(pool, chunksize, buffersize):
    def look_up(key, scale):
        return dict.fromkeys("abcdefg", 1)[key] * scale

    results = pool.map(look_up, "abcdXfg", range(7), chunksize=chunksize, buffersize=buffersize)
    with pytest.raises(KeyError) as caught:
        list(results)
    assert (type(caught.value), caught.value.args) == (KeyError, ("X",))
    assert caught.value.__notes__ == ["In item 4 of the map: look_up('X', 4)"]


@pytest.mark.parametrize("chunksize", [1, 4])
def test_so_does_one_whose_pickle_leaves_out_notes(pool, chunksize):
    results = pool.map(json.loads, ["1", "2", "{", "4"], chunksize=chunksize)
    assert note_of(results, json.JSONDecodeError) == "In item 2 of the map: loads('{')"


def test_the_note_of_an_inner_map_is_kept(pool):
    def outer(n):
        return list(sexton.current_pool().map(divmod, [1, 1], [1, n], chunksize=2))

    with pytest.raises(ZeroDivisionError) as caught:
        list(pool.map(outer, [1, 1, 0], chunksize=3))
    inner, note = caught.value.__notes__
    assert (inner, note) == ("In item 1 of the map: divmod(1, 0)", "In item 2 of the map: outer(0)")


def test_a_crash_names_its_item_or_its_chunk(pool):
    def die(n):
        return os._exit(1) if n == 4 else n

    assert note_of(pool.map(die, range(8)), sexton.JobCrashed) == "In item 4 of the map: die(4)"
    note = note_of(pool.map(die, range(8), chunksize=3), sexton.JobCrashed)
    assert note == "In the chunk of items 3 to 5 of the map: die(3) to die(5)"
    note = note_of(pool.map(die, range(5), chunksize=2), sexton.JobCrashed)
    assert note == "In item 4 of the map: die(4)"


def test_either_timeout_names_the_item(pool):
    note = note_of(pool.options(timeout=0.2).map(time.sleep, [600]), sexton.JobTimeout)
    assert note == "In item 0 of the map: sleep(600)"
    note = note_of(pool.map(time.sleep, [601], timeout=0.01), TimeoutError)
    assert note == "In item 0 of the map: sleep(601)"


@pytest.mark.parametrize("chunksize", [1, 3])
def test_an_item_that_will_not_pickle_is_named(pool, chunksize):
    items = [0, 1, 2, 3, {"guard": threading.Lock()}, 5]
    note = note_of(pool.map(repr, items, chunksize=chunksize), sexton.JobError)
    assert note == "In item 4 of the map: repr({'guard': <lock>})"


@pytest.mark.parametrize("chunksize", [1, 2])
def test_arguments_are_shown_briefly_and_safely(pool, chunksize):
    @dataclasses.dataclass
    class Sample:
        name: str
        data: bytes
        password: str = dataclasses.field(repr=False)

    class Rude:
        def __repr__(self):
            raise ValueError

    class Loud:
        def __repr__(self):
            return "\x1b[2J\n" + "x" * 10**6

    def shown(value):
        note = note_of(pool.map(lambda _: 1 / 0, [value], chunksize=chunksize), ZeroDivisionError)
        assert note.isprintable() and len(note) < 400
        return note.removeprefix("In item 0 of the map: <lambda>(").removesuffix(")")

    ring = []
    ring.append(ring)
    assert shown(pathlib.Path("a/b")) == "PosixPath('a/b')"
    assert shown(list(range(10**5))) == "[0, 1, 2, 3, 4, 5, ...]"
    assert shown(Rude()) == "<Rude>"
    assert shown(Loud()).startswith(r"\x1b[2J xxx")
    assert shown(10**5000) == "<int of 16,610 bits>"
    assert shown(ring).startswith("[[[[")
    sample = shown(Sample("s1", b"a" * 10**6 + b"z", "secret"))
    assert sample.startswith("Sample(name='s1', data=b'aaa") and sample.endswith("aaz')")


def test_an_item_is_shown_as_it_was_submitted(pool):
    def reused():
        settings = {}
        for settings["n"] in (1, 0, 2):
            yield settings

    note = note_of(pool.map(lambda each: 1 / each["n"], reused()), ZeroDivisionError)
    assert note == "In item 1 of the map: <lambda>({'n': 0})"


@pytest.mark.parametrize("chunksize", [1, 2])
def test_a_map_keeps_no_large_input_and_calls_no_repr(pool, chunksize):
    import numpy

    seen, reprs = [], []

    class Small:
        def __repr__(self):
            reprs.append(1)
            return "small"

    def large():
        for _ in range(4):
            seen.append(weakref.ref(array := numpy.ones(10**5)))
            yield [array]

    results = pool.map(len, large(), chunksize=chunksize)
    gc.collect()
    assert [each() is None for each in seen] == [True] * 4
    assert list(results) == [1] * 4
    assert list(pool.map(bool, [Small(), Small()], chunksize=chunksize)) == [True, True]
    assert reprs == []
    note = note_of(pool.map(os._exit, [numpy.ones((400, 5))]), TypeError)
    assert note == "In item 0 of the map: _exit(<ndarray of shape (400, 5)>)"
