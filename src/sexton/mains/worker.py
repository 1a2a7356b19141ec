"""`sexton worker`: this process becomes a keeper, and offers its forked worker to the local agent.

The worker exits through this program's own stack, so a profiler around it reports on the calls.
"""

import marshal
import os
import signal
import socket
import sys
from functools import partial
from typing import NoReturn

from sexton.contain import rundir
from sexton.contain.containment import MARK_WIDTH, PidNamespace, Subreaper, containment
from sexton.contain.keeper import Keeper, KeeperConfig
from sexton.wire import greetings, stream
from sexton.worker.main import WorkerProcess


def _offer(agent_socket: str) -> tuple[socket.socket, bytes, list[int]]:
    sock = socket.socket(socket.AF_UNIX)
    with stream.short_path(agent_socket) as path:
        sock.connect(path)
    if not stream.peer_is_us(sock):
        raise ConnectionRefusedError("its socket belongs to another user")
    sock.sendall(greetings.line("worker") + b"%d.%d\n" % sys.version_info[:2])
    data, fds, _, _ = socket.recv_fds(sock, 1 << 14, 3)
    if len(fds) != 3:
        raise ConnectionRefusedError(os.fsdecode(data) or "it is leaving")
    return sock, data, fds


def _run_worker(sock: socket.socket, config: KeeperConfig, claims: int, channel: int) -> None:
    sock.close()
    with open(os.devnull) as null:
        os.dup2(null.fileno(), 0)
    WorkerProcess(config, claims, channel, external=True).run()


def main(agent_socket: str) -> NoReturn:
    """Raises OSError if the agent does not take it."""
    # This process is the keeper, and no process can move itself into a new PID namespace.
    kind = Subreaper if containment() is PidNamespace else containment()
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    sock, data, fds = _offer(agent_socket)
    while True:
        run_dir, blobs, mark, grace_s = marshal.loads(data)
        os.environ[rundir.mark_name(run_dir)] = "0" * MARK_WIDTH
        sys.stdout.flush()
        keeper = Keeper(KeeperConfig(run_dir, blobs, mark, kind), fds, foreground=True)
        keeper.fork_worker(partial(_run_worker, sock), grace_s)
        keeper.serve()
        keeper.close()
        try:
            if keeper.interrupted or sock.recv(1) != b"+":
                break
            sock.close()
            sock, data, fds = _offer(agent_socket)
        except OSError:
            break
    os._exit(0)  # so that the worker's profile is the one that stays
