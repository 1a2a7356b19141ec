"""`sexton worker`: this process becomes a keeper, and offers its forked worker to the local agent.

The worker exits through this program's own stack, so a profiler around it reports on the calls.
"""

import marshal
import os
import signal
import socket
import sys
from typing import NoReturn

from sexton.contain import rundir
from sexton.contain.containment import MARK_WIDTH, containment
from sexton.contain.keeper import Keeper, KeeperConfig
from sexton.wire import greetings
from sexton.wire.stream import peer_is_us, short_path
from sexton.worker.main import Worker


def _offer(door: str) -> tuple[socket.socket, bytes, list[int]]:
    sock = socket.socket(socket.AF_UNIX)
    with short_path(door) as path:
        sock.connect(path)
    if not peer_is_us(sock):
        raise ConnectionRefusedError("its socket belongs to another user")
    sock.sendall(greetings.line("worker") + b"%d.%d\n" % sys.version_info[:2])
    data, fds, _, _ = socket.recv_fds(sock, 1 << 14, 3)
    if len(fds) != 3:
        raise ConnectionRefusedError(os.fsdecode(data) or "it is leaving")
    return sock, data, fds


def main(door: str) -> NoReturn:
    """Raises OSError if the agent does not take it."""
    subreaper = containment() == "subreaper"
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    sock, data, fds = _offer(door)
    while True:
        directory, blobs, mark, grace_s = marshal.loads(data)
        post = KeeperConfig(directory, blobs, mark, subreaper)
        os.environ[rundir.mark_name(directory)] = "0" * MARK_WIDTH
        for fd in fds:
            os.set_inheritable(fd, False)

        def work(
            post: KeeperConfig = post, fds: list[int] = fds, sock: socket.socket = sock
        ) -> None:
            sock.close()
            with open(os.devnull) as null:
                os.dup2(null.fileno(), 0)
            Worker(post, fds[2], fds[1], external=True).run()

        sys.stdout.flush()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        keeper = Keeper(post, fds[0], fds[1], foreground=True)
        keeper.fork_worker(work, grace_s)
        os.close(fds[2])
        keeper.serve()
        keeper.close()
        try:
            if keeper.interrupted or sock.recv(1) != b"+":
                break
            sock.close()
            sock, data, fds = _offer(door)
        except OSError:
            break
    os._exit(0)  # so that the worker's profile is the one that stays
