"""A slot whose keeper runs one command after another."""

import os

from msgspec import structs

from sexton.agent import environment
from sexton.agent.attempts import FIRST_HOOK
from sexton.agent.keeper_handle import KeeperHandle
from sexton.agent.mpi.variables import is_for_ranks
from sexton.agent.pinning import pinned_cpus
from sexton.agent.slots.base import Slot, reason_for
from sexton.contain import channel, messages
from sexton.contain.limits import Limits
from sexton.model.jobs import Context, Outcome, OutputStream
from sexton.model.tasks import SLOT_NUMBER, Command
from sexton.model.units import printable
from sexton.protocol.agent import Assign, Stopping


class CommandSlot(Slot):
    def _open(self, assign: Assign, context: Context) -> KeeperHandle:
        server = self.node.servers.for_commands()
        return KeeperHandle(self, server, 0, [self._queue.open()])

    def _frame(self, assign: Assign, context: Context) -> channel.Frame:
        task, options, node = assign.task, assign.options, self.node
        assert isinstance(task, Command)
        if options.env and any(SLOT_NUMBER in value for _, value in options.env):
            filled = tuple((name, self._with_number(value)) for name, value in options.env)
            options = structs.replace(options, env=filled)
        base, is_elsewhere = None, node.is_elsewhere(context)
        limits: Limits = ()
        key = context.id, options.cpus, options.env, options.launch, is_for_ranks(assign)
        if key != self._sent_context:
            self._sent_context = key
            filled_in = structs.replace(assign, options=options)
            base = self.env = node.environment(filled_in, context, self.mark)
            limits = environment.limits_for(context, is_elsewhere)
        env = {b"SEXTON_JOB": b"%d" % assign.job, b"SEXTON_ATTEMPT": b"%d" % assign.number}
        if assign.attempt < FIRST_HOOK:
            env[b"SEXTON_RESULT"] = self._result_files.path(assign.attempt)
        cwd = options.cwd or context.cwd
        if is_elsewhere and not options.cwd and not os.path.isdir(cwd):
            cwd = environment.remote_context(context, node.run_dir).cwd
        own = os.fsencode(node.scratch(self.mark))
        env[b"SEXTON_SCRATCH"] = cwd if options.files or options.fetch else own
        argv = task.argv
        if SLOT_NUMBER in b"".join(argv):
            argv = list(map(self._with_number, argv))
        what = base, assign.attempt, argv, task.input, cwd, env
        how = options.grace_s, task.capture, node.live, environment.output_paths(assign)
        inherited = context.umask, limits, pinned_cpus(options)
        return messages.encode(messages.RunCommand(*what, *how, *inherited))

    def _with_number(self, text: bytes) -> bytes:
        return text.replace(SLOT_NUMBER, b"%d" % self._host.number_of(self))

    def output_path(self, stream: OutputStream) -> str | None:
        return f"{self.node.blobs}/{self.attempts[0].attempt}.{stream}"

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
