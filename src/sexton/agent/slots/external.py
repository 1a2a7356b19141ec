"""A slot whose worker somebody else started, and which brought its own keeper.

It waits unbound until a call for its version of Python comes, and is then set up like any other.
"""

import marshal
import socket
from collections.abc import Hashable
from contextlib import suppress

from sexton.agent.forkservers import OnMessage
from sexton.agent.keeper_handle import NodeConfig
from sexton.agent.slots.base import SlotHost
from sexton.agent.slots.worker import WorkerSlot
from sexton.contain.containment import Containment, ProcessGroup
from sexton.contain.process import identify
from sexton.model.jobs import DEFAULT_GRACE_S, Context
from sexton.protocol.agent import Assign
from sexton.wire.stream import ByteStream, peer_pid


class ExternalWorker:
    """A `sexton worker`. To a slot it is a fork server that has one keeper to give: itself."""

    containment: type[Containment] = ProcessGroup  # it is no descendant of the agent

    def __init__(self, node: NodeConfig, stream: ByteStream, sock: socket.socket, python: str):
        self._paths = node.run_dir, node.blobs
        self._stream = stream
        self._socket = sock
        self.python = python
        self.process = identify(pid) if (pid := peer_pid(sock)) else None

    def fork(self, mark: str, grace_s: float, fds: list[int], listener: OnMessage) -> None:
        with suppress(OSError):  # the slot sees its keeper's channel close
            socket.send_fds(self._socket, [marshal.dumps((*self._paths, mark, grace_s), 4)], fds)

    def forget(self, mark: str) -> None:
        """It keeps nothing for the keeper."""

    def may_hold(self, mark: str) -> bool:
        return False

    def kill(self) -> None:
        """It is the keeper, which is killed as any other."""

    def close(self, again: bool) -> None:
        """With `again`, it is asked for a fresh worker."""
        self._stream.write(b"+" if again else b"")
        self._stream.flush()
        self._stream.close()


class ExternalSlot(WorkerSlot):
    external = True

    def __init__(self, host: SlotHost, source: ExternalWorker) -> None:
        super().__init__(host, None, fenced=False)
        self._source, self.python = source, source.python
        try:
            self.keeper = self._fork(source, DEFAULT_GRACE_S)
        except OSError:
            self.close()
            raise

    def bind(self, key: Hashable, fenced: bool, assign: Assign, context: Context) -> None:
        self.key, self._fenced = key, fenced
        self.renew_fence()
        self._set_up(assign, *self._environment(assign, context))

    def close(self) -> None:
        """One that we retired may offer a fresh worker. One that died is over."""
        if not self.closed:
            self._source.close(again=self._was_stopped and not self._host.is_closing)
        super().close()
