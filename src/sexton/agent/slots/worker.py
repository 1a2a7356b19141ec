"""A slot whose keeper holds one Python worker. The two end together."""

import os
import signal
import socket
from collections.abc import Hashable
from contextlib import suppress
from functools import partial
from itertools import count

from sexton.agent import environment
from sexton.agent.keeper_handle import KeeperHandle, Source
from sexton.agent.slots.base import Host, Slot, reason_for
from sexton.agent.slots.output_relay import FOLLOW_S, Printed, read_remains
from sexton.contain import channel
from sexton.contain.channel import Frame, WorkerSetup
from sexton.contain.keeper import WORKER, Ended
from sexton.model.jobs import DEFAULT_GRACE_S, Context, Outcome, Reason, Value
from sexton.model.jobs import OutputStream as Which
from sexton.model.tasks import Call
from sexton.model.units import show_returncode
from sexton.protocol.agent import Assign, Progress, Relayed, Returned, StopMode, Stopping
from sexton.wire.loop import Timer
from sexton.wire.stream import ByteStream

_STREAMS: tuple[Which, ...] = ("stdout", "stderr")
# A worker that has not spoken in this time never will. Its initializer may take any time.
START_S = environment.seconds("SEXTON_START_TIMEOUT", 120)
_numbers = count(1)


