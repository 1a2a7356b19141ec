"""A slot whose keeper runs one command after another."""

import os
from itertools import count

from msgspec import structs

from sexton.agent import environment
from sexton.agent.keeper_handle import KeeperHandle
from sexton.agent.slots.base import Slot, reason_for
from sexton.contain import messages
from sexton.contain.channel import Frame
from sexton.model.jobs import Context, Outcome, OutputStream
from sexton.model.tasks import SLOT_NUMBER, Command
from sexton.model.units import printable
from sexton.protocol.agent import Assign, Stopping


class SlotNumbers:
    """What {%} stands for. A slot takes the lowest that is free, and keeps it until it is idle."""

    def __init__(self) -> None:
        self._held: dict[Slot, int] = {}

    def fill(self, assign: Assign, task: Command, slot: Slot) -> Assign:
        if SLOT_NUMBER not in b"".join(task.argv):
            return assign
        if slot not in self._held:
            taken = set(self._held.values())
            self._held[slot] = next(number for number in count(1) if number not in taken)
        argv = [word.replace(SLOT_NUMBER, b"%d" % self._held[slot]) for word in task.argv]
        return structs.replace(assign, task=structs.replace(task, argv=argv))

    def release(self, slot: Slot) -> None:
        self._held.pop(slot, None)


class CommandSlot(Slot):
    _base_key: object = None  # what the environment that the keeper last got was made from

    def _open(self, assign: Assign, context: Context) -> KeeperHandle:
        server = self._node.servers.for_commands()
        return KeeperHandle(self._node, self, server, 0, [self._queue.open()])

    def _frame(self, assign: Assign, context: Context) -> Frame:
        task, options, node = assign.task, assign.options, self._node
        assert isinstance(task, Command)
        base = None
        if (key := (context.id, options.cpus, options.env)) != self._base_key:
            self._base_key = key
            base = environment.for_jobs(context, options, node.name, node.remote)
        env = {b"SEXTON_JOB": b"%d" % assign.job, b"SEXTON_ATTEMPT": b"%d" % assign.number}
        cwd = options.cwd or context.cwd
        if node.remote and not options.cwd and not os.path.isdir(cwd):
            cwd = environment.remote_context(context, node.run_dir).cwd
        own = os.fsencode(f"{node.run_dir}/scratch-{self.mark}")
        env[b"SEXTON_SCRATCH"] = cwd if options.files or options.fetch else own
        what = base, assign.attempt, task.argv, task.input, cwd, env
        return messages.encode(messages.RunCommand(*what, options.grace_s, task.capture, node.live))

    def _return(self, unclaimed: list[Assign]) -> None:
        if unclaimed:
            self._base_key = None  # the frame that carried it may never have been sent
        super()._return(unclaimed)

    def _interrupt(self, attempt: int, grace_s: float) -> None:
        assert self.keeper
        self.keeper.stop(attempt, grace_s)

    def _signal(self, attempt: int, signum: int) -> None:
        assert self.keeper
        self.keeper.send(messages.SignalMain(attempt, signum))

    def output_path(self, stream: OutputStream) -> str | None:
        return f"{self._node.blobs}/{self.attempts[0].attempt}.{stream}"

    def _read_pending(self) -> None:
        if self.keeper:
            self.keeper.stream.drain()

    def retire(self, force: bool) -> None:
        if not self.retiring:
            self.close()

    def on_keeper_message(self, message: object) -> None:
        assert self.keeper
        match message:
            case messages.TreeEnded():
                self._on_ended(message)
            case messages.KeeperHello():
                self._become_ready(self.keeper.stream)
            case messages.SweepingLeftovers(attempt):
                self._timeout.clear()
                self._announced = attempt
                self._listener.on_report(Stopping(attempt, None))
            case _:
                super().on_keeper_message(message)

    def _on_ended(self, ended: messages.TreeEnded) -> None:
        assert ended.attempt == self.attempts[0].attempt
        outcome = Outcome(ended.wall_s, None, ended.cpu_s, ended.peak_bytes, None, ended.returncode)
        outcome.stdout, outcome.stderr = ended.stdout, ended.stderr
        outcome.leftovers = ended.leftovers
        if ended.returncode or ended.error:
            outcome.reason, outcome.error = reason_for(ended.returncode), printable(ended.error)
        self._finish(outcome)
