"""A controller's care for the agents on its own machine, which it judges by their handles.

When one dies with attempts, another is started on its spool. It sweeps, delivers the results,
reports the rest as lost, and leaves. In a private pool, and after `up`, it stays.
"""

import os
import signal
import sys
from contextlib import suppress
from functools import partial

import msgspec

from sexton.contain import instance, launch
from sexton.contain.process import Process, identify, send
from sexton.controller.controller import Chore, Controller
from sexton.controller.selections import BadQuestion
from sexton.core.events import NodeGone
from sexton.model.nodes import Settings, Setup
from sexton.wire.directory import StateDirectory
from sexton.wire.loop import Timer
from sexton.wire.watch import watch

_MOST_FAILURES = 3


class Warden:
    def __init__(self, controller: Controller, directory: StateDirectory, settings: Settings):
        self._controller = controller
        self._directory = directory
        self._settings = settings
        self._agents: dict[str, Process] = {}  # those that live
        self._failures: dict[str, int] = {}  # in a row, before joining
        self.failed = False
        for node in list(controller.world.nodes.values()):
            agent = node.offer.agent
            if node.local and list(agent.machine) == instance.machine():
                self._watch(node.name, Process(agent.pid, agent.start))
            elif node.local:
                self._on_death(node.name, None)
        # One that was started just before the last controller died has not yet joined.
        name = self._name
        if name and name not in self._agents and (process := directory.local_agent(name)):
            self._watch(name, process)

    @property
    def _name(self) -> str | None:
        setup = self._settings.setup
        return (setup.name or instance.node_name()) if setup else None

    @property
    def has_agents(self) -> bool:
        return bool(self._agents)

    def is_ready(self) -> bool:
        node = self._controller.world.nodes.get(self._name or "")
        return not self._name or bool(node and node.presence == "connected" and not node.leaving)

    def start(self) -> None:
        if self._name and self._name not in self._agents:
            self._spawn(self._name, self._settings.setup)

    def complete(self, setup: Setup | None) -> Chore:
        if setup and not (self._name and self.is_ready()):
            self._settings.setup = setup
            with suppress(OSError):
                self._directory.write("service.json", self._settings)
        self._failures.clear()
        while not (self.is_ready() or self._controller.closing):
            if self._failures.get(self._name or "", 0) >= _MOST_FAILURES:
                raise BadQuestion(f"the agent does not start: {self._directory.last_words()}")
            self.start()
            yield False

    def _spawn(self, name: str, setup: Setup | None) -> None:
        arguments = (self._directory.path, name, msgspec.json.encode(setup), self._settings.client)
        call = f"sexton.mains.agent.local{arguments!a}"
        argv = launch.command(sys.executable, ["-S"], sys.path, call)
        self._watch(name, identify(os.posix_spawn(argv[0], argv, os.environ, setsid=True)))

    def _watch(self, name: str, process: Process) -> None:
        self._agents[name] = process
        watch(self._controller.loop, process, partial(self._on_death, name, process))

    def _on_death(self, name: str, process: Process | None) -> None:
        controller = self._controller
        if name in controller.agents:  # its last words are yet to be read
            agent = controller.world.nodes[name].offer.agent
            if process and agent.pid != process.pid:
                self._watch(name, Process(agent.pid, agent.start))
            else:
                Timer(controller.loop).set(0.002, partial(self._on_death, name, process))
            return
        self._agents.pop(name, None)
        if process:
            with suppress(ChildProcessError):
                os.waitpid(process.pid, os.WNOHANG)
        node = controller.world.nodes.get(name)
        joined = node and process and node.offer.agent.pid == process.pid
        self._failures[name] = 0 if joined else self._failures.get(name, 0) + 1
        if node and node.presence == "away":
            controller.apply(NodeGone(name, False, "its agent died; `sexton up` starts another"))
        private = self._settings.client and name == self._name and not controller.closing
        if self._failures[name] >= _MOST_FAILURES:
            self.failed = bool(private)
        elif private:
            self.start()
        elif node and node.presence == "lost" and node.attempts:
            self._spawn(name, None)
        controller.loop.soon(controller.settle)

    def kill_all(self) -> None:
        self._failures = dict.fromkeys(self._agents, _MOST_FAILURES)
        for process in self._agents.values():
            send(process, signal.SIGKILL)
