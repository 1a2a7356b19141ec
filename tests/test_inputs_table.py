"""A table gives the same jobs however a spreadsheet saved it, or says why it cannot."""

import os

import pytest

from sexton.cli.inputs import InputError, plan


@pytest.fixture
def table(tmp_path):
    def table(data, *words):
        path = tmp_path / "grid.csv"
        path.write_bytes(data)
        flags = {"shell": False, "span": None, "file": None, "null": False}
        return plan(["echo", *words], table=str(path), **flags)

    return table


def arguments(planned):
    found = [item.argv[1:] for item in planned.items]
    assert planned.total == len(found)
    return found


@pytest.mark.parametrize("words", [["{name}", "{lr}"], ["{}"], ["{1}", "{2}"], []])
@pytest.mark.parametrize(
    "data",
    [
        b"name,lr\na b,0.10\nc,007\n",
        b"\xef\xbb\xbfname,lr\r\na b,0.10\r\nc,007",
        b"name,lr\ra b,0.10\rc,007\r",
        b"name\tlr\na b\t0.10\nc\t007\n",
        b";;;\nname;lr;;\na b;0.10;;\n;;;\n\nc;007\n;\n",
        b'"name","lr"\n"a b","0.10"\n"",""\n"c","007"\n',
        b' Name , LR \n "a b" , 0.10\nc ,007 \n',
        b"sep=;\nname;lr\na b;0.10\nc;007\n",
        b"sep=|\nname|lr\na b|0.10\nc|007\n",
        b"My runs\nname,lr\na b,0.10\nc,007\n",
        b'"Runs, March";\nby me;\n;\nname;lr\na b;0.10\nc;007\n',
    ],
)
def test_every_spelling_gives_the_same_jobs(table, data, words):
    assert arguments(table(data, *words)) == [["a b", "0.10"], ["c", "007"]]


@pytest.mark.parametrize(
    ("data", "word", "expected"),
    [
        (b'a,b\r\n"x,""y""\r\nz",2\r\n', "{a}", ['x,"y"\nz']),
        (b"a;b\n0,5;1,5,6\n", "{a}", ["0,5"]),
        (b"a,b\n1;2;3,4\n", "{a}", ["1;2;3"]),
        (b'a,b\n5" disk,2\n', "{a}", ['5" disk']),
        (b"a,b\n,2\n1\n", "{a}", ["", "1"]),
        (b"a\ncaf\xe9\nx;y\n", "{a}", [os.fsdecode(b"caf\xe9"), "x;y"]),
        (b"a\n1\n2\n", "{}", ["1", "2"]),
        (b"Title\n\na\n1\n", "{a}", ["1"]),
        (b"Runs, March, 2024\na;b\n1;2\n", "{b}", ["2"]),
        (b'"Learning\nrate",b\n1,2\n', "{ learning rate }", ["1"]),
        (b"Runs,March\n\nbatch size,b\n1,2\n", "{batch size}", ["1"]),
        (b"n,N\n1,2\n", "{N}{n}", ["21"]),
        (b"a,a,b\n1,2,3\n", "{b}{2}", ["32"]),
        (b"a,2024\n1,2\n", "{2024}", ["2"]),
        (b"a,b\n{b},2\n", "{a} {print $1} {a,b} ${a} {3}", ["{b} {print $1} {a,b} ${a} {3}"]),
        (b"a,b\n", "{a}", []),
    ],
)
def test_cells_and_names(table, data, word, expected):
    assert arguments(table(data, word)) == [[value] for value in expected]


@pytest.mark.parametrize(
    ("data", "word", "message"),
    [
        (b"a,b\n1,2\n", "{c}", "'{c}' names no column .* 'a', 'b'"),
        (b"Title\na,b\n1,2\n", "{c}", "names no column .* 'a', 'b'"),
        (b"a,b\nc,d\ne,f\n", "{c}", "names no column"),
        (b"batch size,b\n1,2\n", "{batch sise}", "names no column"),
        (b"a,a\n1,2\n", "{a}", "line 1: .* column 1 and column 2"),
        (b'a,b\n"1\n",2\n\n3,4,5\n', "{a}", "line 5: '3,4,5' has more cells"),
        (b"a\nx\ny,z\n", "{}", "line 3: .* more cells"),
        (b"a,b\n1\n", "{b}", "line 2: .* no cell for column 'b'"),
        (b'a,b\n1,"2\n3,4\n', "{a}", "line 2: .* not closed"),
        (b'a,b\n1,"2\n3,"4"\n', "{a}", "line 2: .* not closed"),
        (b'a,"b\n1,2\n', "{a}", "line 1: .* not closed"),
        pytest.param(b'a,b\n1,"' + b"x\n" * 70_000, "{a}", "line 2: .* 128 KiB", id="long"),
        (b"PK\x03\x04\x14\x00", "{a}", "xlsx.* CSV"),
        ("a,b\n1,2\n".encode("utf-16"), "{a}", "UTF-16"),
        (b"\n,,\n", "{a}", "is empty"),
    ],
)
def test_what_is_ambiguous_stops_the_plan(table, data, word, message):
    with pytest.raises(InputError, match=message) as raised:
        table(data, word)
    assert str(raised.value).isprintable()
