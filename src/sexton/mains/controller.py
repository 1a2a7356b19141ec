"""The controller of a state directory: of a service, or of a private pool that keeps a journal."""

import math
import os
import shutil
import signal
import sys
import time
from contextlib import suppress

import msgspec

from sexton import core
from sexton.contain import rundir, shortage
from sexton.contain.process import Process, identify, is_alive
from sexton.contain.startup import raise_file_limit, say, start_clean
from sexton.controller.controller import Controller
from sexton.controller.operations import Operation
from sexton.controller.requests import audit
from sexton.controller.requests.context import BadRequest
from sexton.core.events import OwnerDied, PilotStopRequested
from sexton.journal.interface import JournalError
from sexton.journal.writer import JournalWriter
from sexton.mains.assembly import ControllerProcess
from sexton.mains.supervisor import AgentSupervisor
from sexton.model.nodes import ControllerSettings, NodeSetup
from sexton.store.state_dir import IN_USE, Address, InUse, StateDirectory, StateError
from sexton.store.value_store import PersistentValueStore
from sexton.wire.loop import Loop, Timer, watch_process

DOWN_TIMEOUT_S = 30.0
# After a kill, an agent that has not left in this time is frozen.
_FROZEN_S = 12.0
_JOURNAL_FILES = 4
_FIRST_AUDIT_S = 60.0
_AUDIT_S = 900.0
_DIRECTORY_CHECK_S = 1.0
# How long a private pool whose client died may take to end, before we say that it is in use.
_LOCK_TIMEOUT_S = 60.0
# Clients hold the lock for a moment, to see whether a controller on another machine has it.
_PROBED_S = 0.5


def _take_lock(directory: StateDirectory) -> int:
    began = time.monotonic()
    while (lock := directory.lock()) is None:
        address, waited_s = directory.address(), time.monotonic() - began
        here = address and address.machine == rundir.machine()
        is_seen = here and address and is_alive(Process(address.pid, address.start))
        alive = is_seen or (not here and waited_s > _PROBED_S)
        orphaned = here and address and address.client and not is_alive(Process(*address.client))
        if address and alive and not (orphaned and waited_s < _LOCK_TIMEOUT_S):
            who = f"the pool of pid {address.client[0]}" if address.client else "a service"
            where = "" if here else f" on {address.machine[0]}"
            raise InUse(f"the state directory {directory.path} is in use by {who}{where}")
        if waited_s > _LOCK_TIMEOUT_S:
            raise InUse(f"the state directory {directory.path} is in use")
        time.sleep(0.02)
    return lock


def _open_journal(path: str) -> JournalWriter:
    shortage.retry(shortage.check_room, _JOURNAL_FILES)  # SQLite would not say what it lacks
    return JournalWriter(path)


def _stop_dead_pools(controller: Controller, owner: int | None, path: str) -> list[int]:
    """Ends the jobs and pilots of private pools other than ours. Returns the jobs that live on."""
    cluster = controller.cluster
    jobs, pilots = cluster.jobs.values(), cluster.live_pilots.values()
    if owner is not None and (
        count := cluster.live - sum(job.count for job in jobs if job.private)
    ):
        raise StateError(
            f"{path} holds {count:,} unfinished jobs of a service, which a "
            "private pool would cancel; use `sexton up`, or another directory"
        )
    if owner is not None and any(pilot.owner is None for pilot in pilots):
        raise StateError(f"{path} holds a service's pilots; `sexton down` ends them")
    dead = [pilot.id for pilot in pilots if pilot.owner not in (None, owner)]
    of_dead_pools = (job for job in jobs if job.private and job.owner != owner)
    ids = [job.id for job in of_dead_pools if not job.options.parent]  # those end with it
    controller.apply(OwnerDied(ids))
    controller.apply(PilotStopRequested("cancel", dead))
    left = (cluster.jobs[each] for each in ids if each in cluster.jobs)
    return [job.id + at for job in left for at in range(job.count)]


