"""A table gives the same jobs however a spreadsheet saved it, or says why it cannot."""

import os

import pytest

from sexton.cli.inputs import InputError, plan


@pytest.fixture
def table(tmp_path):
    def table(data, *words, comment=None):
        path = tmp_path / "grid.csv"
        path.write_bytes(data)
        flags = {"shell": False, "span": None, "file": None, "null": False}
        return plan(["echo", *words], table=str(path), comment=comment, **flags)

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


SECTIONS = b"[Header],,\nindex,4,\nDate,1,2,3\n\n[Reads]\n75\n" + b"Key,1\n" * 60


@pytest.mark.parametrize("words", [["{id}", "{index}"], ["{1}", "{index/}"], []])
@pytest.mark.parametrize("section", [b"[Data]\n", b"\n[BCLConvert_Data],,\n"])
def test_sections_above_and_below_the_header(table, section, words, capfd):
    data = SECTIONS + section + b"id,index\ns1,AC\ns2,TG\n\n[Cloud]\nid,x,y\n"
    assert arguments(table(data, *words)) == [["s1", "AC"], ["s2", "TG"]]
    assert "the table ends where the section '[Cloud]' begins" in capfd.readouterr().err


def test_the_header_may_be_row_100(table):
    assert arguments(table(b"note\n" * 99 + b"a,b\n1,2\n", "{b}")) == [["2"]]
    assert arguments(table(b"note\n" * 90 + b"a,b\n1,2\n")) == [["1", "2"]]
    with pytest.raises(InputError, match="names no column"):
        table(b"note\n" * 100 + b"a,b\n1,2\n", "{b}")


def test_a_row_that_may_be_a_comment_runs_and_is_pointed_out_once(table, capfd):
    assert arguments(table(b"a,b\nx,1\n#y,2\n#z,3\n", "{a}")) == [["x"], ["#y"], ["#z"]]
    (message,) = capfd.readouterr().err.splitlines()
    assert "line 3" in message
    assert "--comment '#'" in message
    table(b"# runs, March\na,b\n")
    assert "line 1: the header is" in capfd.readouterr().err
    with pytest.raises(InputError, match=r"line 2: .* --comment '#'"):
        table(b"a,b\n# note\n", "{b}")


@pytest.mark.parametrize("words", [["{a}", "{b}"], []])
def test_comments_are_skipped_wherever_a_row_begins(table, words, capfd):
    data = b'# x,y,z\na,b\n# 5,"disk\n"1\n#2",#3\n  #,,,,,x\n"# a, b",\n4,5\n'
    assert arguments(table(data, *words, comment="#")) == [["1\n#2", "#3"], ["4", "5"]]
    assert capfd.readouterr().err == ""
