"""`sexton top`, on a real terminal and in a pipe."""

import os
import re
import signal
import subprocess
from pathlib import Path

from support import cli, procs, tmux
from support.unkillable import MAY_NOT_KILL, UNKILLABLE, needs_root

from sexton.cli.output import top_frame

HOSTILE = "\x1b]2;owned\x07\x1b[2J\x9b1m\r[red]x"
COLOUR = re.compile(r"\x1b\[(\d+;)*([349][0-8]|10\d)(;\d+)*m")


def busy(service):
    """One job has failed and is being cleaned up after, one runs, and one waits."""
    service.up(f"-j2 --name here --housekeeping '{cli.wait_for_file('$SEXTON_STATE/clean')}'")
    failing = f"{cli.wait_for_file('go')}; exit 3"
    service.ok("submit --name", HOSTILE, "--", "sh", "-c", "{}", ":::", failing, *["sleep 600"] * 2)
    Path("go").touch()
    procs.until(lambda: (jobs := service.json("status")["jobs"])["failed"] == jobs["running"] == 1)


def test_it_follows_the_service_through_trouble_and_gives_the_terminal_back(service):
    busy(service)
    with tmux.terminal() as terminal:
        terminal.enter("sexton top; echo status=$?")
        screen = terminal.expect("1 failed  1 running  1 queued", "33%  1/3", "2/2")
        assert "job 3 waits for 1 CPU, held by job 1 (housekeeping), 2" in screen
        assert "! housekeeping  job 1 holds cpus=1 on here" in screen
        assert r"\x1b]2;owned\x07\x1b[2J\x9b1m\r[red]x" in screen
        assert terminal.ask("pane_title") != "owned"
        assert COLOUR.search(terminal.screen("-e"))

        (service.state / "clean").touch()
        service.ok("drain here --reason", HOSTILE)
        terminal.expect(r"! draining  node here: \x1b]2", without="housekeeping")
        terminal.tmux("resize-window", "-x", 50, "-y", 8)
        terminal.expect("q quits", "ATTENTION")
        terminal.tmux("resize-window", "-x", 80, "-y", 24)

        os.kill(service.json("status")["controller"]["pid"], signal.SIGKILL)
        terminal.expect("! stopped", without="running")
        service.up()
        terminal.expect("running", "[red]x", without="stopped")
        terminal.keys("q")
        terminal.expect("status=0", without="q quits")
        assert (terminal.ask("cursor_flag"), terminal.ask("wrap_flag")) == ("1", "1")
        terminal.type("echoed")
        terminal.expect("$ echoed")


def test_keys_work_while_the_controller_is_frozen_and_colour_can_be_refused(service):
    with tmux.terminal() as terminal:
        terminal.enter("NO_COLOR=1 sexton top")
        terminal.expect("no service runs")
        pid = service.up()
        service.submit("sleep 600")
        terminal.expect("1 running")
        assert not COLOUR.search(terminal.screen("-e"))
        os.kill(pid, signal.SIGSTOP)
        try:
            terminal.keys("C-z")
            terminal.expect("Stopped", without="q quits")
            terminal.enter("fg; echo status=$?")
            terminal.expect("has not answered")
            terminal.keys("C-c")
            terminal.expect("status=0", without="q quits")
        finally:
            os.kill(pid, signal.SIGCONT)


def test_a_pipe_gets_one_plain_frame_and_any_size_fits(service):
    absent = cli.sexton("top")
    assert (absent.returncode, absent.stdout) == (2, b"")
    assert b"no service runs" in absent.stderr
    busy(service)
    for line in ("top", "list"):
        text = service.ok(line, env=os.environ | {"FORCE_COLOR": "1"})
        assert text.isascii() and text.replace("\n", "").isprintable() and "[red]x" in text
    view = service.json("top")
    (service.state / "clean").touch()
    assert [job["id"] for job in view["housekeeping"] + view["running"]] == [1, 2]
    assert view["running"][0]["age"] > 0 and view["time_left"] == 2 / view["rate"]

    view["running"] = [view["running"][0] | {"name": "長" * 99 + HOSTILE}] * 100
    view["totals"]["running"] = 5000
    for width, height in [(80, 1), (80, 5), (80, 12), (80, 24), (200, 70), (20, 24), (2, 2)]:
        lines = top_frame.frame(view, HOSTILE * 9, width, height, plain=False)
        assert len(lines) <= height and max(line.cell_len for line in lines) <= width
        assert all(line.plain.isprintable() for line in lines)
        if width >= 80 and height >= 24:
            shown = sum("長" in line for line in lines)
            assert len(lines) == height and lines[-1].plain == f"  and {5000 - shown:,} more"


def test_the_answer_is_bounded_and_names_the_first_in_the_queue(service):
    service.up()
    service.ok("submit --cpus 3 --range 1-300 -- true")
    service.ok("submit --cpus 4 --priority 1 -- true")
    view = service.json("top")
    assert (view["next"]["id"], view["live"], view["rate"]) == (301, 301, None)
    assert view["next"]["why"] == "needs 4 CPUs, but the largest node has 2"
    assert len(str(view)) < 2000
    service.ok("cancel 1-200 301")
    view = service.json("top")
    assert (view["next"]["id"], view["rate"]) == (201, None)


@needs_root
def test_a_stuck_job_is_set_apart(service):
    subprocess.run([*MAY_NOT_KILL, *cli.words("up -j1 --name here")], check=True)
    service.ok("submit --grace 0 --", *UNKILLABLE)
    (pid,) = cli.sleepers(1)
    try:
        cli.sexton("kill 1")
        screen = procs.until(lambda: "! stuck" in (text := service.ok("top")) and text)
        assert re.search(rf"! stuck +job 1 on here for \d+:\d\d: pid {pid} outlived", screen)
    finally:
        os.kill(pid, signal.SIGKILL)
    service.until(1, "cancelled")
