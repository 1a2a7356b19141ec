"""A slot whose keeper runs one command after another."""

import os
from collections.abc import Hashable
from itertools import count

from msgspec import structs

from sexton.agent import environment
from sexton.agent.keeper_handle import KeeperHandle
from sexton.agent.slots.base import Host, Slot, reason_for
from sexton.contain.channel import Frame
from sexton.contain.keeper import Ended
from sexton.model.jobs import Context, Outcome, OutputStream
from sexton.model.tasks import SLOT_NUMBER, Command
from sexton.model.units import printable
from sexton.protocol.agent import Assign, Stopping


class SlotNumbers:
    """What {%} stands for. A slot takes the lowest that is free, and keeps it until it is idle."""

    def __init__(self) -> None:
        self._held: dict[Slot, int] = {}

    def fill(self, assign: Assign, slot: Slot) -> Assign:
        task = assign.task
        if type(task) is not Command or SLOT_NUMBER not in b"".join(task.argv):
            return assign
        if slot not in self._held:
            taken = set(self._held.values())
            self._held[slot] = next(number for number in count(1) if number not in taken)
        argv = [word.replace(SLOT_NUMBER, b"%d" % self._held[slot]) for word in task.argv]
        return structs.replace(assign, task=structs.replace(task, argv=argv))

    def release(self, slot: Slot) -> None:
        self._held.pop(slot, None)


class CommandSlot(Slot):
    def __init__(self, host: Host, key: Hashable, fenced: bool) -> None:
        super().__init__(host, key, fenced)
        self._based_on: object = None

    def _open(self, assign: Assign, context: Context) -> KeeperHandle:
        site = self._host.site
        return KeeperHandle(site, self, site.family.for_commands(), 0, [self._line.open()])

    def _frame(self, assign: Assign, context: Context) -> Frame:
        task, options = assign.task, assign.options
        assert isinstance(task, Command)
        # The keeper keeps the last environment that it was sent.
        basis, base = (context.id, options.cpus, options.env), None
        if basis != self._based_on:
            self._based_on = basis
            base = environment.for_jobs(
                context, options, self._host.site.node, self._host.site.remote
            )
        env = {b"SEXTON_JOB": b"%d" % assign.job, b"SEXTON_ATTEMPT": b"%d" % assign.number}
        cwd = options.cwd or context.cwd
        if self._host.site.remote and not options.cwd and not os.path.isdir(cwd):
            cwd = environment.remote_context(context, self._host.site.instance).cwd
        own = os.fsencode(f"{self._host.site.instance}/scratch-{self.mark}")
        env[b"SEXTON_SCRATCH"] = cwd if options.files or options.fetch else own
        launch = (assign.attempt, task.argv, task.input, cwd, env, options.grace_s, task.capture)
        return ("run", base, *launch, self._host.site.live)

    def _hand_back(self, unbegun: list[Assign]) -> None:
        if unbegun:
            self._based_on = None  # the frame that carried it may never have been sent
        super()._hand_back(unbegun)

    def _interrupt(self, attempt: int, grace_s: float) -> None:
        assert self._keeper
        self._keeper.stop(attempt, grace_s)

    def _signal(self, attempt: int, signum: int) -> None:
        assert self._keeper
        self._keeper.tell("signal", attempt, signum)

    def output_path(self, stream: OutputStream) -> str | None:
        return f"{self._host.site.blobs}/{self.attempts[0].attempt}.{stream}"

    def _catch_up(self) -> None:
        if self._keeper:
            self._keeper.stream.drain()

    def retire(self, force: bool) -> None:
        if not self.retiring:
            self.close()

    def on_hello(self) -> None:
        assert self._keeper
        self._become_ready(self._keeper.stream)

    def on_sweeping(self) -> None:
        self._timeout.clear()
        self._announced = self.attempts[0].attempt
        self._host.report(Stopping(self._announced, None))

    def on_ended(self, ended: Ended) -> None:
        assert ended.ticket == self.attempts[0].attempt
        outcome = Outcome(
            ended.wall_s, None, ended.cpu_s, ended.peak_bytes, None, ended.returncode,
            ended.stdout, ended.stderr, ended.leftovers,
        )  # fmt: skip
        if ended.returncode or ended.error:
            outcome.reason = reason_for(ended.returncode)
            outcome.error = printable(ended.error)
        self._finish(outcome)
