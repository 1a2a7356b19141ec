"""Compresses Python's standard library, beside a job that hangs and one that leaves a daemon."""

import lzma
import os
import subprocess
import sysconfig
import time
from pathlib import Path

import sexton


def compress(path):
    data = path.read_bytes()
    return len(data), len(lzma.compress(data, preset=1))


def leave_a_daemon():
    """Its own session, a parent that exits, and deaf to SIGTERM."""
    script = "trap '' TERM; sleep 1000 >/dev/null & echo $!"
    return int(subprocess.check_output(["sh", "-c", script], start_new_session=True))


def exists(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


library = Path(sysconfig.get_path("stdlib"))
files = [path for path in library.rglob("*.py") if "site-packages" not in path.parts]

with sexton.Pool() as pool:
    began = time.monotonic()
    hung = pool.options(name="hung", timeout="1s").command("sleep 1000")
    untidy = pool.options(grace="0.5s").submit(leave_a_daemon)
    before, after = map(sum, zip(*pool.map(compress, files), strict=True))
    print(f"Compressed {len(files):,} files from {before / 1e6:.1f} MB to {after / 1e6:.1f} MB")
    print(f"  in {time.monotonic() - began:.1f} s, on {pool}")

    print(f"The hung job is {hung.wait()}: {hung.exception()}")

    daemon = untidy.result()
    print(f"The untidy job is {untidy.state}, and {untidy.leftovers} leftover was swept")
    print(f"  its daemon, pid {daemon}, is {'STILL THERE' if exists(daemon) else 'gone'}")
