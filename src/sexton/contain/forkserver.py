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
from collections.abc import Callable
from contextlib import suppress

from sexton.contain.keeper import Keeper, KeeperConfig

SOCKET_FD = 3
REQUEST_BYTES = 64

# Takes the post, the worker's channel and the ticket pipe. It does not return.
Work = Callable[[KeeperConfig, int, int], None]


def serve(
    instance: str, blobs: str, subreaper: bool, open_files: int, work: Work | None = None
) -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (open_files, most))
    agent = socket.socket(fileno=SOCKET_FD)
    signal.signal(signal.SIGCHLD, lambda *_: _tend(os.WNOHANG))
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with suppress(ConnectionError):
        while True:
            request, fds, _, _ = socket.recv_fds(agent, REQUEST_BYTES, 3)
            if not request:
                break
            mark, grace_s = marshal.loads(request)
            with suppress(OSError):  # the agent sees the keeper's channel close
                if os.fork() == 0:
                    agent.close()
                    _keep(KeeperConfig(instance, blobs, mark, subreaper), fds, work, grace_s)
            for fd in fds:
                os.close(fd)
            agent.send(b".")
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _tend(0)
    os._exit(0)


def _tend(flags: int) -> None:
    """Reaps keepers, and wakes one that was stopped, as its job could otherwise never end."""
    with suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WUNTRACED | flags))[0]:
            if os.WIFSTOPPED(child[1]):
                os.kill(child[0], signal.SIGCONT)


def _keep(post: KeeperConfig, fds: list[int], work: Work | None, grace_s: float) -> None:
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for fd in fds:
            os.set_inheritable(fd, False)
        keeper = Keeper(post, fds[0], fds[1])
        if work:
            keeper.fork_worker(lambda: work(post, fds[2], fds[1]), grace_s)
            os.close(fds[2])
        keeper.serve()
    except OSError:  # out of processes or descriptors, or the instance is gone: the agent judges
        os._exit(1)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    os._exit(0)
