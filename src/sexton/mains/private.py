"""The process behind a private pool with no state directory: a controller and an agent in one.

It ends when its client does. It is in a session of its own, so a terminal's signals reach the
client alone.
"""

import gc
import os
import shutil
import signal
import socket
from functools import partial

import msgspec

from sexton import core
from sexton.agent.agent import NodeAgent, this_agent
from sexton.agent.server_specs import StartedServer
from sexton.contain import rundir
from sexton.contain.process import Process, is_alive
from sexton.contain.startup import say
from sexton.controller.controller import Controller
from sexton.controller.handlers.agent import AgentHandler
from sexton.controller.server import Server
from sexton.journal.memory import History
from sexton.mains import fleets
from sexton.model.nodes import ControllerSettings
from sexton.store.value_store import ValueStore
from sexton.wire.connection import Direct
from sexton.wire.loop import Loop
from sexton.wire.process_watch import watch

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class _Stack:
    def __init__(
        self,
        connection: int,
        directory: str,
        settings: ControllerSettings,
        fork_server: StartedServer | None,
    ) -> None:
        assert settings.client
        self.loop = loop = Loop()
        self.clean = True
        cluster = core.ClusterState()
        self._controller = controller = Controller(
            loop, cluster, History(cluster), ValueStore(directory)
        )
        controller.owner, controller.log = settings.owner, say
        controller.close_within = lambda timeout_s: self._quit(force=timeout_s == 0)
        controller.observers.append(self._review)

        server = Server(controller, settings.lease_s)
        controller.make_fleet = partial(fleets.make, controller, server, settings, None, directory)
        if settings.setup:
            agent = this_agent("private")
            node = NodeAgent(
                loop, settings.setup, agent, directory, directory, on_left=self._on_left
            )
            node.interruptions.end_on(*_SIGNALS)
            if fork_server:
                node.adopt(fork_server)
            down = Direct(loop.soon, node.session.receive)
            node.connect(Direct(loop.soon, AgentHandler(controller, down, None).receive))
            loop.run_soon()  # so that the node has joined before the client is heard
            controller.make_fleet = partial(controller.make_fleet, on_child=node.spare)

        self.stream = server.admit(socket.socket(fileno=connection), self._abandon).stream
        for signum in _SIGNALS:
            loop.on_signal(signum, lambda: self._quit(force=bool(controller.closing)))
        watch(loop, Process(*settings.client), self._abandon)

    def _abandon(self) -> None:
        self.stream.close()
        for client in list(self._controller.clients.values()):
            client.drop()
        self._quit(force=False)

    def _quit(self, force: bool) -> None:
        self._controller.close("kill" if force else "cancel")

    def _on_left(self, clean: bool) -> None:
        self.clean = clean

    def _review(self) -> None:
        if self._controller.has_closed:
            self._controller.dismiss_clients()
            if self._controller.pilot_manager:
                self._controller.pilot_manager.close()
            self.loop.stop()


def main(
    connection: int, directory: str, settings: bytes, fork_server: StartedServer | None
) -> None:
    gc.freeze()
    rundir.clear_abandoned()
    decoded = msgspec.json.decode(settings, type=ControllerSettings)
    assert decoded.client
    client = Process(*decoded.client)
    stack = _Stack(connection, directory, decoded, fork_server)
    stack.loop.run()
    # A client that lives may have results yet to read, so it removes the directory itself.
    if not stack.stream.finish(lambda: is_alive(client)) and stack.clean:
        shutil.rmtree(directory, ignore_errors=True)
    os._exit(0 if stack.clean else rundir.STUCK_STATUS)
