"""The fork server: a clean interpreter that forks a keeper for each request of its agent.

A keeper in turn forks its worker, so keepers and workers share this process's memory and need no
start-up of their own. The server outlives its keepers, and nothing depends on its staying alive.
"""

import marshal
import os
import resource
import signal
import socket
import sys
from contextlib import suppress

from sexton.contain.channel import FORK_REQUEST_BYTES, FORK_SERVER_FD
from sexton.contain.containment import KINDS
from sexton.contain.keeper import Keeper, KeeperConfig, WorkerMain

# An agent of version 0.1.0 says only whether it is a subreaper.
_RELEASED_NAMES = {True: "subreaper", False: "group"}


def serve(
    run_dir: str, blobs: str, kind: str | bool, open_files: int, work: WorkerMain | None = None
) -> None:
    containment = KINDS[kind if isinstance(kind, str) else _RELEASED_NAMES[kind]]
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (open_files, hard_limit))
    agent = socket.socket(fileno=FORK_SERVER_FD)
    signal.signal(signal.SIGCHLD, lambda *_: _reap(os.WNOHANG))
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with suppress(ConnectionError):
        while True:
            request, fds, _, _ = socket.recv_fds(agent, FORK_REQUEST_BYTES, 3)
            if not request:
                break
            mark, grace_s = marshal.loads(request)
            with suppress(OSError):  # the agent sees the keeper's channel close
                if os.fork() == 0:
                    agent.close()
                    _run_keeper(KeeperConfig(run_dir, blobs, mark, containment), fds, work, grace_s)
            for fd in fds:
                os.close(fd)
            agent.send(b".")
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _reap(0)
    os._exit(0)


def _reap(flags: int) -> None:
    """It also wakes a keeper that was stopped, as its job could otherwise never end."""
    with suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WUNTRACED | flags))[0]:
            if os.WIFSTOPPED(child[1]):
                os.kill(child[0], signal.SIGCONT)


def _run_keeper(
    config: KeeperConfig, fds: list[int], work: WorkerMain | None, grace_s: float
) -> None:
    try:
        keeper = Keeper(config, fds)
        if work:
            keeper.fork_worker(work, grace_s)
        keeper.serve()
    except OSError:  # out of processes or descriptors, or no run directory: the agent reports it
        os._exit(1)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    os._exit(0)
