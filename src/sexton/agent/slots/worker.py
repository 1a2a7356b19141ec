"""A slot whose keeper holds one Python worker. The two end together."""

import os
import signal
import socket
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from itertools import count

from sexton.agent import environment
from sexton.agent.keeper_handle import KeeperHandle, KeeperSource
from sexton.agent.pinning import pinned_cpus
from sexton.agent.slots.base import Slot, SlotHost, reason_for
from sexton.agent.slots.output_relay import FOLLOW_S, STREAMS, OutputRelay, read_crash_file
from sexton.contain import channel, messages
from sexton.contain.held_results import HeldResults
from sexton.contain.messages import RANGE, RESULT, WORKER
from sexton.contain.process import Process
from sexton.model.jobs import DEFAULT_GRACE_S, Context, Outcome, OutputStream, Reason, Value
from sexton.model.resources import whole_cpus
from sexton.model.tasks import Call, CallRange
from sexton.model.units import show_returncode
from sexton.protocol.agent import Assign, Progress, Relayed, Returned, StopMode, Stopping
from sexton.wire.loop import Timer
from sexton.wire.stream import ByteStream

# A worker that has not said hello in this time never will. Its initializer may take any time.
_START_TIMEOUT_S = environment.seconds("SEXTON_START_TIMEOUT", 120)
_numbers = count(1)


