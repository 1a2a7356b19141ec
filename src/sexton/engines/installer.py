"""Puts a copy of sexton on an ssh host, unless it is there, and starts the guard from it.

Its text is sent to the host and run by a bare Python, so it imports only the standard library. A
copy appears by a rename, so hosts that share a home never see half of one.
"""

import fcntl
import io
import os
import select
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
import zipfile
from contextlib import suppress
from typing import NoReturn

WANTS_COPY = b"sexton:copy\n"
WANTS_TICKET = b"sexton:ticket\n"

_ON_PATH = "import sys; sys.path.insert(0, {!a}); "
_GUARD = "import sexton.mains.pilot; sexton.mains.pilot.main()"
_CHECK = "import sexton.mains.pilot, sexton.mains.agent, sexton.worker.main, psutil"
_SIZE_BYTES = 8
_ABANDONED_S = 86400


def platform() -> str:
    """Compiled modules run where this is the same."""
    return f"{os.uname().sysname} {os.uname().machine} ({sysconfig.get_config_var('SOABI')})"


def pack(files: list[tuple[str, str]]) -> bytes:
    """On the controller's machine. Takes the name and the path of each file."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(
        buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False
    ) as archive:
        for name, path in files:
            archive.write(path, name)
    return buffer.tell().to_bytes(_SIZE_BYTES) + buffer.getvalue()


def _fail(text: str) -> NoReturn:
    print(f"sexton: {text}", file=sys.stderr)
    sys.exit(2)


def _read(size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        data += (piece := os.read(0, min(size - len(data), 1 << 20)))
        if not piece:
            sys.exit(0)  # the pilot was stopped
    return bytes(data)


def _is_whole(copy: str, manifest: str) -> bool:
    """A cleaner of caches may have removed some of it."""
    with suppress(OSError), open(f"{copy}/{manifest}", "rb") as file:
        names = file.read().splitlines()
        return bool(names) and all(os.path.exists(os.fsencode(f"{copy}/") + n) for n in names)
    return False


def _await_lock(lock: io.BufferedWriter) -> None:
    """It only saves sending the same twice, so a file system without locks will do."""
    while True:
        try:
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if select.select([0], [], [], 0.1)[0]:
                sys.exit(0)  # the pilot was stopped
        except OSError:
            return None


def _unpack(data: bytes, directory: str, manifest: str) -> None:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for member in archive.infolist():
            path = archive.extract(member, directory)
            if member.external_attr >> 16 & 0o100:
                os.chmod(path, 0o755)
        with open(f"{directory}/{manifest}", "wb") as file:
            file.write(os.fsencode("\n".join(archive.namelist())))


def _check(directory: str) -> None:
    argv = [sys.executable, "-P", "-c", _ON_PATH.format(directory) + _CHECK]
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode:
        cause = os.fsdecode(done.stderr).strip().rpartition("\n")[2] or "it crashed"
        where = f"{sys.executable} on {os.uname().nodename}"
        _fail(f"{where} cannot load this machine's sexton ({cause}); install sexton there instead")


def _install(copy: str, manifest: str) -> None:
    parent, name = os.path.split(copy)
    for other in os.scandir(parent):
        with suppress(OSError):
            if other.name.endswith(".part") and other.stat().st_mtime < time.time() - _ABANDONED_S:
                shutil.rmtree(other.path)
    with tempfile.TemporaryDirectory(".part", name, parent, ignore_cleanup_errors=True) as part:
        os.write(1, b"\n" + WANTS_COPY)
        _unpack(_read(int.from_bytes(_read(_SIZE_BYTES))), f"{part}/new", manifest)
        _check(f"{part}/new")
        if not _is_whole(copy, manifest):
            with suppress(FileNotFoundError):
                os.rename(copy, f"{part}/damaged")
            try:
                os.rename(f"{part}/new", copy)
            except OSError:
                if not _is_whole(copy, manifest):  # or else another host was first
                    raise


def main(name: str, manifest: str, wanted_platform: str, rank: str) -> NoReturn:
    host = os.uname().nodename
    if platform() != wanted_platform:
        _fail(
            f"{host} is {platform()}, so it cannot run a copy from {wanted_platform}; "
            "install sexton there, and name that Python in place of install"
        )
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    copy = os.path.abspath(f"{cache}/sexton/{name}")
    try:
        if not _is_whole(copy, manifest):
            os.makedirs(os.path.dirname(copy), 0o700, exist_ok=True)
            with open(f"{copy}.lock", "ab") as lock:
                _await_lock(lock)
                try:
                    if not _is_whole(copy, manifest):
                        _install(copy, manifest)
                finally:
                    with suppress(OSError):
                        os.unlink(lock.name)
    except OSError as error:
        _fail(
            f"cannot copy sexton to {os.path.dirname(copy)} on {host}: {error.strerror}; "
            "make room there, or set XDG_CACHE_HOME in a set-up line"
        )
    os.write(1, b"\n" + WANTS_TICKET)
    os.execv(
        sys.executable, [sys.executable, "-P", "-c", _ON_PATH.format(copy) + _GUARD, rank, "-"]
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
