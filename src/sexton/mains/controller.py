"""The controller of a state directory: of a service, or of a private pool that keeps a journal."""

import math
import os
import resource
import shutil
import signal
import sys
import time
from contextlib import suppress
from functools import partial

import msgspec

from sexton import core
from sexton.contain import rundir
from sexton.contain.process import Process, identify, is_alive
from sexton.contain.startup import say, start_clean
from sexton.controller import views
from sexton.controller.controller import Controller, Operation
from sexton.controller.requests import audit
from sexton.controller.requests.selections import BadRequest
from sexton.controller.server import Server
from sexton.core.events import OwnerDied, PilotStopRequested
from sexton.journal.memory import JournalError
from sexton.journal.writer import Journal
from sexton.mains import fleets
from sexton.mains.supervisor import AgentSupervisor
from sexton.model.nodes import ControllerSettings
from sexton.store.state_dir import IN_USE, Address, InUse, StateDirectory, StateError
from sexton.store.value_store import ValueStore
from sexton.wire.loop import Loop, Timer
from sexton.wire.process_watch import watch

DOWN_TIMEOUT_S = 30.0
# After a kill, an agent that has not left in this time is frozen.
_FROZEN_S = 12.0
_FIRST_AUDIT_S = 60.0
_AUDIT_S = 900.0
_ROUND_S = 1.0
# How long a private pool whose client died may take to wind up, before we say that it is in use.
_SUCCESSION_S = 60.0


def _take_lock(directory: StateDirectory) -> int:
    began = time.monotonic()
    while (lock := directory.lock()) is None:
        address, waited_s = directory.address(), time.monotonic() - began
        here = address and address.machine == rundir.machine()
        alive = address and (not here or is_alive(Process(address.pid, address.start)))
        orphaned = here and address and address.client and not is_alive(Process(*address.client))
        if address and alive and not (orphaned and waited_s < _SUCCESSION_S):
            who = f"the pool of pid {address.client[0]}" if address.client else "a service"
            where = "" if here else f" on {address.machine[0]}"
            raise InUse(f"the state directory {directory.path} is in use by {who}{where}")
        if waited_s > _SUCCESSION_S:
            raise InUse(f"the state directory {directory.path} is in use")
        time.sleep(0.02)
    return lock


