"""`run --results` writes a row for each input, and each row may have options of its own."""

import csv
import os
import signal
from pathlib import Path

import pytest
from support import cli, procs
from support.runs import complaints, output
from support.state_dirs import lines, refused

OWN = "id,state,reason,exit_code,attempts,wall_time,cpu_time,peak_memory"
pytestmark = pytest.mark.usefixtures("here")


def columns(*names):
    with open("out.csv", newline="") as file:
        return [tuple(row[name] for name in names) for row in csv.DictReader(file)]


def test_a_table_in_and_a_table_out_that_pandas_reads():
    import pandas

    Path("grid.csv").write_text('x,state,note\n-1.5,a,=1+1\n2,b,"two\nlines, ""é"""\n3,c,@x\n')
    results = """{"x": %s, "id": "-y", "ok": true}"""
    job = f"[ {{x}} != 3 ] && printf '{results}' {{x}} >$SEXTON_RESULT"
    assert cli.sexton("run --table grid.csv --results out.csv --shell --", job).returncode == 1
    assert lines("out.csv")[0] == f"x,param_state,note,{OWN},result_x,result_id,ok"
    table = pandas.read_csv("out.csv")
    assert list(table.x) == [-1.5, 2, 3] and list(table.result_x[:2]) == [-1.5, 2]
    assert list(table.note) == ["'=1+1", 'two\nlines, "é"', "'@x"]
    assert list(table.state) == ["done", "done", "failed"] and list(table.exit_code) == [0, 0, 1]
    assert (table.result_id[0], table.ok[0], table.wall_time.dtype) == ("'-y", True, float)


def test_results_that_cannot_be_read_are_reported_and_fail_no_job():
    jobs = ["echo oops", "yes a=1 | head -c 70000", "echo a=1"]
    done = cli.sexton("run --results out.csv -- sh -c '{} >$SEXTON_RESULT' :::", *jobs)
    assert done.returncode == 0
    assert b"line 1 is 'oops'" in done.stderr and b"larger than 64 KiB" in done.stderr
    assert columns("state", "a") == [("done", ""), ("done", ""), ("done", "1")]


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM])
def test_it_is_written_after_an_interrupt_and_is_whole_after_a_resume(signum):
    job = "echo {} >>starts; [ {} -le 2 -o -e go ] || exec sleep 600; echo y={}0 >$SEXTON_RESULT"
    line = f"run -j1 --state state --results out.csv --range 1-4 --shell -- '{job}'"
    with cli.started(line) as run:
        cli.sleepers(1)
        run.send_signal(signum)
        assert run.wait(60) == 128 + signum
    cancelled = [("3", "cancelled", ""), ("4", "cancelled", "")]
    assert columns("1", "state", "y") == [("1", "done", "10"), ("2", "done", "20"), *cancelled]
    Path("go").touch()
    assert cli.sexton(line).returncode == 0
    assert columns("1", "state", "y") == [(n, "done", f"{n}0") for n in "1234"]
    assert lines("starts") == list("12334")
    assert cli.sexton("list --csv --state state").stdout == Path("out.csv").read_bytes()


def test_each_row_has_its_own_options():
    for name in "ab":
        os.mkdir(name)
    Path("t.csv").write_text("dir,cpus,mem,time,pri\na,1,64M,1m,0\nb,2,1G,0:02:00,5\n")
    flags = "--cwd {dir} --cpus {cpus} --memory {mem} --timeout {time} --priority {pri}"
    flags += " --name row{#} --env WORD=<{dir}> --stdout logs/{#}.out --stderr {dir}.err"
    job = "echo $WORD $OMP_NUM_THREADS; echo {dir} >>../starts; basename $PWD >&2"
    assert output(f"-j2 --state state --table t.csv {flags} --shell -- '{job}'") == b""
    assert (lines("a/logs/1.out"), lines("b/logs/2.out")) == (["<a> 1"], ["<b> 2"])
    assert (lines("a/a.err"), lines("starts")) == (["a"], ["b", "a"])
    shown = cli.sexton("show 2 --json --state state").stdout.replace(b" ", b"")
    for field in (b'"name":"row2"', b'"memory":1073741824', b'"timeout":120', b'"priority":5'):
        assert field in shown
    assert output("--env SEED={} -- sh -c 'echo $SEED' {} ::: 7") == b"7\n"
    assert output("-j1 --env SLOT={%} -- sh -c 'echo $SLOT' ::: a") == b"1\n"


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--memory {mem}", "'t.csv', line 4, column 'mem'"),
        ("--cpus {cpus}", "'t.csv', line 3, column 'cpus': its job needs 64 CPUs"),
        ("--stdout log", "inputs 1 and 2 would both write their output to"),
        ("--stdout {mem}.log", "inputs 1 and 2 would both write their output to"),
        ("--results t.csv", "holds the inputs"),
        ("--results ./link.csv", "holds the inputs"),
        ("--results t.csv/out.csv", "cannot write 't.csv/out.csv'"),
    ],
)
def test_bad_input_is_refused_before_any_job_starts(flags, complaint):
    Path("t.csv").write_text(table := "n,mem,cpus\n1,1M,1\n2,1M,64\n3,lots,1\n")
    os.symlink("t.csv", "link.csv")
    assert complaint in refused(f"run -j2 --table t.csv {flags} -- touch ran{{n}}")
    assert (sorted(os.listdir()), Path("t.csv").read_text()) == (["link.csv", "t.csv"], table)


@pytest.mark.parametrize(("row", "complaint"), [(b"2,lots", "lots"), (b"2,64", "needs 64 CPUs")])
def test_a_bad_cell_from_a_pipe_ends_the_input_there(row, complaint):
    line = "run -j2 --table - --cpus {cpus} --results out.csv -- touch ran{n}"
    done = cli.sexton(line, input=b"n,cpus\n1,1\n%s\n3,1\n" % row)
    said = "\n".join(complaints(done))
    assert done.returncode == 2 and "line 3, column 'cpus'" in said and complaint in said
    assert columns("n", "state") == [("1", "done")]
    procs.until(lambda: not procs.below())
