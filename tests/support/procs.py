"""Looks at processes through /proc, sharing no code with what is tested."""

import contextlib
import os
import time
from pathlib import Path


def until(condition, timeout=30):
    """Waits for a condition, and returns its value."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < timeout, "the condition never came true"
        time.sleep(min(0.003 + waited / 10, 0.1))  # other tests can use the CPU
    return value


def _read(pid, name):
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:
        return b""


def _stat(pid):
    return _read(pid, "stat").rpartition(b")")[2].decode().split()


def state(pid):
    return (_stat(pid) or ["X"])[0]


def alive(pid):
    fields = _stat(pid)
    return bool(fields) and (fields[0] not in "ZX" or int(fields[17]) > 1)


def parent(pid):
    return int(_stat(pid)[1])


def command(pid):
    return os.fsdecode(_read(pid, "cmdline")).replace("\0", " ").strip()


def below(root=None):
    """The live descendants. The test run is a subreaper, so no process escapes its own list."""
    parents = {int(name): _stat(name) for name in os.listdir("/proc") if name.isdigit()}
    found = [root or os.getpid()]
    for pid in found:
        found += [child for child, fields in parents.items() if fields and int(fields[1]) == pid]
    return [pid for pid in found[1:] if alive(pid)]


def outer_pid(own):
    """Of the live descendant that knows itself by this pid, perhaps in a namespace of its own."""
    pids = {
        pid: _read(pid, "status").partition(b"NSpid:")[2].partition(b"\n")[0] for pid in below()
    }
    return next((pid for pid, line in pids.items() if line.split()[-1:] == [b"%d" % own]), own)


def running(text, root=None):
    """The live descendants whose command line holds the text."""
    return [pid for pid in below(root) if text in command(pid)]


@contextlib.contextmanager
def outwaiting_multiprocessing():
    """Its resource tracker and fork server end a moment after the program that started them."""
    before = set(below())
    yield
    # One that is exiting has no command line any more.
    new = set(below()) - before
    ending = [pid for pid in new if "multiprocessing" in (command(pid) or "multiprocessing")]
    until(lambda: not any(map(alive, ending)))


def descriptors():
    found = {}
    for fd in os.listdir("/proc/self/fd"):
        try:
            found[fd] = os.readlink(f"/proc/self/fd/{fd}")
        except FileNotFoundError:
            continue  # the one that listed the directory
    return found


def peak_memory(pid):
    """In bytes."""
    return int(_read(pid, "status").partition(b"VmHWM:")[2].split()[0]) << 10
