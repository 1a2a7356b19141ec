"""Starts and watches the agents on the controller's own machine, by their process handles.

When one dies with attempts, another is started on its spool. It sweeps, delivers the results,
reports the rest as lost, and leaves. In a private pool, and after `up`, it stays.
"""

import os
import resource
import signal
import subprocess
from contextlib import suppress
from functools import partial

import msgspec

from sexton.contain import rundir, shortage, spawn
from sexton.contain.process import Process, identify, is_alive, send
from sexton.controller.lifecycle import Lifecycle
from sexton.controller.operations import Operation
from sexton.controller.requests.context import BadRequest
from sexton.core.events import NodeGone
from sexton.core.state import NodeState
from sexton.model.nodes import ControllerSettings, NodeSetup
from sexton.protocol.agent import Leave
from sexton.store.state_dir import StateDirectory
from sexton.wire.loop import Timer, watch_process

_MAX_FAILURES = 3
# An agent that can join does so in this time.
_REJOIN_S = 0.5
_REPEAT_S = 0.1
_NO_AGENT = "the agent cannot start"


class AgentSupervisor:
    def __init__(
        self, lifecycle: Lifecycle, directory: StateDirectory, settings: ControllerSettings
    ):
        self._lifecycle = lifecycle
        self._controller = controller = lifecycle.controller
        self._connected = controller.outbox.agents
        self._directory = directory
        self._settings = settings
        self._agents: dict[str, Process] = {}  # those that live
        self._failures: dict[str, int] = {}  # in a row, before joining
        self._sweepers: set[str] = set()  # those among them that will not stay
        self._wanted = False  # one that stays was asked for, and is yet to be started
        self._replaced: object = None
        self._open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]  # which jobs are to get
        self._unstarted: dict[str, NodeSetup | None] = {}  # they wait for a shortage to pass
        self._gaps, self._start_timer = shortage.gaps(), Timer(controller.loop)
        self.failed = False
        for node in list(controller.cluster.nodes.values()):
            agent = node.info.agent
            if node.local and list(agent.machine) == rundir.machine():
                self._watch(node.name, Process(agent.pid, agent.start))
            elif node.local:
                self._on_death(node.name, None)
        # One that was started just before the last controller died has not yet joined.
        name = self._name
        if name and name not in self._agents and (process := directory.local_agent(name)):
            self._watch(name, process)
        self._inherited = dict(self._agents)

    @property
    def _name(self) -> str | None:
        setup = self._settings.setup
        return (setup.name or rundir.node_name()) if setup else None

    @property
    def has_agents(self) -> bool:
        return bool(self._agents or (self._unstarted and self._lifecycle.closing != "kill"))

    def is_ready(self) -> bool:
        node = self._controller.cluster.nodes.get(self._name or "")
        if not node or node.presence != "connected" or node.leaving or node.name in self._sweepers:
            return not self._name
        return not node.local or is_alive(Process(node.info.agent.pid, node.info.agent.start))

    def start(self) -> None:
        self._wanted = self._name in self._agents
        if self._name and not self._wanted and not self._unstarted.get(self._name):
            self._spawn(self._name, self._settings.setup)

    def ensure_agent(self, setup: NodeSetup | None) -> Operation:
        if setup and not (self._name and self.is_ready()):
            self._settings.setup = setup
            with suppress(OSError):
                self._directory.write("service.json", self._settings)
        self._failures.clear()
        while not (self.is_ready() or self._lifecycle.closing):
            if self._failures.get(self._name or "", 0) >= _MAX_FAILURES:
                raise BadRequest(f"the agent does not start: {self._directory.log_tail()}")
            self.start()
            self._replace_if_leaving()
            yield False
        self._wanted = False

    def _replace_if_leaving(self) -> None:
        """An agent that stays only for its housekeeping hands that on, or `up` would wait."""
        node = self._controller.cluster.nodes.get(self._name or "")
        agent = node and node.local and node.leaving and self._connected.get(node.name)
        phases = {each.phase for each in node.attempts.values()} if node else set()
        if agent and agent is not self._replaced and phases - {"clean"} == {"housekeeping"}:
            self._replaced = agent
            agent.send(Leave("kill"))

    def remember_size(self, cpus: int) -> None:
        """So that the next agent has the same size."""
        if self._settings.setup:
            self._settings.setup.cpus = cpus
        if not self._settings.client:
            with suppress(OSError):
                self._directory.write("service.json", self._settings)

    def _spawn(self, name: str, setup: NodeSetup | None) -> None:
        arguments = (self._directory.path, name, msgspec.json.encode(setup), self._settings.client)
        argv = spawn.argv(spawn.LOCAL_AGENT, *arguments, self._open_files)
        try:
            # Not posix_spawn, whose `setsid` some builds of Python lack, such as conda-forge's.
            child = subprocess.Popen(argv, start_new_session=True)
        except OSError as error:
            if not shortage.is_shortage(error):
                raise
            self._unstarted[name] = setup
            self._controller.shortages[_NO_AGENT] = shortage.describe(error)
            self._start_timer.set(next(self._gaps), self._start_again)
            return
        self._unstarted.pop(name, None)
        if setup is None:
            self._sweepers.add(name)
        child.returncode = 0  # it is reaped in `_on_death`, and not by subprocess
        self._watch(name, identify(child.pid))

    def _start_again(self) -> None:
        unstarted, self._unstarted = self._unstarted, {}
        for name, setup in unstarted.items():
            if name not in self._agents:
                self._spawn(name, setup)
        if not self._unstarted:
            self._gaps = shortage.gaps()
            self._controller.shortages.pop(_NO_AGENT, None)
        self._controller.flush_soon()

    def _watch(self, name: str, process: Process) -> None:
        self._agents[name] = process
        watch_process(self._controller.loop, process, partial(self._on_death, name, process))

    def _on_death(self, name: str, process: Process | None) -> None:
        controller = self._controller
        if name in self._connected:  # its last messages are yet to be read
            agent = controller.cluster.nodes[name].info.agent
            if process and agent.pid != process.pid:
                self._watch(name, Process(agent.pid, agent.start))
            else:
                Timer(controller.loop).set(0.002, partial(self._on_death, name, process))
            return
        self._agents.pop(name, None)
        self._sweepers.discard(name)
        if process:
            with suppress(ChildProcessError):
                os.waitpid(process.pid, os.WNOHANG)
        node = controller.cluster.nodes.get(name)
        joined = node and process and node.info.agent.pid == process.pid
        self._failures[name] = 0 if joined else self._failures.get(name, 0) + 1
        if node and self._is_unrecoverable(node):
            controller.apply(NodeGone(name, False, "its agent and its spool are gone", True))
        elif node and node.presence == "away":
            hint = "" if self._settings.client else "; `sexton up` starts another"
            controller.apply(NodeGone(name, False, f"its agent died{hint}"))
        private = self._settings.client and name == self._name and not self._lifecycle.closing
        if self._failures[name] >= _MAX_FAILURES:
            self.failed = bool(private)
        elif private or (self._wanted and name == self._name and not self._lifecycle.closing):
            self.start()
        elif node and node.presence == "lost" and node.attempts:
            # After a kill no agent would do the housekeeping, and one would follow another.
            running = any(each.phase == "running" for each in node.attempts.values())
            if running or self._lifecycle.closing != "kill":
                self._spawn(name, None)
        controller.flush_soon()

    def _is_unrecoverable(self, node: NodeState) -> bool:
        """After a power cut, or in a copy of the directory, nobody can prove the agent dead."""
        agent = node.info.agent
        elsewhere = node.local and list(agent.machine) != rundir.machine()
        has_spool = self._directory.has_spool_of(node.name, agent)
        return bool(node.attempts) and elsewhere and not has_spool

    def wake_all(self) -> None:
        """One that was stopped can then end its jobs in order."""
        for process in self._agents.values():
            send(process, signal.SIGCONT)
        Timer(self._controller.loop).set(_REJOIN_S, self._interrupt_absent)

    def _interrupt_absent(self) -> None:
        """An earlier controller's agent may speak another protocol, and so get no `Leave`.

        To an agent of any version, a second SIGINT means kill.
        """
        unjoined = (each for name, each in self._inherited.items() if name not in self._connected)
        absent = list(filter(is_alive, unjoined))
        for process in absent:
            send(process, signal.SIGINT)
        if absent:
            Timer(self._controller.loop).set(_REPEAT_S, self._interrupt_absent)

    def kill_all(self) -> None:
        self._failures = dict.fromkeys(self._agents, _MAX_FAILURES)
        for process in self._agents.values():
            send(process, signal.SIGKILL)
