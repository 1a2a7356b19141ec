"""`up` and `down`, however they are started and whatever they find."""

import json
import os
import pty
import shlex
import shutil
import signal
import stat
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from support import cli, procs, state_dirs

UP = shlex.join(cli.words("up -j1 --name here"))


def test_several_ups_at_once_make_one_controller(service):
    with ExitStack() as stack:
        ups = [stack.enter_context(cli.started("up -j1 --json")) for _ in range(4)]
        said = [each.communicate(timeout=40) for each in ups]
    assert [each.returncode for each in ups] == [0] * 4, said
    assert len({json.loads(stdout)["controller"]["pid"] for stdout, _ in said}) == 1
    assert len(procs.running("mains.controller")) == len(service.json("nodes")) == 1


def test_up_again_changes_nothing_and_refuses_other_settings(service):
    pid = service.up()
    assert service.up() == service.up("") == pid
    assert "sexton down" in state_dirs.refused("up -j3")
    assert "in use" in state_dirs.refused("up --foreground")
    assert "in use" in state_dirs.refused("run --state", service.state, "--", "true")
    assert service.node("here")["total"]["cpus"] == 2


@pytest.mark.parametrize("script", ["{}", "{} & wait", "nohup {}", "{} <&- >&- 2>&-"])
def test_the_service_outlives_its_terminal(service, script):
    master, terminal = pty.openpty()
    line = f"set -m; {script.format(UP)}; touch returned; read never"
    with subprocess.Popen(["bash", "-c", line], preexec_fn=lambda: os.login_tty(terminal)) as shell:
        os.close(terminal)
        procs.until(Path("returned").exists)
        pid = state_dirs.controller(service.state)
        os.close(master)
        shell.wait(30)
    assert os.readlink(f"/proc/{pid}/cwd") == "/"
    service.submit("grep SigIgn /proc/self/status")
    assert int(service.ok("logs -f 1").split()[1], 16) & 0x7FFFFFFF == 0
    assert service.json("status")["controller"]["pid"] == pid


@pytest.mark.skipif(not shutil.which("tmux"), reason="needs tmux")
def test_the_service_outlives_tmux(service):
    tmux = ["tmux", "-f", "/dev/null", "-S", "tmux.socket"]
    subprocess.run([*tmux, "new", "-d", f"{UP}; touch returned; exec sleep 600"], check=True)
    procs.until(Path("returned").exists)
    subprocess.run([*tmux, "kill-server"], check=True)
    procs.until(lambda: not procs.running("tmux.socket") and not procs.running("sleep 600"))
    service.ok(f"wait {service.submit('true')}")


def test_up_keeps_no_pipe_of_its_caller_open(service):
    ours, theirs = os.pipe()
    service.ok("up -j1", pass_fds=[theirs])
    os.close(theirs)
    with open(ours, "rb", buffering=0) as pipe:
        assert cli.read_line(pipe) == b""


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGINT])
def test_in_the_foreground_a_signal_takes_it_down(service, signum):
    with cli.started("up -j1 --foreground --json") as process:
        assert json.loads(cli.read_line(process.stdout))["controller"]["pid"] == process.pid
        service.submit(state_dirs.STUBBORN, "--grace 0.1")
        cli.sleepers(2)
        process.send_signal(signum)
        assert process.wait(30) == 0
        assert procs.below() == []


def test_down_cancels_kills_at_its_timeout_and_keeps_the_queue(service):
    service.up()
    service.submit(state_dirs.STUBBORN, "--grace 1h")
    service.submit("trap 'touch asked; exit' TERM; sleep 600 & wait")
    cli.sleepers(3)
    service.submit("echo ran >>log")
    with cli.started("down --timeout 1h") as patient:
        procs.until(Path("asked").exists)
        assert service.json("down --timeout 0.1") == {"unsettled": None}
        assert patient.wait(30) == 0
    assert (procs.below(), state_dirs.lines("log")) == ([], [])
    service.up()
    service.ok("wait 3")
    assert [job["state"] for job in service.json("list")] == ["cancelled", "cancelled", "done"]
    assert state_dirs.lines("log") == ["ran"]


def test_down_puts_a_reentrant_job_back_in_the_queue(service):
    service.up()
    service.submit("test -e go || exec sleep 600", "--reentrant")
    cli.sleepers(1)
    service.ok("down")
    Path("go").touch()
    service.up()
    assert service.json("wait 1")[0]["attempts"] == 2