class WorkerSlot(Slot):
    has_worker = True
    external = False

    def __init__(self, host: SlotHost, key: Hashable, fenced: bool) -> None:
        super().__init__(host, key, fenced)
        self.pool = self._first_context = 0
        self._number = next(_numbers)
        self.pid: int | None = None
        self._code = f"{host.node.blobs}/{self.mark}.zip"
        self._start_timer = Timer(host.node.loop)
        self._cpu_s = 0.0  # that its calls have accounted for
        self._worker: ByteStream | None = None
        self._held_outcome: Outcome | None = None  # not final until the tree is empty
        self._crash_file = f"{host.node.run_dir}/crash-{self.mark}"
        self._held_results = HeldResults(f"{host.node.run_dir}/held-{self.mark}")
        self._is_reading = False
        self._began_at = 0.0
        self._output_relay: OutputRelay | None = None  # for a client that follows its jobs' output
        self._relay_timer = Timer(host.node.loop)
        self._is_last_call = self._calls_closed = self._was_stopped = False

    def _open(self, assign: Assign, context: Context) -> KeeperHandle:
        env, context = self._environment(assign, context)
        server = self.node.servers.for_workers(context, env)
        keeper = self._fork(server, assign.options.grace_s)
        self._set_up(assign, env, context)
        return keeper

    def _environment(self, assign: Assign, context: Context) -> tuple[dict[bytes, bytes], Context]:
        node = self.node
        env = self.env = node.environment(assign, context, self.mark)
        if node.is_elsewhere(context) or self.external:
            context = environment.remote_context(context, node.run_dir, own_path=not self.external)
        return env, context

    def _fork(self, source: KeeperSource, grace_s: float) -> KeeperHandle:
        ours, theirs = socket.socketpair()
        with theirs:
            # The end of this stream needs no handler: the keeper will say how the worker died.
            self._worker = ByteStream(self._loop, ours, self._on_frames, lambda: None)
            self._start_timer.set(_START_TIMEOUT_S, partial(self._on_start_timeout, source))
            fds = [self._queue.open(), theirs.fileno()]
            return KeeperHandle(self, source, grace_s, fds)

    def _set_up(self, assign: Assign, env: dict[bytes, bytes], context: Context) -> None:
        assert self._worker
        node, path, options = self.node, context.path, assign.options
        self.pool, self.has_initializer = context.pool, bool(context.initializer)
        if node.remote and context.code:  # a name of its own, as the cache may drop the file
            with suppress(OSError):
                os.link(f"{node.blobs}/{context.code[0]}", self._code)
                path = [*path, os.fsencode(self._code)]
        elif context.host and context.code:
            path = [*path, os.fsencode(f"{node.blobs}/{context.code[0]}")]
        setup = messages.WorkerSetup(
            env=env,
            cwd=context.cwd,
            path=path,
            argv=context.argv,
            initializer=context.initializer,
            preload=context.preload,
            authkey=context.authkey,
            max_tasks=self._max_tasks(assign, context),
            memory=options.memory,
            logs=(self._log_path("stdout"), self._log_path("stderr")) if node.logs else None,
            number=self._number,
            crash_file=self._crash_file,
            settings=context.settings,
            sources=context.sources,
            imports_script=context.imports_script,
            private=context.private,
            durable=context.durable,
            is_retry=context.is_retry,
            is_remote=self.node.is_elsewhere(context),
            workers=context.workers,
            result_prefix=self._result_files.prefix,
            umask=context.umask,
            limits=environment.limits_for(context, node.is_elsewhere(context)),
            is_actor=options.is_actor,
            cpus=pinned_cpus(options),
            mpi_ranks=options.nodes * whole_cpus(options) if options.mpi else 0,
            mpi_server=tuple(node.mpi.server_argv()) if options.mpi and assign.rank else (),
        )
        self._sent_context, self._first_context = context.id, assign.context
        if node.logs and context.private:
            self._output_relay = OutputRelay(self.pool, self._log_path, self._listener.on_relay)
        self._worker.write(channel.pack(tuple(setup)))

    def _max_tasks(self, assign: Assign, context: Context) -> int | None:
        """Only an exit frees a device."""
        return 1 if assign.devices and not self.is_reserved else context.max_tasks

    def _on_start_timeout(self, source: KeeperSource) -> None:
        """It, its keeper or its fork server hangs. Its jobs go to the next one."""
        assert self.keeper
        if not self.keeper.process:
            source.kill()
        self.keeper.give_up()

    def view(self) -> tuple[int, int | None, str, int | None, bool]:
        busy, is_unbound = self._ready and self.attempts, self.key is None
        state = "busy" if busy else "idle" if self._ready or is_unbound else "starting"
        return self._number, self.pid, state, self.attempts[0].job if busy else None, self.external

    def _frame(self, assign: Assign, context: Context) -> channel.Frame:
        """The arguments of `WorkerProcess._serve`, or of its `_serve_range`."""
        call, options = assign.task, assign.options
        assert isinstance(call, Call | CallRange)
        named = (assign.attempt, assign.job, assign.number)
        frame: channel.Frame = (*named, call.function, call.arguments, call.reusable)
        update = None
        if context.id != self._sent_context and self.keeper:
            self._sent_context, update = context.id, (context.settings, context.sources)
        if isinstance(call, CallRange):
            return (RANGE, *frame, update, self._held_results.open())
        frame += options.cwd, bool(options.files or options.fetch)
        if assign.values is not None:
            values = [assign.values[each] for each in call.jobs]
            return (*frame, update, environment.output_paths(assign), values)
        if update or options.stdout or options.stderr:
            return (*frame, update, environment.output_paths(assign))
        return frame

    def add(self, assign: Assign, context: Context) -> None:
        if self._is_last_call:
            self._listener.on_report(Returned([assign.attempt]))
        else:
            if self._ready and not self.attempts:
                self._began_at = self._loop.time()
            super().add(assign, context)

    def _on_begun(self) -> None:
        super()._on_begun()
        self._began_at = self._loop.time()
        if self._output_relay and not self._relay_timer.is_set:
            self._relay_timer.set(FOLLOW_S, self._relay_output)

    def _relay_output(self) -> None:
        assert self._output_relay
        if self.attempts:
            head = self.attempts[0]
            pieces = self._output_relay.read(head)
            # The worker empties its files after each call, and says so before it begins the next.
            self._read_pending()
            if self.attempts and self.attempts[0] is head:
                self._output_relay.relay(pieces)
        if self.attempts:
            self._relay_timer.set(FOLLOW_S, self._relay_output)

    def _finish(self, outcome: Outcome) -> None:
        if self._output_relay and (outcome.stdout or outcome.stderr):
            self._output_relay.relay_rest(self.attempts[0], outcome, self.node.blobs)
        self._began_at = self._loop.time()
        super()._finish(outcome)

    def _on_timeout(self) -> None:
        """SIGURG makes the worker write its stack to its crash file."""
        assert self.keeper
        self.keeper.send(messages.SignalMainUnreported(WORKER, int(signal.SIGURG)))
        super()._on_timeout()

    def stop(self, attempt: int, stop_mode: StopMode) -> None:
        """The initializer may have opened a device, so its grant lasts as long as the worker."""
        if not self.is_reserved and self.attempts[0].devices:
            if stop_mode == "withdraw":
                return
            if unclaimed := self._queue.take_back():
                self.attempts.extend(unclaimed)
                self._held_outcome = self._held_outcome or Outcome(reason=stop_mode)
        super().stop(attempt, stop_mode)

    def _interrupt(self, attempt: int, grace_s: float) -> None:
        self._stop_worker(grace_s)

    def _signal(self, attempt: int, signum: int) -> None:
        self.retiring = True  # so that a signal that comes late hits no other job
        super()._signal(WORKER, signum)

    def adopt(self, process: Process, then: Callable[[bool], None]) -> None:
        """Only its keeper can tell whether that has left something, so the worker must end."""
        assert self.keeper
        self.retire_after_call()
        self.keeper.adopt(WORKER, process, then)

    def _signal_target(self) -> Assign:
        return self.attempts[-1]

    def output_path(self, stream: OutputStream) -> str | None:
        return self.node.logs and self._log_path(stream)

    def _log_path(self, stream: OutputStream) -> str:
        return f"{self.node.logs}/{self.mark}.{stream}"

    def _with_partial_output(self, attempt: int, outcome: Outcome) -> Outcome:
        for stream in STREAMS:
            with suppress(OSError):
                path = self.output_path(stream)
                if path and not getattr(outcome, stream) and (size := os.path.getsize(path)):
                    os.rename(path, f"{self.node.blobs}/{attempt}.{stream}")
                    setattr(outcome, stream, (f"{attempt}.{stream}", size))
        line, outcome.stack = read_crash_file(self._crash_file)
        outcome.stdout = outcome.stdout or line
        return outcome

    def retire_after_call(self) -> None:
        self._is_last_call = True
        self._take_back()
        if not self.attempts:
            self.retire(force=False)

    def retire(self, force: bool) -> None:
        self._stop_worker(0 if force else DEFAULT_GRACE_S)

    def _stop_worker(self, grace_s: float) -> None:
        """The one way to stop a worker, busy or idle."""
        assert self.keeper and self._worker
        self.retiring = self._was_stopped = True
        self._timeout.clear()
        if self._held_outcome or not self.attempts:
            self._close_calls()  # its own handler may have swallowed the signal
        self.keeper.stop(WORKER, grace_s)
        self._host.on_slot_changed(self)

    def _close_calls(self) -> None:
        """The worker sees that no call will come, and ends. It may log as it does."""
        assert self._worker
        self._calls_closed = True
        self._worker.stop_writing()

    def _read_pending(self) -> None:
        if self._worker:
            self._worker.drain()

    def _on_frames(self, buffer: bytearray) -> None:
        try:
            frames = channel.unpack(buffer)
        except (ValueError, EOFError, TypeError):
            self._on_garbage()
            return
        was_reading, self._is_reading = self._is_reading, True
        for frame in frames:
            if frame[0] != RESULT:
                self._on_worker_message(messages.decode(frame, messages.FROM_WORKER))
            elif not self._calls_closed:
                self._queue.split_first(1)
                self._on_result(*frame)
        self._is_reading = was_reading

    def _take_back(self, keep: int = 0) -> None:
        """It also learns how far a range has come, whose worker may be dead or in a long call."""
        super()._take_back(keep)
        if not (self._ready and self._held_results.is_open) or self._is_reading:
            return
        self._loop.soon(self._advance)
        self._read_pending()
        if len(self.attempts) > 1:
            first = self.attempts[0].attempt
            values, walls_s = self._held_results.read(first, self.attempts[-1].attempt)
            self._is_reading = True
            self._on_range_results(messages.RangeResults(first, values, walls_s, sum(walls_s), 0))
            self._is_reading = False

    def _on_range_results(self, results: messages.RangeResults) -> None:
        """The first of them may have been read from their file already."""
        first, values, walls_s, cpu_s, peak_bytes = results
        if not values:
            return
        whole = Outcome(sum(walls_s) / len(values), None, cpu_s / len(values), peak_bytes)
        whole.values, whole.walls_s, stop = values, walls_s, first + len(values)
        while self.attempts and first <= (start := self.attempts[0].attempt) < stop:
            end = min(stop, start + self.attempts[0].count)
            if end > start + 1 and (own := self._result_files.first_among(range(start, end))):
                end = max(own, start + 1)
            self._queue.split_first(end - start)
            part = whole.part(start - first, end - first)
            if part.values:
                self._cpu_s += part.cpu_s * len(part.values)
                self._finish(part)
                continue
            usage = part.wall_s, part.cpu_s, peak_bytes
            self._on_result(RESULT, start, usage, True, values[start - first], "", 0, False, None)
            if self._held_outcome:
                return

    def _on_worker_message(self, message: object) -> None:
        assert self._worker
        match message:
            case messages.RelayToClient(kind, data):
                self._listener.on_relay(Relayed(self.pool, kind, data))
            case messages.NotStarted():
                self._on_not_started(message)
            case _ if self._calls_closed:
                pass
            case messages.RangeResults():
                self._on_range_results(message)
            case messages.CallProgress(attempt, value):
                self._listener.on_progress(Progress(attempt, value))
            case messages.WorkerHello(pid):
                self.pid = pid
                self._start_timer.clear()
            case messages.WorkerReady():
                self._become_ready(self._worker)
            case messages.InitializerFailed(traceback):
                self._on_failed_set_up(traceback)
            case _:
                self._on_garbage()

    def _on_failed_set_up(self, traceback: str) -> None:
        """The job that it was set up for may have left, and its files with it."""
        if self.attempts and self.attempts[0].context != self._first_context:
            self.retiring = True
            self._take_back()
        error = f"the initializer failed\n{traceback}"
        self._held_outcome = Outcome(reason="exception", error=error, broken=True)
        self._stop_worker(DEFAULT_GRACE_S)

    def _on_garbage(self) -> None:
        assert self._worker
        garbled = Outcome(reason="exception", error="it wrote into its worker's channel")
        self._held_outcome = self._held_outcome or garbled
        super()._take_back()
        self._stop_worker(0)
        self._worker.close()

    def _on_result(
        self,
        _kind: str,
        _attempt: int,
        usage: tuple[float, float, int],
        ok: bool,
        value: bytes | None,
        error: str,
        leftovers: int,
        last: bool,
        printed: tuple[Value, Value] | None,
        notes: bytes = b"",
        is_unpicklable: bool = False,
        exit_code: int | None = None,
    ) -> None:
        wall_s, cpu_s, peak_bytes = usage
        outcome = Outcome(wall_s, value, cpu_s, peak_bytes)
        self._cpu_s += cpu_s
        last |= self._is_last_call
        if notes:
            outcome.notes = notes
        if printed:
            outcome.stdout, outcome.stderr = printed
        if ok and not last and not self.retiring:
            self._finish(outcome)
            return
        reason: Reason | None = None if ok else "exception"
        outcome.reason, outcome.leftovers, outcome.error = reason, leftovers, error
        outcome.is_unpicklable = is_unpicklable
        if exit_code in self.attempts[0].options.requeue_on:
            outcome.returncode = exit_code
        if last:
            self._take_back()
        if not (last or self.retiring) or len(self.attempts) > 1:
            self._finish(outcome)
            return
        self._held_outcome = outcome
        if self.retiring:
            self._close_calls()
        else:
            self._listener.on_report(Stopping(self.attempts[0].attempt, reason))
            self._stop_worker(self.attempts[0].options.grace_s)

    def on_keeper_message(self, message: object) -> None:
        match message:
            case messages.TreeEnded():
                self._on_ended(message)
            case messages.SweepingLeftovers() if self._ready:
                self._stop_claiming()
                if self.attempts:
                    self._listener.on_report(Stopping(self.attempts[0].attempt, None))
            case _:
                super().on_keeper_message(message)

    def _on_ended(self, ended: messages.TreeEnded) -> None:
        self._read_pending()
        if self._held_outcome and self._held_outcome.broken:
            self._fail_start(self._held_outcome, for_good=True)
            return
        wall_s = self._loop.time() - self._began_at if self._began_at else ended.wall_s
        cpu_s = max(0.0, ended.cpu_s - self._cpu_s)
        peak_bytes = 0 if self._cpu_s else ended.peak_bytes
        crash = Outcome(wall_s, None, cpu_s, peak_bytes, reason_for(ended.returncode))
        crash.returncode, crash.leftovers = ended.returncode, ended.leftovers
        if self._ready or self._held_outcome:
            self._end(self._held_outcome or crash)
        else:
            crash.broken = True
            crash.error = f"workers die as they start, with {show_returncode(ended.returncode)}"
            self._fail_start(crash)

    def on_keeper_gone(self) -> None:
        self._read_pending()
        if self._held_outcome and not self._held_outcome.broken:
            self._end(self._held_outcome)
        else:
            super().on_keeper_gone()

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._start_timer.clear()
        self._relay_timer.clear()
        for path in filter(None, [self._code, self._crash_file, *map(self.output_path, STREAMS)]):
            with suppress(FileNotFoundError):
                os.unlink(path)
        self._result_files.remove_late()
        self._held_results.close()
        super().close()
