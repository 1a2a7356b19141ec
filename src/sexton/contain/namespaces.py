"""Starts a keeper as the first process of a PID namespace, with a /proc to match.

Without CAP_SYS_ADMIN that takes a user namespace too, in which only the user's own ids are mapped.
The keeper then gives up the powers that it got there, so its jobs have none.
"""

import errno
import marshal
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from sexton.contain import libc, linux, shortage, spawn

_NEWNS, _NEWUSER, _NEWPID = 0x00020000, 0x10000000, 0x20000000
_MS_NOSUID, _MS_NODEV, _MS_NOEXEC, _MS_REC, _MS_SLAVE = 2, 4, 8, 1 << 14, 1 << 19
_CAPABILITY_VERSION = 0x20080522
_GOLDEN_RATIO = 0.6180339887498949
_FIRST_PID = 300  # the kernel's own choice, when pids wrap around
# Each setting, and the value with which it forbids.
_SETTINGS = (
    ("user.max_pid_namespaces", "0"),
    ("user.max_mnt_namespaces", "0"),
    ("user.max_user_namespaces", "0"),
    ("kernel.unprivileged_userns_clone", "0"),
    ("kernel.apparmor_restrict_unprivileged_userns", "1"),
)
_UNSHARE, _MAP, _MOUNT = "make the namespaces", "map the user's ids", "mount /proc"

# The /proc of everybody else, while a keeper's own covers it.
_outer_fd: int | None = None


def _read(path: str) -> str:
    with suppress(OSError), open(path) as file:
        return file.read().strip()
    return ""


def _write(path: str, text: str) -> None:
    with open(path, "wb", buffering=0) as file:
        file.write(text.encode())


@contextmanager
def _step(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, name) from None


def _unshare() -> bool:
    """Returns whether it took a user namespace."""
    user, group = os.geteuid(), os.getegid()
    with _step(_UNSHARE):
        with suppress(PermissionError):
            libc.call("unshare", _NEWPID | _NEWNS)
            return False
        libc.call("unshare", _NEWUSER | _NEWPID | _NEWNS)
    with _step(_MAP):
        _write("/proc/self/setgroups", "deny")
        _write("/proc/self/uid_map", f"{user} {user} 1")
        _write("/proc/self/gid_map", f"{group} {group} 1")
    return True


def _set_up(has_user_namespace: bool) -> int:
    """In the first process. Returns its outer pid."""
    global _outer_fd
    _outer_fd = os.open("/proc", os.O_RDONLY)
    pid = int(os.readlink("/proc/self"))
    with _step(_MOUNT):
        # New mounts of the machine, such as automounted homes, come in. Ours does not go out.
        libc.call("mount", None, b"/", None, _MS_REC | _MS_SLAVE, None)
        libc.call("mount", b"proc", b"/proc", b"proc", _MS_NOSUID | _MS_NODEV | _MS_NOEXEC, None)
    # Programs name files after their pids, so keepers begin at numbers that lie far apart.
    with suppress(OSError, ValueError):
        room = int(_read("/proc/sys/kernel/pid_max")) - _FIRST_PID
        first = _FIRST_PID + int(pid * _GOLDEN_RATIO % 1 * room)
        _write("/proc/sys/kernel/ns_last_pid", str(first))
    if has_user_namespace:
        header = _CAPABILITY_VERSION.to_bytes(4, sys.byteorder) + bytes(4)
        libc.call("capset", header, bytes(24))
    return pid


def fork() -> int:
    """As `os.fork`, in a subreaper. An error's `filename` is the step that failed.

    Only the children of a process can enter its new PID namespace. So a first child makes that,
    forks the keeper and exits, which leaves the keeper to the caller.
    """
    read_end, write_end = os.pipe()
    with open(read_end, "rb", buffering=0) as pipe:
        try:
            if (first := os.fork()) == 0:
                _start_keeper(write_end)
                return 0
        finally:
            os.close(write_end)
        answer = pipe.read(4096)
    os.waitpid(first, 0)
    match marshal.loads(answer) if answer else (errno.ESRCH, None):
        case int(pid):
            return pid
        case (errno.ENOSPC, step) if not _forbidding_setting():
            limits = "user.max_user_namespaces, max_pid_namespaces or max_mnt_namespaces"
            raise shortage.Unavailable(f"the limit on namespaces is reached ({limits})")
        case (code, step):
            raise OSError(code, os.strerror(code), step)
    raise AssertionError(answer)


def _start_keeper(answer_fd: int) -> None:
    """It returns only in the keeper."""
    is_keeper = False
    try:
        has_user_namespace = _unshare()
        if os.fork() == 0:
            os.write(answer_fd, marshal.dumps(_set_up(has_user_namespace)))
            is_keeper = True
    except OSError as error:
        os.write(answer_fd, marshal.dumps((error.errno, error.filename)))
    finally:
        if not is_keeper:
            os._exit(0)


def own_outer_pid() -> int:
    return os.getpid() if _outer_fd is None else int(os.readlink("self", dir_fd=_outer_fd))


def outer_pids() -> dict[int, int]:
    """Of a keeper and all below it, by the pids that it knows them by. Empty anywhere else."""
    if _outer_fd is None:
        return {}
    proc, pending = f"/proc/self/fd/{_outer_fd}", [own_outer_pid()]
    level = len(linux.pids_of(pending[0], proc)) - 1
    found: dict[int, int] = {}
    for pid in pending:
        pending += linux.children(pid, proc)
        found |= dict.fromkeys(linux.pids_of(pid, proc)[level : level + 1], pid)
    return found


def close_outer_proc() -> None:
    """For a worker, whose calls are not to find it open."""
    global _outer_fd
    if _outer_fd is not None:
        os.close(_outer_fd)
        _outer_fd = None


def _forbidding_setting() -> str:
    for name, value in _SETTINGS:
        if _read(f"/proc/sys/{name.replace('.', '/')}") == value:
            return f"the sysctl {name} is {value}"
    return ""


def _why_forbidden(error: OSError) -> str:
    if setting := _forbidding_setting():
        return setting
    failure = f"it cannot {error.filename or 'start'} ({error.strerror})"
    if error.filename == _UNSHARE and "\nSeccomp:\t2" in _read("/proc/self/status"):
        return f"{failure}; a seccomp filter is set, as in a container or by RestrictNamespaces="
    if error.filename == _MOUNT and " /proc/" in _read("/proc/self/mountinfo"):
        return f"{failure}; parts of /proc are covered by other mounts, as in a container"
    return failure


def probe() -> None:
    """The main function of a process that tries it. If it cannot be had, it prints why."""
    try:
        libc.become_subreaper()
        if (pid := fork()) == 0:
            os._exit(0)
        os.waitpid(pid, 0)  # or as a zombie it would count against the limit on namespaces
    except OSError as error:
        if not shortage.is_shortage(error):
            print(_why_forbidden(error))


def check_allowed() -> None:
    """In a process of its own, as the caller may have threads, and should stay as it is."""
    import subprocess

    argv = spawn.argv(spawn.NAMESPACE_PROBE)
    run = partial(subprocess.run, argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)
    if why := shortage.retry(run).stdout.strip():
        raise ValueError(f"this machine forbids containment in namespaces: {why}")
