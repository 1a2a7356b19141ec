"""The base of engines that hand a script to a batch scheduler, and find the job again by name.

The nodes read the ticket from its file, so they must share the allocation's directory.

Whatever a scheduler says of a submit, it may have taken the job. So a failed one is looked for by
its name, and a second job of that name is cancelled. A job's id means something only on its own
cluster, so each allocation is asked about and stopped where it was submitted.
"""

import os
import re
import shlex
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress

from msgspec import structs

from sexton.contain import shortage
from sexton.engines import enclosing
from sexton.engines.errors import EngineError
from sexton.engines.scripts import set_up
from sexton.model.pilots import Allocation, AllocationStatus, PilotSpec


class BatchEngine(ABC):
    fastest_s = 0.5
    slowest_s = 30.0
    scheduler: str  # its name, for messages
    # Patterns for what its commands say when they may succeed later, and when they got no answer.
    temporary_errors: str | None = None
    doubtful_errors: str | None = None
    # Besides PATH, the variables that choose which cluster its commands speak to.
    cluster_variables: tuple[bytes, ...] = ()

    @abstractmethod
    def script(self, allocation: Allocation, set_up_lines: str, command: str) -> str:
        """Runs the lines, and then the command once on each node."""

    @abstractmethod
    def submit_script(self, allocation: Allocation, script: str) -> str:
        """Under the allocation's name, with output appended to its `log`. Returns the job's id."""

    @abstractmethod
    def jobs(self, allocations: list[Allocation]) -> Iterable[tuple[str, AllocationStatus]]:
        """The names and states of all this user's jobs, on the cluster of these allocations."""

    @abstractmethod
    def cancel_jobs(self, allocations: list[Allocation]) -> None:
        """They are of one cluster, and may have ended already."""

    def kill_jobs(self, allocations: list[Allocation]) -> None:
        self.cancel_jobs(allocations)

    def passes_on(self, variable: bytes) -> bool:
        """Whether the scheduler's commands may see this variable of the user's."""
        return not enclosing.describes_job(variable)

    def cluster(self, allocation: Allocation) -> Hashable:
        """Allocations for which this is equal share their calls."""
        return tuple(map(allocation.request.env.get, (b"PATH", *self.cluster_variables)))

    def submit(self, allocation: Allocation) -> str:
        request = allocation.request
        command = [*map(os.fsdecode, request.command), "0", f"{allocation.directory}/ticket"]
        script = self.script(allocation, set_up(request), shlex.join(command))
        try:
            return self.submit_script(allocation, script)
        except EngineError:
            with suppress(EngineError):
                for name, job in self.jobs([allocation]):
                    if name == allocation.name:
                        return job.engine_id
            raise

    def poll(self, prefix: str, allocations: list[Allocation]) -> dict[str, AllocationStatus]:
        """A cluster that cannot be asked says nothing of those on the others."""
        own: dict[str, AllocationStatus] = {}
        strays: dict[str, AllocationStatus] = {}
        live = {each.name for each in allocations if each.is_live}
        for some in self._by_cluster(allocations):
            listed: dict[str, list[AllocationStatus]] = {}
            try:
                for name, job in self.jobs(some):
                    listed.setdefault(name, []).append(job)
            except EngineError as error:
                own |= {each.name: AllocationStatus("", "unknown", str(error)) for each in some}
                continue
            for name in listed.keys() - live:
                for job in listed[name]:
                    if name.startswith(prefix) and job.state != "gone":
                        strays[name] = structs.replace(job, seen_with=some[0].name)
            for each in some:
                if each.is_live and (kept := self._keep_one(each, listed.get(each.name, []))):
                    own[each.name] = kept
        return own | strays

    def _keep_one(
        self, allocation: Allocation, named: list[AllocationStatus]
    ) -> AllocationStatus | None:
        """A submit that was given up on may arrive after the next. It is cancelled."""
        if not named:
            return None
        best = min(named, key=lambda job: (job.state == "gone", job.state != "running"))
        kept = allocation.engine_id or best.engine_id
        if extra := [
            job.engine_id for job in named if job.engine_id != kept and job.state != "gone"
        ]:
            with suppress(EngineError):  # the next poll finds them again
                self.cancel_jobs([structs.replace(allocation, engine_id=each) for each in extra])
        return next((job for job in named if job.engine_id == kept), None)

    def cancel(self, allocations: list[Allocation]) -> None:
        self._stop(allocations, by_force=False)

    def kill(self, allocations: list[Allocation]) -> None:
        self._stop(allocations, by_force=True)

    def _stop(self, allocations: list[Allocation], *, by_force: bool) -> None:
        errors = []
        for some in self._by_cluster(allocations):
            try:
                (self.kill_jobs if by_force else self.cancel_jobs)(some)
            except EngineError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def _by_cluster(self, allocations: list[Allocation]) -> Iterator[list[Allocation]]:
        groups: dict[Hashable, list[Allocation]] = {}
        for each in allocations:
            groups.setdefault(self.cluster(each), []).append(each)
        return iter(groups.values())

    def run(self, request: PilotSpec, *argv: str, stdin: str = "", timeout_s: int = 120) -> str:
        """Runs one of the scheduler's commands, and returns what it printed."""
        try:
            done = shortage.retry(
                subprocess.run,
                argv,
                input=os.fsencode(stdin),
                capture_output=True,
                env={name: value for name, value in request.env.items() if self.passes_on(name)},
                cwd=request.cwd if os.path.isdir(request.cwd) else "/",
                timeout=timeout_s,
            )
        except FileNotFoundError:
            hint = f"is this a {self.scheduler} login node?"
            raise EngineError(f"{argv[0]} is not on PATH; {hint}") from None
        except subprocess.TimeoutExpired:
            raise EngineError(f"{argv[0]} did not answer in {timeout_s} s", in_doubt=True) from None
        if done.returncode < 0:
            raise EngineError(f"{argv[0]} was killed by signal {-done.returncode}", in_doubt=True)
        if done.returncode:
            text = " ".join(os.fsdecode(done.stderr or done.stdout).split()) or f"{argv[0]} failed"
            raise EngineError(
                text,
                temporary=_matches(self.temporary_errors, text),
                in_doubt=_matches(self.doubtful_errors, text),
            )
        return os.fsdecode(done.stdout)


def _matches(pattern: str | None, text: str) -> bool:
    return bool(pattern and re.search(pattern, text, re.IGNORECASE))
