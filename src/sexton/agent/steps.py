"""Takes the tasks of a job's `srun` into the job, although Slurm starts them and not a keeper.

Before each task, a prolog of ours asks the agent of its node. The task runs only once the job's
keeper there has adopted it, and it gets that keeper's mark, and the node's share of the grant.
"""

import os
import socket
from contextlib import suppress
from functools import partial

from sexton.agent import launches
from sexton.agent.pinning import pinned_cpus
from sexton.agent.session import Session
from sexton.agent.slots.pool import SlotPool
from sexton.contain import channel, rundir
from sexton.contain.containment import Containment
from sexton.contain.process import Process, table
from sexton.wire import stream as streams
from sexton.wire.loop import Timer
from sexton.wire.stream import ByteStream

# How long a task waits for word of its job, which other nodes have had.
_UNKNOWN_S = 2.0
_GAP_S = 0.02
_OF_THE_NODE = (b"SEXTON_NODE", b"SEXTON_RANK", b"SEXTON_PINNED", b"SEXTON_HOSTFILE", b"HWLOC_")


class StepTasks:
    def __init__(self, slots: SlotPool, session: Session, containment: type[Containment]) -> None:
        self._slots = slots
        self._session = session
        self._node = slots.node
        self._containment = containment

    def listen(self, name: str, slurm_name: str) -> bool:
        """All agents of a pilot take the same `name`, as a task knows only its node."""
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.bind(f"\0{name}-{slurm_name}")
            sock.listen(streams.BACKLOG)
        except OSError:
            sock.close()
            return False
        take = partial(launches.accept, self._slots, on_frame=self._on_frame, on_end=lambda _: None)
        streams.serve(self._node.loop, sock, take, lambda _: None)
        return True

    def _on_frame(self, stream: ByteStream, pid: int | None, frame: channel.Frame) -> None:
        _, attempt, task_pid = frame
        prolog, task = table.read(pid or 0), table.read(task_pid)
        job, number = map(int, attempt.split("."))
        if not self._containment.can_adopt:
            _refuse(stream, "srun would leave the job's namespace; use mpirun")
        elif prolog and task and prolog.parent == task_pid:
            self._adopt(stream, task.process, job, number, self._node.loop.time() + _UNKNOWN_S)
        else:
            _refuse(stream, "its task has ended")

    def _adopt(
        self, stream: ByteStream, task: Process, job: int, number: int, deadline: float
    ) -> None:
        self._session.single_out_job(job)
        assign = self._session.attempts.find(job, number)
        slot = self._slots.running(assign and self._session.attempts.running(assign.attempt))
        if assign and slot and slot.is_running:
            env = {name: value for name, value in slot.env.items() if _is_of_the_node(name)}
            env[b"SEXTON_SCRATCH"] = os.fsencode(self._node.scratch(slot.mark))
            env[rundir.mark_name(self._node.run_dir).encode()] = slot.mark.encode()
            with suppress(OSError):  # Slurm binds the tasks of every job to the same CPUs
                cpus = pinned_cpus(slot.attempts[0].options)
                os.sched_setaffinity(task.pid, cpus or os.sched_getaffinity(0))
            slot.adopt(task, partial(_answer, stream, env))
        elif not stream.closed and (assign or self._node.loop.time() < deadline):
            again = partial(self._adopt, stream, task, job, number, deadline)
            Timer(self._node.loop).set(_GAP_S, again)
        else:
            _refuse(stream, f"job {job} does not run on node {self._node.name}")


def _is_of_the_node(name: bytes) -> bool:
    return name.startswith(_OF_THE_NODE) or name.endswith(b"_VISIBLE_DEVICES")


def _answer(stream: ByteStream, env: dict[bytes, bytes], is_adopted: bool) -> None:
    stream.write(channel.pack((env, "" if is_adopted else "its job is ending")))


def _refuse(stream: ByteStream, why: str) -> None:
    stream.write(channel.pack(({}, why)))
