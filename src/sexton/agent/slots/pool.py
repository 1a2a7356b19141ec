"""A node's slots: gives each lane one, keeps idle ones for reuse, and closes them all in the end.

An attempt waits here while the node is short of something, or has too many workers. It never blocks
on a child and runs no user code.
"""

import math
import os
from collections.abc import Callable, Hashable
from contextlib import suppress
from itertools import count

from msgspec import structs

from sexton.agent import attempts, environment, keeper_handle
from sexton.agent.slots.backoff import Backoff
from sexton.agent.slots.base import Slot, SlotListener
from sexton.agent.slots.command import CommandSlot
from sexton.agent.slots.external import ExternalSlot, ExternalWorker
from sexton.agent.slots.worker import WorkerSlot
from sexton.contain import shortage
from sexton.model.jobs import UNIT, Context, Options, Outcome
from sexton.model.tasks import Call, Command
from sexton.model.units import printable
from sexton.protocol.agent import Assign, Returned, StopMode
from sexton.store.transfer import read_values
from sexton.wire.loop import Timer

_TAIL_BYTES = 300
# So many workers are started ahead of need, and stay however long they are idle.
RESERVE = 2
# Beyond one for each CPU, how many more workers may be retiring before new ones wait for them.
_MORE_RETIRING = 5
# At the limit on processes it leaves so many free, unless only a few jobs are running.
_LEFT_FOR_USER = 4
_ALWAYS_RUNNING = 3
_OF_A_SLOT = 2
_MAX_LAUNCHER_FILES = 200
_IDLE_TIMEOUT_S = environment.seconds("SEXTON_IDLE_TIMEOUT", 10)
_INITIALIZER_FACTOR = 30  # a worker that ran an initializer may be idle this much longer


