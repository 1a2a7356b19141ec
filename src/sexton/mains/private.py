"""The process behind a private pool with no state directory: a controller and an agent in one.

It ends when its client does. It is in a session of its own, so a terminal's signals reach the
client alone.
"""

import gc
import os
import signal
import socket
from functools import partial

import msgspec

from sexton import core
from sexton.agent.agent import NodeAgent, this_agent
from sexton.agent.server_specs import StartedServer
from sexton.contain import rundir
from sexton.contain.directories import remove_tree
from sexton.contain.process import Process, is_alive
from sexton.contain.startup import raise_file_limit
from sexton.controller.controller import Controller
from sexton.controller.handlers.agent import AgentHandler
from sexton.core import unmade
from sexton.journal.memory import MemoryJournal
from sexton.mains.assembly import ControllerProcess
from sexton.model.nodes import ControllerSettings
from sexton.store.value_store import ValueStore
from sexton.wire.connection import Direct
from sexton.wire.loop import Loop, watch_process

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class _PrivateProcess(ControllerProcess):
    def __init__(
        self,
        connection: int,
        directory: str,
        settings: ControllerSettings,
        fork_server: StartedServer | None,
    ) -> None:
        assert settings.client
        self.loop = loop = Loop()
        cluster = core.ClusterState(shared=dict(settings.shared))
        journal = MemoryJournal(cluster.jobs, partial(unmade.find, cluster))
        controller = Controller(loop, cluster, journal, ValueStore(directory))
        super().__init__(controller, settings, None, directory)
        self.clean = True
        self._node: NodeAgent | None = None
        controller.flush_listeners.append(self._review)

        if settings.setup:
            agent = this_agent("private")
            node = NodeAgent(
                loop, settings.setup, agent, self.run_directory, directory, on_left=self._on_left
            )
            node.interruptions.end_on(*_SIGNALS)
            if fork_server:
                node.adopt(fork_server)
            down = Direct(loop.soon, node.session.receive)
            node.connect(Direct(loop.soon, AgentHandler(self.ctx, down, None).receive))
            loop.run_soon()  # so that the node has joined before the client is heard
            self._node = node
        raise_file_limit()  # each agent of a pilot takes a descriptor

        client = socket.socket(fileno=connection)
        self.stream = self.server.accept(client, self._on_client_gone).stream
        for signum in _SIGNALS:
            loop.on_signal(signum, lambda: self.close("kill" if self.closing else "cancel"))
        watch_process(loop, Process(*settings.client), self._on_client_gone)

    def close_within(self, timeout_s: float | None) -> None:
        self.close("kill" if timeout_s == 0 else "cancel")

    def on_child(self, pid: int) -> None:
        if self._node:
            self._node.spare(pid)

    def _on_client_gone(self) -> None:
        self.stream.close()
        for client in list(self.controller.outbox.clients.values()):
            client.drop()
        self.close("cancel")

    def _on_left(self, clean: bool) -> None:
        self.clean = clean

    def _review(self) -> None:
        if self.has_closed:
            self.stop()
            self.close_pilot_manager()


def main(
    connection: int, directory: str, settings: bytes, fork_server: StartedServer | None
) -> None:
    gc.freeze()
    rundir.clear_abandoned()
    decoded = msgspec.json.decode(settings, type=ControllerSettings)
    assert decoded.client
    client = Process(*decoded.client)
    process = _PrivateProcess(connection, directory, decoded, fork_server)
    process.loop.run()
    # A client that lives may have results yet to read, so it removes the directory itself.
    if not process.stream.finish(lambda: is_alive(client)) and process.clean:
        remove_tree(directory)
    os._exit(0 if process.clean else rundir.STUCK_STATUS)