class _Service:
    def __init__(
        self, directory: StateDirectory, settings: ControllerSettings, closing: float
    ) -> None:
        self._directory = directory
        self._settings = settings
        self.status = 0
        self._lock = _take_lock(directory)
        if (earlier := directory.address()) and earlier.machine == rundir.machine():
            rundir.remove(os.path.dirname(earlier.socket))
        self.loop = loop = Loop()
        self._cluster = cluster = core.ClusterState(settings.release_after_s)
        self._journal = Journal(cluster, directory.journal)
        blobs = ValueStore(directory.blobs, directory.incoming)
        self._controller = controller = Controller(loop, cluster, self._journal, blobs)
        controller.owner, controller.log = settings.owner, say
        controller.apply(self._journal.restore())
        self._abandoned = self._abandon_dead_pools()
        controller.ready = not settings.client
        self._balance = audit.GrantBalance()
        self._timer, self._auditor, self._rounds = Timer(loop), Timer(loop), Timer(loop)
        self._kill_at = math.inf
        self._rounds.set(_ROUND_S, self._look_at_directory)

        self._home, _ = rundir.create(short=True)
        try:
            self._listen()
        except BaseException:
            shutil.rmtree(self._home)
            raise
        self._supervisor = AgentSupervisor(controller, directory, settings)
        controller.complete, controller.close_within = self._supervisor.complete, self._close_within
        controller.on_resize = self._supervisor.resize
        controller.observers.append(self._review)
        for signum in (signal.SIGTERM, signal.SIGINT):
            loop.on_signal(signum, self._on_signal)
        loop.on_signal(signal.SIGHUP, lambda: None)
        if closing:  # the timeout of a `down`, which will ask again if it wants a short one
            self._close_within(max(closing, DOWN_TIMEOUT_S))
        else:
            self._supervisor.start()
        if settings.client:
            watch(loop, Process(*settings.client), lambda: self._close_within(None))
        else:
            self._auditor.set(_FIRST_AUDIT_S, self._audit)

    def _abandon_dead_pools(self) -> list[int]:
        jobs, owner = self._cluster.jobs.values(), self._settings.owner
        if owner is not None and (count := sum(not job.private for job in jobs)):
            raise StateError(
                f"{self._directory.path} holds {count:,} unfinished jobs of a service, which a "
                "private pool would cancel; use `sexton up`, or another directory"
            )
        pilots = self._cluster.live_pilots.values()
        if owner is not None and any(pilot.owner is None for pilot in pilots):
            raise StateError(
                f"{self._directory.path} holds a service's pilots; `sexton down` ends them"
            )
        dead = [pilot.id for pilot in pilots if pilot.owner not in (None, owner)]
        dead_pool = (job for job in jobs if job.private and job.owner != owner)
        ids = [job.id for job in dead_pool if not job.options.parent]  # those end with it
        self._controller.apply(OwnerDied(ids))
        self._controller.apply(PilotStopRequested("cancel", dead))
        return [each for each in ids if each in self._cluster.jobs]

    def _listen(self) -> None:
        directory, settings = self._directory, self._settings
        server = Server(self._controller, settings.lease_s)
        if settings.listen:
            from sexton.controller import tls_listener

            host, port = settings.listen
            settings.listen = (
                host,
                tls_listener.listen(server, directory.path, host, port, self._home),
            )
        home = self._home
        self._controller.make_fleet = partial(
            fleets.make, self._controller, server, settings, directory.path, home
        )
        if self._cluster.live_pilots:
            self._controller.need_fleet()
        path = f"{self._home}/socket"
        server.open_local(path)
        if not settings.client:
            with suppress(OSError):  # a full disk
                directory.write("service.json", settings)
        me = identify(os.getpid())
        directory.publish(self._lock, Address(path, *me, rundir.machine(), settings.client))

    def _audit(self) -> None:
        if self._controller.commit():
            self._controller.add_operation(audit.in_passing(self._controller, self._balance))
        self._auditor.set(_AUDIT_S, self._audit)

    def _look_at_directory(self) -> None:
        """Nobody could reach a service whose directory is gone, so it ends."""
        if not self._directory.holds(self._lock):
            self._close_within(DOWN_TIMEOUT_S)
            return
        if not self._controller.journal_error:
            self._journal.renew_reserve()
            if self._controller.journal_error:
                self.loop.soon(self._controller.settle)
        self._rounds.set(_ROUND_S, self._look_at_directory)

    def announce(self, as_json: bool) -> None:
        """In the foreground, says what `up` says, once it is ready."""

        def operation() -> Operation:
            try:
                yield from self._supervisor.complete(None)
            except BadRequest as error:
                say(str(error))
                self.status = 2
                self._close_within(0)
                return
            if as_json:
                with suppress(OSError):
                    os.write(1, msgspec.json.encode(views.status(self._controller)) + b"\n")
            else:
                say(f"up in {self._directory.path}, with pid {os.getpid()}")

        self._controller.add_operation(operation())

    def _on_signal(self) -> None:
        self._close_within(0 if self._controller.closing else DOWN_TIMEOUT_S)

    def _close_within(self, timeout_s: float | None) -> None:
        if self._controller.closing == "kill":
            return
        self._controller.close("kill" if timeout_s == 0 else "cancel")
        if timeout_s == 0:
            self._supervisor.wake_all()
            self._timer.set(_FROZEN_S, self._give_up)
        elif timeout_s is not None and self.loop.time() + timeout_s < self._kill_at:
            self._kill_at = self.loop.time() + timeout_s
            self._timer.set(timeout_s, lambda: self._close_within(0))

    def _give_up(self) -> None:
        self._supervisor.kill_all()
        self._controller.out_of_time = True
        self.loop.soon(self._controller.settle)
        for agent in list(self._controller.agents.values()):
            agent.drop()

    def _review(self) -> None:
        controller, cluster = self._controller, self._cluster
        if self._supervisor.failed:
            say("the pool's agent does not start")
            os._exit(1)
        if not controller.ready and self._supervisor.is_ready():
            # Until the dead pool's jobs have ended, their keys would find them.
            ranks = (
                cluster.ranks(cluster.jobs[each])
                for each in self._abandoned
                if each in cluster.jobs
            )
            nodes = [rank.lane.node for each in ranks for rank in each]
            if not any(
                (node.local or node.info.pilot in cluster.live_pilots) and not node.stuck
                for node in nodes
            ):
                controller.ready = True
                for client in list(controller.clients.values()):
                    client.resume()
        if controller.has_closed and not self._supervisor.has_agents:
            awaited = any(
                node.presence == "away" and node.attempts for node in cluster.nodes.values()
            )
            if controller.closing == "kill" or self._settings.client or not awaited:
                controller.dismiss_clients()
                self.loop.stop()

    def finish(self) -> None:
        for client in self._controller.clients.values():
            client.finish()
        if self._controller.pilot_manager:
            self._controller.pilot_manager.close()
        # Another service may have taken the path, and SQLite removes its log by name.
        if self._directory.holds(self._lock):
            self._journal.close()
            self._directory.remove("service.json")
        self._directory.publish(self._lock, None)
        shutil.rmtree(self._home, ignore_errors=True)


def main(
    path: str, settings: bytes, verdict: int | None, closing: float, as_json: bool = False
) -> None:
    """`verdict` is a pipe, which is closed once clients can connect, or gets the reason why not."""
    start_clean([] if verdict is None else [verdict])
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    decoded = msgspec.json.decode(settings, type=ControllerSettings)
    try:
        service = _Service(StateDirectory(path), decoded, closing)
    except (StateError, JournalError, OSError) as error:
        if verdict is None:
            say(str(error))
        else:
            os.write(verdict, str(error).encode(errors="backslashreplace"))
        sys.stderr.flush()
        os._exit(IN_USE if isinstance(error, InUse) and verdict is not None else 2)
    if decoded.listen:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    if verdict is None:
        service.announce(as_json)
    else:
        os.close(verdict)
    service.loop.run()
    service.finish()
    os._exit(service.status)
