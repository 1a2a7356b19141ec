"""What a job leaves in SEXTON_RESULT, as it is read and as it is written into a table."""

import pytest

from sexton.client import job_table
from sexton.model import results
from sexton.model.jobs import Outcome


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"", {}),
        (b"a=1\nb = -2.5e-3 \r\n\nc=x=y\rd=", {"a": 1, "b": -0.0025, "c": "x=y", "d": ""}),
        (b"\xef\xbb\xbfa=1\na=2\n", {"a": 2}),
        (
            b"a=007\nb=1_000\nc=1.5D+03\nd=1e999",
            {"a": "007", "b": "1_000", "c": 1500, "d": "1e999"},
        ),
        (b"a=%d\nb=\xff" % 2**64, {"a": str(2**64), "b": "\\xff"}),
        (b' {"a": "1", "b": [1, null]}\n{"a": true}', {"a": True, "b": [1, None]}),
        (b'{"a": NaN, "b": -Infinity, "c": "\\ud800"}', {"a": "nan", "b": "-inf", "c": "\\ud800"}),
    ],
)
def test_what_is_read(data, expected):
    assert results.read(Outcome(results=data)) == (expected, "")


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"a=1\nloss: 3", "line 2 is 'loss: 3', but must be NAME=VALUE"),
        (b"=1", "line 1 is '=1'"),
        (b'{"a": 1,\n', "line 2 is not JSON"),
        (b"[1]", "not an object"),
        (b'{"a":' * 5000, "nested too deeply"),
        (b"a=" + b"x" * (64 << 10), "larger than 64 KiB"),
    ],
    ids=range(6),
)
def test_what_is_not(data, problem):
    found, said = results.read(Outcome(results=data))
    assert found == {} and problem in said


def test_no_cell_is_a_formula_and_numbers_stay_numbers():
    for text in ("=A1", "+x", "-2+3", "@SUM(1)", " =1", "\t1", "\uff1d1", "--flag"):
        assert job_table.cell(text) == f"'{text}"
    for value in ("-1", "+1.5", "-1e-3", "-inf", -2.5, "a=b", "", None):
        assert job_table.cell(value) == value
    assert job_table.cell("\x1b[2J") == "\\x1b[2J"


def test_names_that_clash_are_kept_apart():
    header = job_table.header(["id", "param_id", "x"], ["x", "state", "result_x"])
    assert header[:3] == ["param_param_id", "param_id", "x"]
    assert header[-3:] == ["result_result_x", "result_state", "result_x"]
