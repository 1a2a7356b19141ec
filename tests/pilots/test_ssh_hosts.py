"""Any host that `ssh` reaches: whatever its shell and the user's settings, tunnel, and install."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import clusters
import pytest
from clusters import WITH_DAEMON, await_sleepers
from hosts import Hosts
from support import cli, procs

from sexton.engines import own_copy


@pytest.fixture
def hosts(ssh, tmp_path, temporary):
    return Hosts(tmp_path, temporary)


def program(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def test_set_up_lines_run_in_the_users_login_shell(hosts, pool):
    sh = 'echo hello; read line; module() { export LOADED="$2"; }'
    logins = {
        "sh": (".profile", sh),
        "bash": (".bash_profile", sh),
        "zsh": (".zprofile", sh),
        "tcsh": (".login", "echo hello; alias module 'setenv LOADED \\!:2'"),
        "fish": (
            ".config/fish/config.fish",
            "printf hello; status is-login; and function module; set -gx LOADED $argv[2]; end",
        ),
    }
    for shell, (name, text) in logins.items():
        path = hosts.add(f"on-{shell}", shell=shutil.which(shell)) / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    names = [f"on-{shell}" for shell in logins]
    options = {"args": hosts.args, "tunnel": True, "cpus": 1}
    pool.add_pilot("ssh", hosts=names, setup=["module load 'gcc é'", "umask 27"], **options)
    done = pool.options(nodes=5).command('echo "$(hostname) $LOADED ${HOME##*/on-}"').result(60)
    wanted = [f"on-{shell} gcc é {shell}/home" for shell in logins]
    assert sorted(done.stdout.decode().splitlines()) == sorted(wanted)

    failing = [pool.add_pilot("ssh", host=name, setup=["true", "("], **options) for name in names]
    for pilot in failing:
        assert (pilot.wait(30), pilot.reason[-25:]) == ("failed", "the set-up line failed: (")


def test_a_kill_lets_login_files_release_their_locks(hosts, pool):
    home = hosts.add("lab")
    (home / ".profile").write_text("touch lock; sleep 1; rm lock\n")
    pilot = pool.add_pilot("ssh", host="lab", args=hosts.args, setup=clusters.SLEEP)
    procs.until(lambda: os.listdir(home) != [".profile"])
    pilot.kill()
    assert (pilot.wait(30), os.listdir(home)) == ("killed", [".profile"])


def test_the_users_settings_and_sessions_are_left_alone(ssh, hosts, pool, tmp_path):
    with clusters.closed_port() as taken:
        hosts.configure(
            "ControlMaster auto\nControlPath /run/cluster/master-%n\nRequestTTY force\n"
            "RemoteCommand tmux\nStdinNull yes\nSessionType none\nForkAfterAuthentication yes\n"
            f"PermitLocalCommand yes\nLocalCommand touch {tmp_path}/ran\n"
            f"ExitOnForwardFailure yes\nLocalForward 127.0.0.1:{taken} 127.0.0.1:{taken}\n"
            "Host node1\nProxyJump node2"
        )
        pilot = pool.add_pilot("ssh", **ssh.options(args=hosts.args))
        assert pool.command("hostname").result(30).stdout == b"node1\n"
    assert not [*Path("/run/cluster").glob("master-*"), *tmp_path.glob("ran")]
    pilot.kill()
    assert pilot.wait(30) == "killed"

    # As after a login with two factors, only the user's master can get in.
    socket = Path("/run/cluster/master-node1")
    with subprocess.Popen(["ssh", "-MN", "-S", socket, "node1"]) as master:
        try:
            procs.until(socket.exists)
            args = [*hosts.args, "-oPubkeyAuthentication=no", "-oProxyJump=none"]
            for stop, state in (("cancel", "done"), ("kill", "killed")):
                pilot = pool.add_pilot("ssh", **ssh.options(args=args, tunnel=True))
                job = pool.options(grace=0.1).command(WITH_DAEMON)
                await_sleepers(2)
                getattr(pilot, stop)()
                assert (pilot.wait(30), job.wait(5), master.poll()) == (state, "cancelled", None)
                ssh.assert_gone()
        finally:
            master.terminate()
    refused = pool.add_pilot("ssh", **ssh.options(args=args))
    assert refused.wait(30) == "failed"
    assert "cannot log in to node1: root@node1: Permission denied" in refused.reason


def test_logins_that_a_jump_host_drops_are_tried_again(hosts, pool, tmp_path, wrap):
    # This ssh is too old for one of sexton's options.
    complaint = "command-line: line 0: Bad configuration option: stdinnull"
    wrap("ssh", f'case "$*" in *StdinNull*) echo {complaint} >&2; exit 255;; esac')
    hosts.configure(
        "Host jump\nHostName node1\nPort 2222\nHostKeyAlias node1\n"
        "Host lab*\nHostName node2\nProxyJump jump"
    )
    log, arrived = tmp_path / "jump.log", tmp_path / "arrived"
    arrived.touch()
    settings = Path("/etc/ssh/sshd_config").read_text().replace("Startups 100", "Startups 2")
    (config := tmp_path / "sshd_config").write_text(
        f"{settings}ListenAddress node1:2222\nPidFile none\n"
    )
    with subprocess.Popen(["/usr/sbin/sshd", "-D", f"-E{log}", f"-f{config}"]) as jump:
        try:
            python = program(tmp_path / "python", f"read ticket; echo >>{arrived}; read word")
            names = [f"lab{n}" for n in range(6)]
            pilot = pool.add_pilot("ssh", hosts=names, args=hosts.args, python=python)
            procs.until(lambda: len(arrived.read_text()) == 6 or pilot.state != "pending", 60)
            assert pilot.state == "pending", pilot.reason
            pilot.cancel()
            assert pilot.wait(30) == "done"
        finally:
            jump.terminate()
    assert "past MaxStartups" in log.read_text()


def test_bare_hosts_with_no_route_work_through_a_restart(hosts, service, tmp_path):
    home = hosts.add("lab1", bare=True)
    hosts.add("lab2", bare=True, home=home)
    # The hosts' own versions of sexton's dependencies, which must not be used.
    packages = home / ".local/lib/python{}.{}/site-packages".format(*sys.version_info)
    packages.mkdir(parents=True)
    (packages / "msgspec.py").write_text("raise ImportError('too old')")
    (home / "random.py").write_text("raise ImportError('not the standard one')")
    controller = service.up("-j0")
    add = f"pilot add ssh --tunnel --install --cpus 1 --arg=-F{hosts.config} --host"
    service.ok(add, "lab1,lab2")
    service.ok(add, "lab1")
    clusters.await_pilot(service, 1, "running")
    script = """if True:
        import os, sexton
        def work(data):
            return data[::-1], sexton.__file__, os.environ["HOME"]
        with sexton.connect() as pool:
            data = os.urandom(8 << 20)
            back, *places = pool.submit(work, data).result(60)
            print(back == data[::-1], *places)
    """
    printed = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    procs.until(lambda: len(service.json("nodes")) == 3)
    (copy,) = (home / ".cache/sexton").iterdir()
    assert printed == ["True", f"{copy}/sexton/__init__.py", str(home)]
    for name, path in own_copy.find()[1]:
        assert os.access(copy / name, os.X_OK) == os.access(path, os.X_OK), name

    job = service.submit(f"{cli.wait_for_file('go')}; hostname")
    service.until(job, "running")
    os.kill(controller, signal.SIGKILL)
    (tmp_path / "go").touch()
    service.up("-j0")
    service.until(job, "done")
    assert service.ok(f"logs {job}") in ("lab1\n", "lab2\n")
    service.ok("pilot cancel 1 2")
    assert clusters.of_pilots() == []

    # A cleaner has been at the copy.
    (copy / "sexton/mains/agent.py").unlink()
    service.ok(add, "lab2")
    clusters.await_pilot(service, 3, "running")
    assert list(copy.parent.iterdir()) == [copy]


def test_a_tunnel_ends_with_a_frozen_agent_or_a_dead_controller(hosts, pool):
    hosts.add("lab")
    options = f"--pilot ssh --pilot-host lab --pilot-tunnel --pilot-arg=-F{hosts.config}"
    pilot = pool.add_pilot("ssh", host="lab", args=hosts.args, tunnel=True)
    pool.options(grace="1h").command(WITH_DAEMON)
    await_sleepers(2)
    os.kill(pool.nodes()[0]["pid"], signal.SIGSTOP)
    pilot.kill()
    assert (pilot.wait(30), clusters.of_pilots()) == ("killed", [])

    others = procs.running("sexton.mains.early.private")
    with cli.started(f"run {options} -- {clusters.SLEEP}") as run:
        await_sleepers(1)
        for pid in set(procs.running("sexton.mains.early.private")) - set(others):
            os.kill(pid, signal.SIGKILL)
        assert run.wait(30) != 0
    procs.until(lambda: not clusters.of_pilots() and not procs.running("tended.tend("))


def test_a_host_that_cannot_serve_says_why(hosts, pool, tmp_path):
    (tmp_path / "small").mkdir()
    small = f"mount -t tmpfs -o size=1m tmpfs {tmp_path}/small"
    home = hosts.add("bare", bare=True, mounts=small)
    (home / ".profile").write_text("exec true\n")
    old = program(home / "old", "echo 3.6")
    alien = program(tmp_path / "alien", f'exec setarch linux32 {sys._base_executable} "$@"')
    cases = {
        f"bare has no {sys.executable}; name its Python": {},
        f"({old} is Python 3.6); install one": {"install": True, "python": "~/old"},
        "so it cannot run a copy from Linux": {"install": True, "python": alien},
        "small/sexton on bare: No space left on device; make room": {
            "install": True,
            "setup": f"export XDG_CACHE_HOME={tmp_path}/small",
        },
        "cannot run with -N": {"args": ["-N"]},
    }
    options = {"host": "bare", "args": hosts.args, "tunnel": True}
    pilots = {words: pool.add_pilot("ssh", **options | more) for words, more in cases.items()}
    for words, pilot in pilots.items():
        assert (pilot.wait(60), words in pilot.reason) == ("failed", True), pilot.reason
    assert sorted(os.listdir(home)) == [".profile", "old"]
