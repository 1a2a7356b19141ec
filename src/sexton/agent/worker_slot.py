"""A slot whose keeper holds one Python worker. The two end together."""

import os
import socket
from collections.abc import Hashable
from contextlib import suppress

from sexton.agent import environment
from sexton.agent.keeper import Keeper
from sexton.agent.slot import Host, Slot, reason_for
from sexton.contain import channel
from sexton.contain.channel import Frame
from sexton.contain.keeper import WORKER, Ended
from sexton.model.jobs import DEFAULT_GRACE_S, Call, Context, Outcome, Reason, Value
from sexton.model.jobs import Stream as Which
from sexton.model.messages import Assign, Stopping, Verb
from sexton.model.units import show_returncode
from sexton.wire.stream import Stream

_STREAMS: tuple[Which, ...] = ("stdout", "stderr")


class WorkerSlot(Slot):
    def __init__(self, host: Host, key: Hashable, fenced: bool) -> None:
        super().__init__(host, key, fenced)
        self._cpu_s = 0.0  # that its calls have accounted for
        self._worker: Stream | None = None
        self._held: Outcome | None = None  # known, but not final until the tree is empty

    def _open(self, assign: Assign, context: Context) -> Keeper:
        site = self._host.site
        env = environment.for_jobs(context, assign.options, site.node, site.remote)
        if site.remote:
            context = environment.far_from_home(context, site.instance)
        server = site.family.for_workers(context, env)
        ours, theirs = socket.socketpair()
        with theirs:
            self._worker = Stream(self._loop, ours, self._on_frames, self._on_hangup)
            setup = (context.cwd, context.path, context.argv, context.initializer)
            # Only the end of its process is sure to free a device.
            most = 1 if assign.devices else context.max_tasks
            logs = site.logs and (self.output_path("stdout"), self.output_path("stderr"))
            self._worker.write(channel.pack((env, *setup, most, assign.options.memory, logs)))
            fds = [self._line.open(), theirs.fileno()]
            return Keeper(site, self, server, assign.options.grace_s, fds)

    def _frame(self, assign: Assign, context: Context) -> Frame:
        call = assign.task
        assert isinstance(call, Call)
        named = (assign.attempt, assign.job, assign.number)
        return (*named, call.function, call.arguments, call.reusable, assign.options.cwd)

    def stop(self, attempt: int, verb: Verb) -> None:
        """The initializer may have opened a device, so its grant lasts as long as the worker."""
        if self.attempts[0].devices:
            if verb == "withdraw":
                return
            if unbegun := self._line.take_back():
                self.attempts.extend(unbegun)
                self._held = self._held or Outcome(reason=verb)
        super().stop(attempt, verb)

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
        logs = self._host.site.logs
        return logs and f"{logs}/{self.mark}.{stream}"

    def _with_remains(self, attempt: int, outcome: Outcome) -> Outcome:
        for stream in _STREAMS:
            with suppress(OSError):
                path = self.output_path(stream)
                if path and not getattr(outcome, stream) and (size := os.path.getsize(path)):
                    os.rename(path, f"{self._host.site.blobs}/{attempt}.{stream}")
                    setattr(outcome, stream, (f"{attempt}.{stream}", size))
        return outcome

    def retire(self, force: bool) -> None:
        self._dismiss(0 if force else DEFAULT_GRACE_S)

    def _dismiss(self, grace_s: float) -> None:
        """The one way to stop a worker, busy or idle."""
        assert self._keeper and self._worker
        self.retiring = True
        self._timeout.clear()
        if self._held or not self.attempts:
            self._worker.close()  # its own handler may have swallowed the signal
        self._keeper.stop(WORKER, grace_s)
        self._host.review(self)

    def _catch_up(self) -> None:
        if self._worker:
            self._worker.drain()

    def _on_frames(self, buffer: bytearray) -> None:
        assert self._worker
        try:
            frames = channel.unpack(buffer)
        except (ValueError, EOFError, TypeError):
            self._held = Outcome(reason="exception", error="it wrote into its worker's channel")
            self._hand_back(self._line.take_back())
            self._dismiss(0)
            return
        for frame in frames:
            if frame[0] == "result":
                self._on_result(*frame[2:])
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
    ) -> None:
        assert self._worker
        outcome = Outcome(usage[0], value, usage[1], usage[2])
        self._cpu_s += usage[1]
        if printed:
            outcome.stdout, outcome.stderr = printed
        if ok and not last and not self.retiring:
            self._finish(outcome)
            return
        reason: Reason | None = None if ok else "exception"
        outcome.reason, outcome.leftovers, outcome.error = reason, leftovers, error
        if last:
            self._hand_back(self._line.take_back())
        if not (last or self.retiring) or len(self.attempts) > 1:
            self._finish(outcome)
            return
        self._held = outcome
        if self.retiring:
            self._worker.close()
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
            ended.wall_s,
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
        for path in filter(None, map(self.output_path, _STREAMS)):
            with suppress(FileNotFoundError):
                os.unlink(path)
        super().close()
