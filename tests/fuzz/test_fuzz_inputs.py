"""Tables and lists give back what was put in them. Any other bytes give jobs, or a clear error."""

import csv
import io
import os
import tempfile
from itertools import product

from hypothesis import given
from hypothesis import strategies as st
from support.fuzzing import examples

from sexton.cli.inputs import InputError, plan

PIECES = [
    ",", ",", ";", "\t", "\n", "\n", "\r", "\r\n", '"', '""', " ", "#", "//", "a", "b", "A", "1",
    "a b", "é", "\udcff", "\ufeff", "\x1c", "\x85", "\u2028", "sep=", "[Data]", "[x]", "\\", "{}",
]  # fmt: skip
texts = st.lists(st.sampled_from(PIECES), max_size=5).map("".join)
values = texts | st.binary(max_size=8).map(lambda data: os.fsdecode(data.replace(b"\0", b"")))
garbage = st.lists(st.sampled_from(PIECES).map(os.fsencode) | st.binary(max_size=2), max_size=30)


def jobs(words, data=b"", *, pipe=False, **flags):
    """The arguments of each job. FILE stands for a file or a pipe that holds the data."""
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        reader, writer = os.pipe()
        file.write(data)
        os.write(writer, data)
        os.close(writer)
        path = f"/dev/fd/{reader}" if pipe else file.name
        flags = {"shell": False, "table": None, "span": None, "file": None, "null": False} | flags
        flags = {name: path if value == "FILE" else value for name, value in flags.items()}
        try:
            planned = plan([path if word == "FILE" else word for word in words], **flags)
            found = [item.argv[1:] for item in planned.items]
        finally:
            os.close(reader)
    assert planned.total == (None if pipe else len(found))
    return found


@st.composite
def tables(draw):
    """The names of the columns, the rows, and the file as some spreadsheet would save it."""
    pool = st.sampled_from(["a", "b", "lr", "batch size", "größe", "x.y"])
    names = draw(st.lists(pool, min_size=2, max_size=4, unique=True))
    rows = draw(st.lists(st.lists(values, min_size=len(names), max_size=len(names)), max_size=4))
    delimiter, ending = draw(st.sampled_from(",;\t")), draw(st.sampled_from(["\n", "\r\n", "\r"]))
    quoting = draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    above = draw(st.sampled_from([[], [], [["My runs"]], [["My", "runs"], []]]))
    lines = []
    for row in [*above, names, *rows]:
        text = io.StringIO()
        csv.writer(text, delimiter=delimiter, quoting=quoting).writerow(row)
        lines.append(text.getvalue().removesuffix("\r\n"))
    start, end = draw(st.sampled_from(["", "\ufeff"])), draw(st.sampled_from(["", ending]))
    return names, rows, os.fsencode(start + ending.join(lines) + end)


@examples(100)
@given(tables(), st.booleans())
def test_a_table_gives_back_its_cells(table, pipe):
    names, rows, data = table
    cells = [[c.replace("\r\n", "\n").replace("\r", "\n").strip() for c in row] for row in rows]
    words = ["echo", *(f"{{{name}}}" for name in reversed(names))]
    assert jobs(words, data, pipe=pipe, table="FILE") == [row[::-1] for row in cells if any(row)]


@examples(200)
@given(
    garbage.map(b"".join),
    st.lists(st.sampled_from(["{}", "{a}", "{b}", "{a b}", "{1}", "{-1}", "{2.}"]), max_size=2),
    st.sampled_from([None, None, "#", "a"]),
    st.booleans(),
)
def test_any_table_gives_its_own_text_or_a_clear_error(data, words, comment, pipe):
    try:
        found = jobs(["echo", *words], data, pipe=pipe, table="FILE", comment=comment)
    except InputError as error:
        assert str(error).isprintable() and "; " in str(error)
    else:
        text = data.replace(b'"', b"").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        for cell in (cell for row in found for cell in row if cell[:1] != "{"):
            assert os.fsencode(cell).replace(b'"', b"") in text


@examples(60)
@given(st.lists(values, max_size=5), st.sampled_from(["\0", "\n", "\r\n"]), st.booleans())
def test_a_file_gives_back_its_values(listed, ending, pipe):
    if ending != "\0":
        listed = ["v" + each.replace("\n", "") + "v" for each in listed]
    data = os.fsencode("".join(each + ending for each in listed))
    found = jobs(["echo", "::::", "FILE"], data, pipe=pipe, null=ending == "\0")
    assert found == [[each] for each in listed]


@examples(80)
@given(garbage.map(b"".join), st.booleans())
def test_any_file_gives_all_its_lines_or_a_clear_error(data, pipe):
    try:
        found = jobs(["echo", "::::", "FILE"], data, pipe=pipe)
    except InputError as error:
        assert str(error).isprintable() and "; " in str(error)
        assert b"\0" in data or b"\xff\xfe" in data or b"\xfe\xff" in data
    else:
        lines = os.fsdecode(data).removeprefix("\ufeff").split("\n")
        assert found == [[line.removesuffix("\r")] for line in lines if line.strip()]


@examples(60)
@given(
    st.lists(st.lists(st.lists(texts, max_size=3), min_size=1, max_size=2), min_size=1, max_size=3)
)
def test_linked_lists_go_in_step_and_the_others_multiply(groups):
    words = ["echo"]
    for group in groups:
        for index, listed in enumerate(group):
            words += [":::+" if index else ":::", *listed]
    rows = product(*(zip(*group, strict=False) for group in groups))
    assert jobs(words) == [[value for part in row for value in part] for row in rows]