class WorkerSlot(Slot):
    external = False

    def __init__(self, host: Host, key: Hashable, fenced: bool) -> None:
        super().__init__(host, key, fenced)
        self.pool = 0
        self.is_costly = False  # to replace
        self._number = next(_numbers)
        self._pid: int | None = None
        self._code = f"{host.site.blobs}/{self.mark}.zip"
        self._registration = Timer(host.site.loop)
        self._cpu_s = 0.0  # that its calls have accounted for
        self._worker: ByteStream | None = None
        self._held: Outcome | None = None  # known, but not final until the tree is empty
        self._remains = f"{host.site.instance}/remains-{self.mark}"
        self._context: int | None = None  # whose settings the worker has, or has been sent
        self._began_at = 0.0
        self._printed: Printed | None = None  # for a client that follows its jobs' output
        self._follower = Timer(host.site.loop)
        self._is_last_call = self._has_said_all = False

    def _open(self, assign: Assign, context: Context) -> KeeperHandle:
        site = self._host.site
        env, context = self._surroundings(assign, context)
        server = site.family.for_workers(context, env)
        keeper = self._fork(server, assign.options.grace_s)
        self._set_up(assign, env, context)
        return keeper

    def _surroundings(self, assign: Assign, context: Context) -> tuple[dict[bytes, bytes], Context]:
        site = self._host.site
        env = environment.for_jobs(context, assign.options, site.node, site.remote)
        if site.remote or self.external:
            context = environment.remote_context(context, site.instance, own_path=not self.external)
        return env, context

    def _fork(self, source: Source, grace_s: float) -> KeeperHandle:
        ours, theirs = socket.socketpair()
        with theirs:
            self._worker = ByteStream(self._loop, ours, self._on_frames, self._on_hangup)
            self._registration.set(START_S, partial(self._on_unregistered, source))
            fds = [self._line.open(), theirs.fileno()]
            return KeeperHandle(self._host.site, self, source, grace_s, fds, self.external)

    def _set_up(self, assign: Assign, env: dict[bytes, bytes], context: Context) -> None:
        assert self._worker
        site, path = self._host.site, context.path
        self.pool, self.is_costly = context.pool, bool(context.initializer)
        if site.remote and context.code:  # a name of its own, as the cache may drop the file
            with suppress(OSError):
                os.link(f"{site.blobs}/{context.code[0]}", self._code)
                path = [*path, os.fsencode(self._code)]
        setup = WorkerSetup(
            env,
            context.cwd,
            path,
            context.argv,
            context.initializer,
            context.preload,
            context.authkey,
            1 if assign.devices else context.max_tasks,  # only a process's end frees a device
            assign.options.memory,
            (self._log_path("stdout"), self._log_path("stderr")) if site.logs else None,
            self._number,
            self._remains,
            context.settings,
            context.sources,
            context.imports_script,
            context.private,
            context.durable,
            context.is_retry,
            site.remote,
            context.workers,
        )
        self._context = context.id
        if site.logs and context.private:
            self._printed = Printed(self.pool, self._log_path, self._host.relay)
        self._worker.write(channel.pack(tuple(setup)))

    def _on_unregistered(self, source: Source) -> None:
        """It, its keeper or its fork server hangs. Its jobs go to the next one."""
        assert self._keeper
        if not self._keeper.has_started:
            self._host.site.family.kill(source)
        self._keeper.give_up()

    def view(self) -> tuple[int, int | None, str, int | None, bool]:
        busy = self._ready and self.attempts
        state = "busy" if busy else "idle" if self._ready or self.is_unbound else "starting"
        return self._number, self._pid, state, self.attempts[0].job if busy else None, self.external

    @property
    def is_unbound(self) -> bool:
        """It has registered, and is not yet set up for anything."""
        return self.key is None and self._pid is not None

    def _frame(self, assign: Assign, context: Context) -> Frame:
        call = assign.task
        assert isinstance(call, Call)
        named = (assign.attempt, assign.job, assign.number)
        options = assign.options
        in_scratch = bool(options.files or options.fetch)
        frame = (*named, call.function, call.arguments, call.reusable, options.cwd, in_scratch)
        if context.id == self._context or not self._keeper:
            return frame
        self._context = context.id
        return (*frame, (context.settings, context.sources))

    def give(self, assign: Assign, context: Context) -> None:
        if self._is_last_call:
            self._host.report(Returned([assign.attempt]))
        else:
            super().give(assign, context)

    def _hand_back(self, unbegun: list[Assign]) -> None:
        if unbegun:
            self._context = None  # the frame that carried it may never be claimed
        super()._hand_back(unbegun)

    def _on_begun(self) -> None:
        super()._on_begun()
        self._began_at = self._loop.time()
        if self._printed and not self._follower.is_set:
            self._follower.set(FOLLOW_S, self._follow)

    def _follow(self) -> None:
        assert self._printed
        if self.attempts:
            head = self.attempts[0]
            pieces = self._printed.read(head)
            # The worker empties its files after each call, and says so before it begins the next.
            self._catch_up()
            if self.attempts and self.attempts[0] is head:
                self._printed.relay(pieces)
        if self.attempts:
            self._follower.set(FOLLOW_S, self._follow)

    def _finish(self, outcome: Outcome) -> None:
        if self._printed and (outcome.stdout or outcome.stderr):
            self._printed.relay_rest(self.attempts[0], outcome, self._host.site.blobs)
        super()._finish(outcome)

    def _on_timeout(self) -> None:
        assert self._keeper
        self._keeper.tell("hint", WORKER, int(signal.SIGURG))  # it writes down its stack
        super()._on_timeout()

    def stop(self, attempt: int, stop_mode: StopMode) -> None:
        """The initializer may have opened a device, so its grant lasts as long as the worker."""
        if self.attempts[0].devices:
            if stop_mode == "withdraw":
                return
            if unbegun := self._line.take_back():
                self.attempts.extend(unbegun)
                self._held = self._held or Outcome(reason=stop_mode)
        super().stop(attempt, stop_mode)

    def _interrupt(self, attempt: int, grace_s: float) -> None:
        self._dismiss(grace_s)

    def _signal(self, attempt: int, signum: int) -> None:
        assert self._keeper
        self.retiring = True  # so that a signal that comes late hits no other job
        self._keeper.tell("signal", WORKER, signum)

    def _signalled(self) -> Assign:
        return self.attempts[-1]

    @property
    def may_have_processes(self) -> bool:
        return True

    def output_path(self, stream: Which) -> str | None:
        return self._host.site.logs and self._log_path(stream)

    def _log_path(self, stream: Which) -> str:
        return f"{self._host.site.logs}/{self.mark}.{stream}"

    def _with_remains(self, attempt: int, outcome: Outcome) -> Outcome:
        for stream in _STREAMS:
            with suppress(OSError):
                path = self.output_path(stream)
                if path and not getattr(outcome, stream) and (size := os.path.getsize(path)):
                    os.rename(path, f"{self._host.site.blobs}/{attempt}.{stream}")
                    setattr(outcome, stream, (f"{attempt}.{stream}", size))
        line, outcome.stack = read_remains(self._remains)
        outcome.stdout = outcome.stdout or line
        return outcome

    def retire_after_call(self) -> None:
        self._is_last_call = True
        self._hand_back(self._line.take_back())
        if not self.attempts:
            self.retire(force=False)

    def retire(self, force: bool) -> None:
        self._dismiss(0 if force else DEFAULT_GRACE_S)

    def _dismiss(self, grace_s: float) -> None:
        """The one way to stop a worker, busy or idle."""
        assert self._keeper and self._worker
        self.retiring = True
        self._timeout.clear()
        if self._held or not self.attempts:
            self._say_no_more()  # its own handler may have swallowed the signal
        self._keeper.stop(WORKER, grace_s)
        self._host.review(self)

    def _say_no_more(self) -> None:
        """The worker ends, and may log as it does."""
        assert self._worker
        self._has_said_all = True
        self._worker.stop_writing()

    def _catch_up(self) -> None:
        if self._worker:
            self._worker.drain()

    def _on_frames(self, buffer: bytearray) -> None:
        assert self._worker
        try:
            frames = channel.unpack(buffer)
        except (ValueError, EOFError, TypeError):
            garbled = Outcome(reason="exception", error="it wrote into its worker's channel")
            self._held = self._held or garbled
            self._hand_back(self._line.take_back())
            self._dismiss(0)
            self._worker.close()
            return
        for frame in frames:
            if frame[0] == "relay":
                self._host.relay(Relayed(self.pool, *frame[1:]))
            elif self._has_said_all:
                continue
            elif frame[0] == "result":
                self._on_result(*frame[2:])
            elif frame[0] == "report":
                self._host.progress(Progress(*frame[1:]))
            elif frame[0] == "hello":
                self._pid = frame[1]
                self._registration.clear()
            elif frame[0] == "ready":
                self._become_ready(self._worker)
            else:
                error = f"the initializer failed\n{frame[1]}"
                self._held = Outcome(reason="exception", error=error, broken=True)
                self._dismiss(DEFAULT_GRACE_S)

    def _on_hangup(self) -> None:
        """The keeper will say how the worker died."""

    def _on_result(
        self,
        usage: tuple[float, float, int],
        ok: bool,
        value: bytes | None,
        error: str,
        leftovers: int,
        last: bool,
        printed: tuple[Value, Value] | None,
        notes: bytes = b"",
        is_unpicklable: bool = False,
    ) -> None:
        assert self._worker
        outcome = Outcome(usage[0], value, usage[1], usage[2])
        self._cpu_s += usage[1]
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
        if last:
            self._hand_back(self._line.take_back())
        if not (last or self.retiring) or len(self.attempts) > 1:
            self._finish(outcome)
            return
        self._held = outcome
        if self.retiring:
            self._say_no_more()
        else:
            self._host.report(Stopping(self.attempts[0].attempt, reason))
            self._dismiss(self.attempts[0].options.grace_s)

    def on_hello(self) -> None:
        """The worker speaks for itself."""

    def on_sweeping(self) -> None:
        if self._ready:
            self._stop_claiming()
            if self.attempts:
                self._host.report(Stopping(self.attempts[0].attempt, None))

    def on_ended(self, ended: Ended) -> None:
        self._catch_up()
        if self._held and self._held.broken:
            self._fail_start(self._held, for_good=True)
            return
        crash = Outcome(
            self._loop.time() - self._began_at if self._began_at else ended.wall_s,
            None,
            max(0.0, ended.cpu_s - self._cpu_s),
            0 if self._cpu_s else ended.peak_bytes,
            reason_for(ended.returncode),
            ended.returncode,
            leftovers=ended.leftovers,
        )
        if self._ready or self._held:
            self._end(self._held or crash)
        else:
            crash.broken = True
            crash.error = f"workers die as they start, with {show_returncode(ended.returncode)}"
            self._fail_start(crash)

    def on_lost(self) -> None:
        self._catch_up()
        if self._held and not self._held.broken:
            self._end(self._held)
        else:
            super().on_lost()

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._registration.clear()
        self._follower.clear()
        for path in filter(None, [self._code, self._remains, *map(self.output_path, _STREAMS)]):
            with suppress(FileNotFoundError):
                os.unlink(path)
        super().close()
