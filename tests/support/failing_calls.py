"""Makes each call that needs a process, a thread or a descriptor fail, at each place that makes it.

It runs first in each of sexton's processes. A place is the call and sexton's innermost frames. Its
first tries fail, in whichever process they come. Directories count them, as those take no
descriptor. The seed chooses the errno, and how many tries fail.
"""

import builtins
import errno
import importlib._bootstrap_external as importing
import io
import os
import select
import socket
import subprocess
import sys
import threading
import zlib

_OF_FILES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_OF_PROCESSES = (errno.EAGAIN, errno.ENOMEM)
_CALLS = [
    ("fork", os, "fork", _OF_PROCESSES),
    ("spawn", os, "posix_spawn", _OF_PROCESSES),
    ("spawn", os, "posix_spawnp", _OF_PROCESSES),
    ("spawn", subprocess.Popen, "_execute_child", _OF_PROCESSES),
    ("thread", threading.Thread, "start", (errno.EAGAIN,)),
    ("open", os, "open", _OF_FILES),
    ("open", builtins, "open", _OF_FILES),
    ("open", io, "open", _OF_FILES),
    ("open", os, "listdir", _OF_FILES),
    ("open", os, "scandir", _OF_FILES),
    ("open", os, "dup", _OF_FILES),
    ("open", os, "pidfd_open", _OF_FILES),
    ("open", select, "epoll", _OF_FILES),
    ("import", importing.SourceFileLoader, "get_code", _OF_FILES),
    ("pipe", os, "pipe", _OF_FILES),
    ("pipe", socket, "socketpair", _OF_FILES),
    ("send", socket, "send_fds", (errno.ETOOMANYREFS, errno.ENOMEM)),
    ("send", socket.socket, "connect", (errno.ENOMEM,)),
    ("accept", socket.socket, "accept", _OF_FILES),
]
_ROLES = {
    "worker/main.py:_serve": "worker",
    "worker/main.py:_work": "worker",
    "contain/forkserver.py:_run_keeper": "keeper",
    "contain/forkserver.py:serve": "server",
}


def _place():
    """None in what is the user's: a call, an initializer, or a client."""
    package = sys.modules["sexton"].__path__[0] + "/"
    frames, frame = [], sys._getframe(2)
    while frame:
        path = frame.f_code.co_filename
        if path.startswith(package) and not path.endswith("/shortage.py"):
            frames.append((path.removeprefix(package), frame.f_code.co_name, frame.f_lineno))
        elif os.path.basename(path).startswith("test_"):
            return None
        frame = frame.f_back
    if not frames or any(path.startswith("client/") for path, _, _ in frames):
        return None
    roles = (_ROLES.get(f"{path}:{function}") for path, function, _ in frames)
    role = (
        next(filter(None, roles), None)
        or sys.orig_argv[-1].split("import_main('sexton.")[1].split("'")[0]
    )
    return role, *(f"{path.replace('/', '.')}:{line}" for path, _, line in frames[:3])


def _failing(kind, original, codes, directory, seed):
    def call(*args, **kwargs):
        if place := _place():
            name = " ".join([kind, *place])
            choice = zlib.crc32(f"{seed} {name}".encode())
            for count in range(1 + choice // 7 % 2):
                try:
                    os.mkdir(f"{directory}/{name} {count}")
                except FileExistsError:
                    continue
                if kind == "thread":
                    raise RuntimeError("can't start new thread")
                raise OSError(code := codes[choice % len(codes)], os.strerror(code))
        return original(*args, **kwargs)

    return call


def install(directory, seed):
    from sexton.contain import shortage

    shortage._MAX_GAP_S = 0.02  # the failures come in a long row
    for kind, owner, name, codes in _CALLS:
        if hasattr(owner, name):
            setattr(owner, name, _failing(kind, getattr(owner, name), codes, directory, seed))
    shortage._open = os.open