def test_a_later_down_does_not_put_off_an_earlier_timeout(service):
    service.up()
    service.submit(state_dirs.STUBBORN, "--grace 1h")
    cli.sleepers(2)
    with cli.started("down --timeout 2") as first:
        cli.sleepers(1)
        cli.sexton("down --timeout 1h")
        assert first.wait(30) == 0


@pytest.mark.parametrize("fate", ["dead controller", "frozen controller", "frozen agent", "all"])
def test_down_ends_everything_whatever_it_finds(service, fate):
    controller = service.up()
    service.submit(state_dirs.STUBBORN, "--grace 1h")
    cli.sleepers(2)
    if "frozen" in fate:
        os.kill(service.node("here")["pid"] if "agent" in fate else controller, signal.SIGSTOP)
    else:
        state_dirs.kill(*(state_dirs.ours() if fate == "all" else [controller]))
    service.ok("down --timeout 0.1")
    assert procs.below() == []


def test_a_waiter_learns_that_the_service_went_down(service):
    service.up("-j0")
    service.submit("true")
    with cli.started("events -f") as follower:
        cli.read_line(follower.stdout)
        service.ok("down")
        assert follower.wait(30) == 2
        assert b"went down" in follower.stderr.read()


def test_an_agent_can_be_added_later(service):
    service.up("-j0")
    assert "none has joined" in service.job(service.submit("true"))["why"]
    service.up("-j1")
    service.ok("wait 1")


def test_a_service_whose_directory_is_removed_ends(service):
    service.up()
    service.submit("exec sleep 600")
    cli.sleepers(1)
    service.state.rename("moved")
    shutil.rmtree("moved")
    procs.until(lambda: not procs.below())


def test_the_state_is_private_and_no_port_is_open(service):
    service.ok("up -j1", umask=0)
    for path in (service.state, service.state / "journal.db", service.state / "journal.db-wal"):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0
    pid = state_dirs.controller(service.state)
    held = {os.readlink(each) for each in Path(f"/proc/{pid}/fd").iterdir() if each.exists()}
    tcp = [
        line.split()[9]
        for name in ("tcp", "tcp6")
        for line in state_dirs.lines(f"/proc/net/{name}")
    ]
    assert not held & {f"socket:[{inode}]" for inode in tcp}


@state_dirs.root_only
def test_a_second_user_is_refused(service):
    service.up()
    socket = json.loads((service.state / "lock").read_text())["socket"]
    os.chmod(".", 0o755)
    source = f"""
        import os, socket, sys
        import sexton.cli.commands.history, sexton.cli.commands.service, sexton.cli.main
        os.seteuid(65534)
        try:
            socket.socket(socket.AF_UNIX).connect({socket!r})
        except PermissionError:
            sys.argv[1:] = [os.environ["VERB"]]
            sexton.cli.main.main()
    """
    for stop_mode in ("status", "up", "down"):
        other = state_dirs.python(
            source, env=os.environ | {"VERB": stop_mode}, stderr=subprocess.PIPE
        )
        said = other.communicate(timeout=30)[1]
        assert (other.returncode, said.count(b"\n")) == (2, 1), said
        assert b"Permission denied" in said
        assert os.fsencode(service.state) in said
    assert service.json("status")["controller"]["closing"] is False


def test_bad_state_directories_and_flags(service, tmp_path):
    Path("file").touch()
    Path("shared").mkdir()
    Path("shared/notes").touch()
    os.chmod("shared", 0o755)
    for line, words in {
        "up --state file": "not a directory",
        "up --state shared": "other files",
        "up --state ''": "empty",
        "up -j many": "-j",
        "up --listen 7170": "HOST:PORT",
        "up --lease 0": "--lease",
    }.items():
        assert words in state_dirs.refused(line), line
    assert os.listdir("shared") == ["notes"]


def test_a_long_and_odd_path_serves(service, tmp_path):
    service.state = tmp_path / ("é '" + "x" * 200) / os.fsdecode(b"\xff")
    given = {"env": os.environ | {"SEXTON_STATE": str(service.state)}}
    service.ok("up -j1", **given)
    service.ok("submit -- echo hello", **given)
    assert service.ok("logs -f 1", **given) == "hello\n"
    assert "1 done" in service.ok("status", **given)