class SlotPool:
    def __init__(self, node: keeper_handle.NodeConfig, cpus: int, listener: SlotListener) -> None:
        self.node = node
        self.listener = listener
        self.failed_starts: dict[Hashable, int] = {}
        self.deadline: float | None = None
        self.all: set[Slot] = set()
        self._max_workers = math.ceil(cpus / UNIT)
        self._lanes: dict[int, Slot] = {}
        self._numbers: dict[Slot, int] = {}
        self._idle: dict[Slot, float] = {}  # and since when; the longest first
        self._externals: set[ExternalSlot] = set()
        self._idle_timer = Timer(node.loop)
        self.is_closing = False
        self._on_closed: Callable[[bool], None] | None = None
        self._force = False
        self._waiting: dict[int, tuple[Assign, Context]] = {}  # for a slot, by lane
        self._gives_one_up = False  # the next slot to fall idle retires, to leave room
        self._backoff = Backoff(node.loop, listener.on_shortage, self._start_waiting)
        node.directory.on_restored.append(self._on_directory_restored)

    def start(self, assign: Assign, context: Context) -> None:
        if assign.devices or assign.hosts:
            assign = environment.with_grant(assign, self.node.devices)
        if assign.rank and assign.options.starts_once:
            assign = self._for_later_node(assign)
        if assign.follows:
            self._follow(assign, context)
            return
        if assign.lane in self._waiting:
            self.listener.on_report(Returned([assign.attempt]))
            return
        slot = self._lanes.get(assign.lane)
        if not (slot or self._waiting):
            slot = self._take_slot(assign, context)
        if slot:
            slot.add(self._pinned(assign), context)
        else:
            self.wait_for_slot(assign, context)

    def _for_later_node(self, assign: Assign) -> Assign:
        """There the job is only what its launcher starts. A function's ranks need the call."""
        task = assign.task if assign.options.mpi else Command(self.node.mpi.server_argv())
        options = structs.replace(assign.options, stdout=None, stderr=None)
        return structs.replace(assign, task=task, options=options)

    def _follow(self, assign: Assign, context: Context) -> None:
        reserved = self._lanes.get(assign.follows)
        if reserved and not reserved.retiring:
            reserved.add(self._pinned(assign), context)
            return
        if assign.options.actor:  # or the call would come straight back
            self.listener.on_not_serving(assign.follows)
        self.listener.on_report(Returned([assign.attempt]))

    def _pinned(self, assign: Assign) -> Assign:
        return self.node.cores.take(assign) if assign.options.pin else assign

    def on_shortage(self, why: str) -> None:
        self._backoff.on_failure(why)

    def wait_for_slot(self, assign: Assign, context: Context) -> None:
        self._waiting[assign.lane] = assign, context
        self.node.loop.soon(self._start_waiting)

    def _start_waiting(self) -> None:
        own = [each for each in self._idle if each not in self._externals]
        if own and self._gives_one_up and self._backoff.is_short:
            self._gives_one_up = False
            own[0].retire(force=False)
        for lane in list(self._waiting):
            if lane in self._waiting and (slot := self._take_slot(*self._waiting[lane])):
                assign, context = self._waiting.pop(lane)
                slot.add(self._pinned(assign), context)
        if self._waiting:  # what is idle is of no use to them, and holds what they lack
            for slot in [each for each in self._idle if each not in self._externals]:
                slot.retire(force=False)

    def _may_open(self, *, is_worker: bool) -> bool:
        """In a shortage slots start one by one, as several might each get half of what is left."""
        if self._backoff.is_short and (
            self._backoff.is_paused
            or any(slot.is_starting for slot in self._lanes.values())
            or not self._leaves_room()
        ):
            return False
        most = max(len(self._lanes) + 1, self._max_workers) + self._max_workers + _MORE_RETIRING
        if not is_worker or len(self.all) < most:
            return True
        return sum(type(slot) is WorkerSlot and not slot.stuck for slot in self.all) < most

    def _leaves_room(self) -> bool:
        """At the limit on processes, the user needs a few for a shell, `status` and `down`."""
        if len(self._lanes) < _ALWAYS_RUNNING:
            return True
        room = shortage.room_for_processes(_LEFT_FOR_USER + _OF_A_SLOT)
        self._gives_one_up = room < _LEFT_FOR_USER
        if is_tight := room < _LEFT_FOR_USER + _OF_A_SLOT:
            self.on_shortage(shortage.describe(shortage.no_process()))
        return not is_tight

    def _on_directory_restored(self) -> None:
        """Workers have lost the files for their output and their stacks, so they are replaced."""
        self.node.servers.write_records()
        for slot in self.all:
            if slot.keeper:
                slot.keeper.write_record()
        for worker in self.workers():
            worker.retire_after_call()

    def number_of(self, slot: Slot) -> int:
        """What {%} stands for. A slot takes the lowest that is free, and keeps it until idle."""
        if slot not in self._numbers:
            taken = set(self._numbers.values())
            self._numbers[slot] = next(number for number in count(1) if number not in taken)
        return self._numbers[slot]

    def _slot_of(self, assign: Assign) -> Slot | None:
        slot = self._lanes.get(assign.follows or assign.lane)
        return slot if slot and slot.has(assign.attempt) else None

    def stop(self, assign: Assign, stop_mode: StopMode) -> None:
        if slot := self._slot_of(assign):
            slot.stop(assign.attempt, stop_mode)
        elif (waiting := self._waiting.get(assign.lane)) and waiting[0].attempt == assign.attempt:
            del self._waiting[assign.lane]
            self.listener.on_report(Returned([assign.attempt]))

    def signal(self, assign: Assign, signum: int) -> None:
        if slot := self._slot_of(assign):
            slot.signal(assign.attempt, signum)

    def fence(self, deadline: float) -> None:
        self.deadline = deadline
        for slot in self.all:
            slot.renew_fence()

    def is_past_fence(self, assign: Assign) -> bool:
        passed = self.deadline is not None and self.node.loop.boot_time() >= self.deadline
        return passed and assign.options.may_rerun

    def running(self, assign: Assign | None) -> Slot | None:
        """The slot that has this attempt first in its queue."""
        slot = self._slot_of(assign) if assign else None
        if not (slot and assign):
            return None
        is_first = slot.attempts and slot.attempts[0].attempt == assign.attempt
        return slot if is_first or assign.options.is_actor else None

    def partial_output(self, attempt: int, outcome: Outcome) -> Outcome:
        for stream in ("stdout", "stderr"):
            with suppress(OSError):
                name = f"{attempt}.{stream}"
                setattr(outcome, stream, (name, os.path.getsize(f"{self.node.blobs}/{name}")))
        return outcome

    def log_tail(self, outcome: Outcome) -> str:
        value = outcome.stderr or outcome.stdout
        size = len(value) if isinstance(value, bytes) else value[1]
        tail = read_values(self.node.blobs, [value], max(0, size - _TAIL_BYTES))
        self.discard(outcome)
        return printable(" ".join(tail.decode(errors="replace").strip().splitlines()[-3:]))

    def discard(self, outcome: Outcome) -> None:
        for name, _ in outcome.files():
            with suppress(FileNotFoundError):
                os.unlink(f"{self.node.blobs}/{name}")

    def _key(self, assign: Assign, context: Context) -> tuple[Hashable, bool]:
        """What a slot must have been set up for, and whether it is fenced."""
        options = assign.options
        fenced = self.deadline is not None and options.may_rerun
        if isinstance(assign.task, Command):
            return (fenced, assign.attempt >= attempts.FIRST_HOOK), fenced
        workers, how = context.workers or context.id, (options.starts_once, options.mpi)
        return (fenced, workers, options.cpus, options.env, options.memory, how), fenced

    def _take_slot(self, assign: Assign, context: Context) -> Slot | None:
        slot = self._find_slot(self._pinned(assign), context)
        if slot is None:
            self.node.cores.give_back(assign.lane)
        return slot

    def _find_slot(self, assign: Assign, context: Context) -> Slot | None:
        key, fenced = self._key(assign, context)
        is_command = isinstance(assign.task, Command)
        if assign.options.is_actor or attempts.is_warm(assign):
            return self._reserve(assign, key, fenced)
        may_be_external = self._externals and not (is_command or assign.options.starts_once)
        slot = self._take_external(assign, context) if may_be_external else None
        # A slot's attempts must come in rising order.
        usable = (s for s in reversed(self._idle) if s.key == key and s.newest < assign.attempt)
        if slot := slot or next(usable, None):
            del self._idle[slot]
        else:
            if not is_command:
                self._make_room()
            if not self._may_open(is_worker=not is_command):
                return None
            slot = (CommandSlot if is_command else WorkerSlot)(self, key, fenced)
            self.all.add(slot)
        slot.lane = assign.lane
        self._lanes[assign.lane] = slot
        return slot

    def _reserve(self, assign: Assign, key: Hashable, fenced: bool) -> Slot | None:
        if not self._may_open(is_worker=True):
            return None
        slot: Slot
        if assign.options.is_actor:
            from sexton.agent.slots.actor import ActorSlot

            slot = ActorSlot(self, key, fenced)
        else:
            from sexton.agent.slots.warm import WarmSlot

            slot = WarmSlot(self, key, fenced, _IDLE_TIMEOUT_S * _INITIALIZER_FACTOR)
        self.all.add(slot)
        self._lanes[assign.lane], slot.lane = slot, assign.lane
        return slot

    def _take_external(self, assign: Assign, context: Context) -> Slot | None:
        """They come first, as whoever started one wants it used."""
        key, fenced = self._key(assign, context)
        idle = [s for s in self._externals if s in self._idle and s.python == context.version]
        for slot in idle:
            if slot.key == key and slot.newest < assign.attempt:
                return slot
        for slot in idle:
            if slot.key is None:
                slot.bind(key, fenced, assign, context)
                return slot
        if idle:
            idle[0].retire(force=False)  # it comes back unbound
        return None

    def add_external(self, worker: ExternalWorker) -> None:
        try:
            slot = ExternalSlot(self, worker)
        except OSError:  # it has been turned away
            return
        self.all.add(slot)
        self._externals.add(slot)
        self.on_slot_changed(slot)

    def warm(self, context: Context) -> None:
        if context.initializer and self.node.devices:
            return  # it may want a GPU, and only a job's grant brings one
        likely = Assign(0, 0, 0, 0, context.id, Call(b"", b""), Options())
        for _ in range(min(RESERVE, self._max_workers) - len(self.workers())):
            if not self._may_open(is_worker=True):
                return
            slot = WorkerSlot(self, *self._key(likely, context))
            self.all.add(slot)
            slot.open(likely, context)
            self.on_slot_changed(slot)

    def workers(self) -> list[WorkerSlot]:
        return [slot for slot in self.all if isinstance(slot, WorkerSlot) and not slot.retiring]

    def retire(self, pool: int, busy_too: bool) -> None:
        for slot in self.workers():
            if slot.pool == pool and (
                busy_too or slot in self._idle or (slot.is_reserved and not slot.attempts)
            ):
                slot.retire_after_call()

    def resize(self, cpus: int) -> None:
        self._max_workers = math.ceil(cpus / UNIT)
        self._make_room(wanted=0)

    def _make_room(self, wanted: int = 1) -> None:
        """Idle workers of another environment give way, so that their number stays bounded."""
        spare = [slot for slot in self._idle if type(slot) is WorkerSlot]
        busy = sum(type(slot) is WorkerSlot for slot in self._lanes.values())
        for slot in spare[: max(0, len(spare) + busy + wanted - self._max_workers)]:
            slot.retire(force=False)

    def _retire_idle(self) -> None:
        """Retires what has been idle for long, but for a reserve of each kind."""
        self._make_room(wanted=0)
        if len(self.node.mpi.files) > _MAX_LAUNCHER_FILES:
            self.node.mpi.files.keep_only(b"\0".join(v for s in self.all for v in s.env.values()))
        now, waits = self.node.loop.time(), []
        for kind in (WorkerSlot, CommandSlot):
            for slot in [each for each in self._idle if type(each) is kind][:-RESERVE]:
                factor = _INITIALIZER_FACTOR if slot.has_initializer else 1
                if (wait_s := self._idle[slot] + _IDLE_TIMEOUT_S * factor - now) > 0:
                    waits.append(wait_s)
                else:
                    slot.retire(force=False)
        if waits:
            self._idle_timer.set(min(waits), self._retire_idle)

    def on_slot_ready(self) -> None:
        if self._waiting:
            self.node.loop.soon(self._start_waiting)

    def on_slot_changed(self, slot: Slot) -> None:
        is_free = slot.closed if slot.is_reserved else not slot.attempts
        if is_free and slot.lane is not None:
            del self._lanes[slot.lane]
            self.node.cores.give_back(slot.lane)
            slot.lane = None
            self._numbers.pop(slot, None)
        if slot.retiring:
            self._idle.pop(slot, None)
        elif is_free:
            self._idle[slot] = self.node.loop.time()
            if len(self.all) > min(RESERVE, self._max_workers) and not self._idle_timer.is_set:
                self._idle_timer.set(min(_IDLE_TIMEOUT_S, 1.0), self._retire_idle)
        if slot.closed:
            self.all.discard(slot)
            self._externals.discard(slot)
        if self._waiting:
            self.node.loop.soon(self._start_waiting)
        if self._on_closed:
            self.node.loop.soon(self._continue_closing)

    def close(self, force: bool, then: Callable[[bool], None]) -> None:
        """Call it once no attempt is left but stuck ones. `then` learns whether all is gone."""
        self._on_closed, self.is_closing = then, True
        self._force |= force
        for slot in list(self.all):
            if not slot.attempts and (force or not slot.retiring):
                slot.retire(self._force)
        self.node.loop.soon(self._continue_closing)

    def _continue_closing(self) -> None:
        for slot in list(self._idle):
            slot.retire(self._force)
        if not self._on_closed or not all(slot.stuck for slot in self.all):
            return
        then, self._on_closed = self._on_closed, None
        clean = not self.all
        for slot in list(self.all):
            slot.close()
        self.node.servers.close(lambda in_time: then(clean and in_time))
