"""What the scripts that make samples share.

Namespaces and a bare environment keep all of the machine out of a sample.
The service is killed with jobs running, so the journal's log is part of it.
"""

import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import sexton

STATE = Path("/run/state")
BOOT = "00000000-0000-0000-0000-000000000000"


def start(line):
    """Starts a command of sexton's with this process's import path, which a job's record names."""
    main = f"import runpy, sys; sys.path[:] = {sys.path!r}; runpy.run_module('sexton')"
    name, *words = shlex.split(line)
    return subprocess.Popen([sys.executable, "-c", main, name, "--state", STATE, *words])


def command(line):
    assert start(line).wait() == 0


def connect():
    command("up -j2 --memory 1G --gpus 0")
    return sexton.connect(STATE)


def _make(folder, submit):
    os.chdir("/")
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/run"], check=True)
    Path("/run/boot").write_text(f"{BOOT}\n")
    subprocess.run(["mount", "--bind", "/run/boot", "/proc/sys/kernel/random/boot_id"], check=True)
    subprocess.run(["hostname", "sample"], check=True)
    os.environ.clear()
    os.environ.update(PATH="/usr/bin:/bin", TMPDIR="/run")

    # A job's record names its client's Python and import path.
    os.symlink(sys.prefix, "/run/python")
    sys.executable, sys.argv[:] = "/run/python/bin/python", []
    for number, entry in enumerate(sys.path):
        os.mkdir(f"/run/path{number}")
        sys.path[number] = f"/run/path{number}/site-packages"  # or the modules would be stored
        os.symlink(entry, sys.path[number])
    submit()

    os.kill(-1, signal.SIGKILL)  # all others in this namespace
    shutil.rmtree(folder / "state", ignore_errors=True)
    shutil.copytree(STATE / "blobs", folder / "state/blobs")
    for name in ("journal.db", "journal.db-wal", "journal.db.commits"):
        shutil.copy(STATE / name, folder / "state")
    os._exit(0)


def main(script, submit):
    """Runs the script again in namespaces, where `submit` fills the state directory."""
    script = Path(script).resolve()
    if os.getpid() == 1:
        _make(script.parent, submit)
    spaces = ["--mount", "--pid", "--uts", "--net", "--fork", "--mount-proc"]
    sys.exit(subprocess.call(["unshare", *spaces, sys.executable, script]))