class _JournaledProcess(ControllerProcess):
    def __init__(
        self, directory: StateDirectory, settings: ControllerSettings, closing: float
    ) -> None:
        self._directory = directory
        self.status = 0
        self._lock = _take_lock(directory)
        if (earlier := directory.address()) and earlier.machine == rundir.machine():
            rundir.remove(os.path.dirname(earlier.socket))
        self.loop = loop = Loop()
        self._journal = _open_journal(directory.journal)
        cluster = core.ClusterState(settings.release_after_s, dict(settings.shared))
        store = PersistentValueStore(directory.blobs, directory.incoming)
        store.restore()
        controller = Controller(loop, cluster, self._journal, store)
        controller.apply(self._journal.snapshot())
        self._of_dead_pools = _stop_dead_pools(controller, settings.owner, directory.path)

        self._run_dir, _ = rundir.create(short=True)
        super().__init__(controller, settings, directory.path, self._run_dir)
        try:
            self._listen()
        except BaseException:
            shutil.rmtree(self._run_dir)
            raise
        self.is_ready = not settings.client
        self._balance = audit.GrantBalance()
        self._close_timer = Timer(loop)
        self._kill_at = math.inf
        self._supervisor = AgentSupervisor(self, directory, settings)
        raise_file_limit()  # each client takes a descriptor
        controller.flush_listeners.append(self._review)
        Timer(loop).set(_DIRECTORY_CHECK_S, self._check_directory)
        for signum in (signal.SIGTERM, signal.SIGINT):
            loop.on_signal(signum, lambda: self.close_within(0 if self.closing else DOWN_TIMEOUT_S))
        loop.on_signal(signal.SIGHUP, lambda: None)
        if closing:  # the timeout of a `down`, which will ask again if it wants a short one
            self.close_within(max(closing, DOWN_TIMEOUT_S))
        else:
            self._supervisor.start()
        if settings.client:
            watch_process(loop, Process(*settings.client), lambda: self.close_within(None))
        else:
            Timer(loop).set(_FIRST_AUDIT_S, self._audit)

    def _listen(self) -> None:
        directory, settings = self._directory, self.settings
        if settings.listen:
            from sexton.controller.tls_listener import listen

            host, port = settings.listen
            port = listen(self.server.open_remote, directory.path, host, port, self._run_dir)
            settings.listen = host, port
        if self.cluster.live_pilots or self.cluster.unsaved.pilots:
            self.pilot_manager()
        path = f"{self._run_dir}/socket"
        self.run_directory.on_check.append(self.server.open_local(path).ensure)
        if not settings.client:
            with suppress(OSError):  # a full disk
                directory.write("service.json", settings)
        me = identify(os.getpid())
        directory.publish(self._lock, Address(path, *me, rundir.machine(), settings.client))

    def ensure_agent(self, setup: NodeSetup | None) -> Operation:
        return self._supervisor.ensure_agent(setup)

    def on_resized(self, cpus: int) -> None:
        self._supervisor.remember_size(cpus)

    def _audit(self) -> None:
        if self.controller.commit():
            self.controller.operations.start(audit.run_periodic(self.ctx, self._balance))
        Timer(self.loop).set(_AUDIT_S, self._audit)

    def _check_directory(self) -> None:
        """Nobody could reach a service whose directory is gone, so it ends."""
        if not self._directory.holds(self._lock):
            self.close_within(DOWN_TIMEOUT_S)
            return
        self.controller.store.restore()
        if not self.controller.journal_error:
            self._journal.renew_reserve()
            if self.controller.journal_error:
                self.controller.flush_soon()
        Timer(self.loop).set(_DIRECTORY_CHECK_S, self._check_directory)

    def announce(self, as_json: bool) -> None:
        """In the foreground, says what `up` says, once it is ready."""

        def operation() -> Operation:
            try:
                yield from self._supervisor.ensure_agent(None)
            except BadRequest as error:
                say(str(error))
                self.status = 2
                self.close_within(0)
                return
            if as_json:
                with suppress(OSError):
                    os.write(1, msgspec.json.encode(self.ctx.status()) + b"\n")
            else:
                say(f"up in {self._directory.path}, with pid {os.getpid()}")

        self.controller.operations.start(operation())

    def close_within(self, timeout_s: float | None) -> None:
        if self.closing == "kill":
            return
        self.close("kill" if timeout_s == 0 else "cancel")
        if timeout_s == 0:
            self._supervisor.wake_all()
            self._close_timer.set(_FROZEN_S, self._kill_agents)
        elif timeout_s is not None and self.loop.time() + timeout_s < self._kill_at:
            self._kill_at = self.loop.time() + timeout_s
            self._close_timer.set(timeout_s, lambda: self.close_within(0))

    def _kill_agents(self) -> None:
        self._supervisor.kill_all()
        self.waits_for_engines = False
        self.controller.flush_soon()
        for agent in list(self.controller.outbox.agents.values()):
            agent.drop()

    def _review(self) -> None:
        cluster = self.cluster
        if self._supervisor.failed:
            say("the pool's agent does not start")
            os._exit(1)
        if not self.is_ready and self._supervisor.is_ready():
            # Until the dead pool's jobs have ended, their keys would find them.
            jobs = filter(None, map(cluster.holding, self._of_dead_pools))
            nodes = (rank.lane.node for job in jobs for rank in cluster.ranks(job))
            ours = (node for node in nodes if node.local or node.info.pilot in cluster.live_pilots)
            if all(node.stuck for node in ours):
                self.is_ready = True
                self.controller.outbox.resume_clients()
        if self.has_closed and not self._supervisor.has_agents:
            awaited = any(n.presence == "away" and n.attempts for n in cluster.nodes.values())
            if self.closing == "kill" or self.settings.client or not awaited:
                self.stop()

    def finish(self) -> None:
        for client in self.controller.outbox.clients.values():
            client.finish()
        self.close_pilot_manager()
        # Another service may have taken the path, and SQLite removes its log by name.
        if self._directory.holds(self._lock):
            self._journal.close()
            self._directory.remove("service.json")
        self._directory.publish(self._lock, None)
        shutil.rmtree(self._run_dir, ignore_errors=True)


def _sweep_abandoned(directory: StateDirectory) -> None:
    rundir.clear_abandoned()
    for name in directory.local_names():
        for path in () if directory.local_agent(name) else directory.run_dirs(name):
            rundir.clear_own(path)


def main(
    path: str, settings: bytes, ready_pipe: int | None, closing: float, as_json: bool = False
) -> None:
    """`ready_pipe` is closed once clients can connect, or gets the reason why not."""
    start_clean([] if ready_pipe is None else [ready_pipe])
    decoded = msgspec.json.decode(settings, type=ControllerSettings)
    try:
        service = _JournaledProcess(StateDirectory(path), decoded, closing)
    except (StateError, JournalError, OSError) as error:
        if isinstance(error, JournalError):  # no agent will start, to sweep after an earlier crash
            _sweep_abandoned(StateDirectory(path))
        if ready_pipe is None:
            say(str(error))
        else:
            os.write(ready_pipe, str(error).encode(errors="backslashreplace"))
        sys.stderr.flush()
        os._exit(IN_USE if isinstance(error, InUse) and ready_pipe is not None else 2)
    if ready_pipe is None:
        service.announce(as_json)
    else:
        os.close(ready_pipe)
    service.loop.run()
    service.finish()
    os._exit(service.status)
