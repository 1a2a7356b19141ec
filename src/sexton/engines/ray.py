"""Pilots as actors that reserve CPUs and GPUs on a running Ray cluster.

A driver owns the actors, so they end with it. Ray gives no grace and kills an actor's children with
it. So the actor starts the node's command through a double fork, tied to it by a pipe alone, and
the command is always asked to end before the actor is.
"""

import os
import select
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from queue import SimpleQueue
from typing import Any, NoReturn

from sexton.contain import spawn
from sexton.engines import Allocation, EngineError, ray_cluster
from sexton.engines.scripts import with_ticket_on_stdin
from sexton.engines.tended import ProcessEngine, note_ends, note_wait
from sexton.model.jobs import UNIT

_CONNECT_TIMEOUT_S = 40
_LOST = 255
# The Python of Ray's workers may lie elsewhere than ours. If it lacks sexton, ours may be there.
_CHOOSE_PYTHON = b"""eval "rank=\\${$(($# - 1))}"
[ -x "$1" ] && ! "$SEXTON_PYTHON" -Pc 'import sexton' 2>/dev/null && exec "$@"
exec "$SEXTON_PYTHON" -Pm sexton.mains.pilot "$rank" -"""


class Ray(ProcessEngine):
    def commands(self, allocation: Allocation) -> list[list[str]]:
        request, agent = allocation.request, allocation.request.agent
        if not find_spec("ray"):
            raise EngineError("Ray is not installed; install sexton[ray]")
        if request.arguments:
            raise EngineError("the ray engine takes no arguments")
        bundle = {"CPU": (agent.cpus or UNIT) // UNIT, "GPU": agent.gpus, "memory": agent.memory}
        bundle = {name: amount for name, amount in bundle.items() if amount}
        if request.own_python:
            request.command = [b"/bin/sh", b"-c", _CHOOSE_PYTHON, b"sh", *request.command]
        scripts = [with_ticket_on_stdin(request, rank) for rank in range(request.nodes)]
        where = request.address or "auto", allocation.name, allocation.directory
        return [spawn.argv(spawn.RAY_DRIVER, *where, bundle, scripts)]


def _actor_class() -> type:
    """Made here so that it travels by value: a node that lacks sexton must be able to say so."""

    class PilotActor:
        def start(self, text: str, env: dict[str, str], ticket: bytes) -> None:
            self.status, status_end = os.pipe()
            # The outer shell exits at once. The inner one waits, to pass the status on. The text
            # is told their process group, which it does not lead.
            inner = '/bin/sh -c "$0" sh $$ <&9 9<&- 8>&-; echo $? >&8'
            outer = f"exec 9<&0; ({inner}) 8>/dev/fd/{status_end} &"
            # What Ray sets for this worker would mislead a job that uses Ray itself.
            of_worker = "RAY_JOB_ID", "RAY_RAYLET_PID", "SPT_NOENV", "PYTHONBREAKPOINT"
            own = {name: value for name, value in os.environ.items() if name not in of_worker}
            self.shell = subprocess.Popen(
                ["/bin/sh", "-c", outer, text],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                bufsize=0,
                pass_fds=[status_end],
                start_new_session=True,
                env=own | env | {"SEXTON_PYTHON": sys.executable},
            )
            os.close(status_end)
            self.shell.wait()
            self.write(ticket)

        def write(self, data: bytes) -> None:
            with suppress(OSError):
                self.shell.stdin.write(data)  # type: ignore[union-attr]

        def read(self) -> bytes | int:
            """More of its output, or in the end its status."""
            output = self.shell.stdout.fileno()  # type: ignore[union-attr]
            ready = select.select([output, self.status], [], [])[0]
            if output in ready and (data := os.read(output, 1 << 16)):
                return data
            status = int(os.read(self.status, 16) or 255)
            # After set-up lines a `cat` passes our lines on. The next one ends it, by SIGPIPE.
            self.write(b"\n")
            unread = select.poll()
            unread.register(self.shell.stdin, 0)  # type: ignore[arg-type]
            unread.poll(2000)
            return status

    return PilotActor


def drive(
    address: str, name: str, directory: str, bundle: dict[str, int], scripts: list[str]
) -> None:
    ticket = sys.stdin.buffer.readline()
    requests: SimpleQueue[bytes] = SimpleQueue()
    placed = threading.Event()
    at_exit: list[Callable[[], None]] = []

    def leave(status: int, text: str = "") -> NoReturn:
        if text:
            print(text, flush=True)
        try:
            for each in at_exit:
                each()
        finally:
            os._exit(status)

    def read_stdin() -> None:
        for line in sys.stdin.buffer:
            if not placed.is_set():
                leave(0)  # Ray takes back what a dead driver asked for
            requests.put(line)
        leave(_LOST)

    threading.Thread(target=read_stdin, daemon=True).start()
    # Ray itself tries for many minutes.
    complaint = f"no Ray cluster answered at {address} in {_CONNECT_TIMEOUT_S} s"
    watchdog = threading.Timer(_CONNECT_TIMEOUT_S, leave, (1, complaint))
    watchdog.start()
    try:
        ray = ray_cluster.connect(address, at_exit)
        watchdog.cancel()
        group = ray_cluster.reserve(ray, name, bundle, len(scripts), partial(note_wait, directory))
        actors = _start_actors(ray, group, bundle, len(scripts))
        env = {"SEXTON_PILOT_CPUS": str(bundle["CPU"])}
        if "GPU" not in bundle:  # Ray then hides none, but they belong to others
            env["CUDA_VISIBLE_DEVICES"] = ""
        placed.set()
        ray.get([a.start.remote(s, env, ticket) for a, s in zip(actors, scripts, strict=True)])
        status = _follow(ray, actors, requests, directory)
        ray.util.remove_placement_group(group)
        while ray.util.placement_group_table(group)["state"] != "REMOVED":
            time.sleep(0.02)
    except EngineError as error:
        leave(1, str(error))
    except Exception as error:
        leave(_LOST if placed.is_set() else 1, f"Ray says: {' '.join(str(error).split())}")
    leave(status)


def _start_actors(ray: Any, group: Any, bundle: dict[str, int], count: int) -> list[Any]:
    strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy
    kind = ray.remote(_actor_class())
    needs = {"num_cpus": bundle["CPU"], "num_gpus": bundle.get("GPU", 0), "max_concurrency": 2}
    strategies = (strategy(group, rank) for rank in range(count))
    return [kind.options(scheduling_strategy=each, **needs).remote() for each in strategies]


def _follow(ray: Any, actors: list[Any], requests: SimpleQueue[bytes], directory: str) -> int:
    reading = {actor.read.remote(): actor for actor in actors}
    statuses = [0]
    while reading:
        if not requests.empty():
            line = requests.get()
            for actor in reading.values():
                actor.write.remote(line)
        for done in ray.wait(list(reading), timeout=0.1)[0]:
            actor = reading.pop(done)
            try:
                got = ray.get(done)
            except ray.exceptions.RayError as error:
                print(f"Ray says: {' '.join(str(error).split())}", flush=True)
                got = _LOST
            if isinstance(got, bytes):
                os.write(1, got)
                reading[actor.read.remote()] = actor
            else:
                statuses.append(got)
                if reading:
                    note_ends(directory, len(actors) - len(reading))
    return max(statuses)
