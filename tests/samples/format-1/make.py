"""Made `state`, with the first release of format 1. The sample is never made again.

    sudo python tests/samples/format-1/make.py

Namespaces and a bare environment keep all of the machine out of it.
The service is killed with jobs running, so the journal's log is part of the sample.
"""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import sexton

HERE = Path(__file__).resolve().parent
STATE = Path("/run/state")
BOOT = "00000000-0000-0000-0000-000000000000"


def command(*words):
    subprocess.run([sys.executable, "-m", "sexton", *words], check=True)


def submit(pool):
    def sh(script, **options):
        return pool.options(**options).command(script)

    ended = [
        sh("echo out; echo err >&2", key="greeting"),
        sh("exit 3", name="fails", retries=1),
        sh("head -c 70000 /dev/zero | tr '\\0' x", name="large"),
        pool.submit(divmod, 7, 2),
    ]
    for job in ended:
        job.wait()
    running = sh("exec sleep 600", name="running")
    again = sh("test -e /run/boot && exec sleep 600; echo again", name="again", reentrant=True)
    while {running.state, again.state} != {"running"}:
        time.sleep(0.01)
    cancelled = sh("true", name="cancelled")
    cancelled.cancel()
    cancelled.wait()
    queued = sh('echo "$WORD"', name="queued", env={"WORD": "kept"}, priority=2, timeout=600)
    assert sh("echo later", name="waiting", after=[queued]).id == 9


def make():
    os.chdir("/")
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/run"], check=True)
    Path("/run/boot").write_text(f"{BOOT}\n")
    subprocess.run(["mount", "--bind", "/run/boot", "/proc/sys/kernel/random/boot_id"], check=True)
    subprocess.run(["hostname", "sample"], check=True)
    os.environ.clear()
    os.environ.update(PATH="/usr/bin:/bin", TMPDIR="/run")
    command("up", "-j2", "--memory", "1G", "--gpus", "0", "--state", STATE)

    # A job's record names its client's Python and import path.
    os.symlink(sys.prefix, "/run/python")
    sys.executable, sys.argv[:] = "/run/python/bin/python", []
    for number, entry in enumerate(sys.path):
        sys.path[number] = f"/run/path{number}"
        os.symlink(entry, sys.path[number])
    submit(sexton.connect(STATE))

    os.kill(-1, signal.SIGKILL)  # all others in this namespace
    shutil.rmtree(HERE / "state", ignore_errors=True)
    shutil.copytree(STATE / "blobs", HERE / "state/blobs")
    for name in ("journal.db", "journal.db-wal", "journal.db.commits"):
        shutil.copy(STATE / name, HERE / "state")
    os._exit(0)


if __name__ == "__main__":
    if os.getpid() == 1:
        make()
    spaces = ["--mount", "--pid", "--uts", "--net", "--fork", "--mount-proc"]
    sys.exit(subprocess.call(["unshare", *spaces, sys.executable, HERE / "make.py"]))
