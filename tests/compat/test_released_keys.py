"""The keys by which runs resume, as sexton 0.1.0 made them. If one changes, done jobs run again."""

import contextlib
import sqlite3

import pytest
from support import cli

import sexton

FILES = {
    "grid.csv": "lr,batch size\n0.1,32\n0.1,32\n1e-3,6 4\n",
    "titled.tsv": "Results\n\nname\tn\nx\t007\n",
    "lines.txt": "true one\n# a comment\n\ntrue 'two' > /dev/null\ntrue one\n",
}
LONG = "v" * 201

# A key holds the directory, so these run in `/`. `DIR` is where FILES are.
RUNS = {
    "-- true": ["14521d949990205ffb3d4a60591ded69"],
    "-- true ::: a a é": [
        "f3ab680f22bdfa3e455abd13cfa6744e",
        "f3ab680f22bdfa3e455abd13cfa6744e#2",
        "a1516c4321bc2aa75aa881541785ab24",
    ],
    "-- true {.} {/} x{#} ::: in/a.tar.gz": ["d28fd97a0d18fcf7b2f3313e992c27db"],
    "-- true {2} {1} {} ::: a b ::: 1": [
        "500199574a2c415c8aece1edf921e5dd",
        "f9125857b73e534bddfe337d5f740535",
    ],
    "-- true '{print $1}' '{a,b}' '${HOME}' {} ::: a": ["4c0bfe3899ab457531161987d36974a6"],
    "--range 08-10 -- true {}": [
        "dbd969ddbbb7030e3e59e02b55168526",
        "356d0d6e4ddcf4369ce47913fc3f8941",
        "a705ab35705f39e4333b1b82434da41c",
    ],
    "-- true {}": ["4ca222ab913713d76bf7ee56c96354ba", "fb30f54e452e1635f0347d27e0e8739f"],
    "-0 -- true": ["4ca222ab913713d76bf7ee56c96354ba", "c267bfd69556a72d50430aae8e7ad71a"],
    "--env A=1 --env B=2 -- true ::: a": ["18f061f7ec1964e788a5cafd0264927c"],
    "--cwd /usr -- true ::: a": ["73cd624f1060c9b656da5e91341336dc"],
    "--timeout 1h --retries 1 --name n -- true ::: a": ["f3ab680f22bdfa3e455abd13cfa6744e"],
    "--shell -- 'true; true'": ["c489aca25cf5203e2f43fbb2fce003e5"],
    "--shell -- true ::: a 'b c'": [
        "3f2d397a8f1cfcb59a350bbc151ca9a5",
        "4fc655d73f229bfe9dc4bc555802e398",
    ],
    "--shell -- 'true {} \"{.}\" > /dev/null' ::: a.b": ["fd031056c4a5c047f53c682168d821ae"],
    "--shell -- \"true '{}' $(({} + 1)) `true {#}`\" ::: 07": ["bb64b625f1861944151a64b6f77b33c9"],
    "--shell --table DIR/grid.csv -- 'true {lr} | cat'": [
        "383a969016f624280404ede7e895d3e4",
        "383a969016f624280404ede7e895d3e4#2",
        "1f8dee6697c0f4b0330ba99d5a556b72",
    ],
    "--table DIR/grid.csv -- true {lr} '{batch size}'": [
        "993f1fe0a97e816dbe184ff369326e8a",
        "993f1fe0a97e816dbe184ff369326e8a#2",
        "0892e09f7b00f016d7bc90495fa648cc",
    ],
    "--table DIR/titled.tsv -- true {n}": ["c48bdf816d89b574dad7cc257e680a4f"],
    "--table DIR/titled.tsv -- true": ["dd53eacd2023d6f2830a2ed22193a10c"],
    "--file DIR/lines.txt": [
        "8e70a0e92b9d8acc8bcd14c45c83b37e",
        "d7e0b9632f3d149ee553a00b20b237aa",
        "8e70a0e92b9d8acc8bcd14c45c83b37e#2",
    ],
    "--key K -- true": ["K"],
    "--key K -- true ::: a a é ::: 1": ["K/a 1", "K/a 1#2", "K/é 1"],
    "--key K --range 1-2 -- true": ["K/1", "K/2"],
    "--key K -0 -- true": ["K/a b", "K/\\udcff"],
    "--key K --table DIR/grid.csv -- true {lr}": ["K/0.1 32", "K/0.1 32#2", "K/1e-3 6 4"],
    "--key K --file DIR/lines.txt": ["K/true one", "K/true 'two' > /dev/null", "K/true one#2"],
    "--key K --shell -- true ::: 'a b'": ["K/a b"],
    f"--key K -- true ::: {LONG}": ["K/26a5e2ac55519228bdc26861ac33bebe"],
}


def keys_in(state):
    with contextlib.closing(sqlite3.connect(state / "journal.db")) as journal:
        return [key for (key,) in journal.execute("SELECT key FROM jobs ORDER BY id")]


@pytest.mark.parametrize("line", RUNS, ids=lambda line: line[:50])
def test_a_run(line, tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    stdin = b"a b\0\xff\0" if "-0" in line.split() else b"a b\r\n\nc\n"
    flags = line.replace("DIR", str(tmp_path))
    done = cli.sexton(f"run --state {tmp_path}/state {flags}", input=stdin, cwd="/")
    assert done.returncode == 0, done.stderr
    assert keys_in(tmp_path / "state") == RUNS[line]


def test_submit_has_keys_only_when_asked(service):
    service.up("-j0")
    for line in ("-- true ::: a", "--key one -- true", "--key K -- true ::: a a ::: 1"):
        service.ok(f"submit {line}")
    service.ok("down")
    assert keys_in(service.state) == [None, "one", "K/a 1", "K/a 1#2"]


def test_calls_and_maps(tmp_path):
    with sexton.Pool(1, state=tmp_path) as pool:
        pool.submit(abs, 1)
        pool.options(key="call").submit(abs, 1)
        pool.options(key="command").command("true")
        list(pool.options(key="K").map(abs, [5, 5, 6]))
        list(pool.options(key="K").map(abs, range(5), chunksize=2))
        list(pool.options(key="a/b").map(pow, range(3), range(3), buffersize=1))
    assert keys_in(tmp_path) == [
        *(None, "call", "command"),
        *("K/0", "K/1", "K/2"),
        *("K/0+2", "K/2+2", "K/4+2"),
        *("a/b/0", "a/b/1", "a/b/2"),
    ]
