"""The three small programs through which a job's launcher reaches its agents.

Each node of each MPI run waits for one or two, so this file imports nothing of sexton's.
Frames are those of `contain/channel.py`, and `agent/launches.py` or `agent/steps.py` answers.
"""

from __future__ import annotations

import marshal
import os
import select
import signal
import socket
import sys
import time

TYPE_CHECKING = False  # `typing` takes longer to import than all the rest
if TYPE_CHECKING:
    from typing import Any, BinaryIO, NoReturn

_FAILED = 255  # as ssh has it
_RESTORE_S = 5.0
_PARENT_CHECK_S = 0.1
# The options of ssh that take a value.
_WITH_VALUE = frozenset("BbcDEeFIiJLlmOoPpQRSWw")


def _fail(text: str) -> NoReturn:
    print(f"sexton: {text}", file=sys.stderr)
    sys.exit(_FAILED)


def _connect(path: str) -> socket.socket:
    """The agent puts back a socket that a cleaner has removed. A path may be too long for one."""
    deadline, sock = time.monotonic() + _RESTORE_S, socket.socket(socket.AF_UNIX)
    while True:
        try:
            if len(os.fsencode(path)) < 100:
                sock.connect(path)
            else:
                directory = os.open(os.path.dirname(path), os.O_RDONLY)
                sock.connect(f"/proc/self/fd/{directory}/{os.path.basename(path)}")
            return sock
        except OSError as error:
            if time.monotonic() > deadline or path.startswith("\0"):
                _fail(f"no agent of this job answers on {os.uname().nodename}: {error.strerror}")
            time.sleep(0.05)


def _send(sock: socket.socket, *frame: Any) -> None:
    body = marshal.dumps(frame, 4)
    sock.sendall(len(body).to_bytes(4) + body)


def _receive(file: BinaryIO) -> Any:
    size = int.from_bytes(file.read(4))
    if not size:
        _fail("the job's agent is gone")
    return marshal.loads(file.read(size))


def launch(path: str, *words: str) -> NoReturn:
    """Takes `[OPTION...] HOST WORD...`, as ssh does, and ends as the remote command does."""
    while words and words[0].startswith("-"):
        words = words[2 if len(words[0]) == 2 and words[0][1] in _WITH_VALUE else 1 :]
    if len(words) < 2:
        _fail("the launcher takes a host and a command")
    sock, command = _connect(path), os.fsencode(" ".join(words[1:]))
    _send(sock, "launch", words[0], command, os.getcwdb(), dict(os.environb))
    # MPI would take our death for its daemon's, and kill ranks that are using their grace.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    parent = os.getppid()
    while not select.select([sock], [], [], _PARENT_CHECK_S)[0]:
        if os.getppid() != parent:
            sys.exit(_FAILED)
    status, refusal = _receive(sock.makefile("rb"))
    if refusal:
        _fail(refusal)
    sys.exit(status)


def serve(path: str) -> NoReturn:
    """Is the job's main process on a later node. It starts what it is sent, until it is stopped."""
    import pwd
    import subprocess
    import threading

    for signum in (signal.SIGUSR1, signal.SIGUSR2):  # a scheduler's warnings are for the ranks
        signal.signal(signum, lambda *_: None)
    # Open MPI writes its command for the user's login shell.
    try:
        login = pwd.getpwuid(os.getuid()).pw_shell
    except KeyError:
        login = os.environ.get("SHELL", "")
    shell = [login, "-f"] if login.endswith("csh") else ["/bin/sh"]
    sock, lock, stopping = _connect(path), threading.Lock(), threading.Event()

    def run(number: int, command: bytes, cwd: bytes, changes: dict[bytes, bytes | None]) -> None:
        env = {name: value for name, value in (os.environb | changes).items() if value is not None}
        try:
            here = cwd if os.path.isdir(cwd) else None
            status = subprocess.call([*map(os.fsencode, shell), b"-c", command], env=env, cwd=here)
        except (OSError, ValueError) as error:
            print(
                f"sexton: cannot start a shell on {os.uname().nodename}: {error}", file=sys.stderr
            )
            status = _FAILED
        if status == -signal.SIGTERM and stopping.wait(1):
            status = (
                0  # only the shell has died of the cancel, and its daemon has ranks to wait for
            )
        with lock:
            _send(sock, "ended", number, status if status >= 0 else 128 - status)

    def stop(signum: int, _: object) -> NoReturn:
        """Python waits for the threads, so the ends of their commands are still reported."""
        stopping.set()
        sys.exit(128 + signum)

    _send(sock, "serve", os.getcwdb())
    file = sock.makefile("rb")
    signal.signal(signal.SIGTERM, stop)
    while True:
        threading.Thread(target=run, args=_receive(file)).start()


def adopt(name: str, allocation: str) -> NoReturn:
    """Has the job's keeper on this node take in the Slurm task that is our parent.

    Slurm gives the task what we print as `export`, and does not start it if we fail.
    """
    env = os.environ
    if env.get("SLURM_JOB_ID") != allocation:  # the job has submitted this one
        sys.exit(0)
    attempt = (
        env.get("SLURM_SEXTON_ATTEMPT") or f"{env.get('SEXTON_JOB')}.{env.get('SEXTON_ATTEMPT')}"
    )
    sock = _connect(f"\0{name}-{env.get('SLURMD_NODENAME')}")
    credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    if int.from_bytes(credentials[4:8], sys.byteorder) != os.geteuid():
        _fail("another user has taken the name of the agent's socket")
    _send(sock, "adopt", attempt, os.getppid())
    variables, refusal = _receive(sock.makefile("rb"))
    if refusal:
        print(f"print sexton: {refusal}")
        sys.exit(_FAILED)
    sys.stdout.buffer.writelines(b"export %s=%s\n" % each for each in variables.items())
    sys.exit(0)


if __name__ == "__main__":
    programs: dict[str, Any] = {"launch": launch, "serve": serve, "adopt": adopt}
    programs[sys.argv[1]](*sys.argv[2:])
