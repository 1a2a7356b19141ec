"""The base of engines that hand a script to a batch scheduler, and find the job again by name.

The nodes read the ticket from its file, so they must share the allocation's directory.
"""

import os
import shlex
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Iterator

from sexton.contain import shortage
from sexton.engines import Allocation, AllocationStatus, EngineError
from sexton.engines.scripts import set_up
from sexton.model.pilots import PilotSpec


class BatchEngine(ABC):
    fastest_s = 0.5
    slowest_s = 30.0
    scheduler: str  # its name, for messages

    @abstractmethod
    def script(self, request: PilotSpec, set_up_lines: str, command: str) -> str:
        """Runs the lines, and then the command once on each node."""

    @abstractmethod
    def submit_script(self, allocation: Allocation, script: str) -> str:
        """Under the allocation's name, with output appended to its `log`. Returns the job's id."""

    @abstractmethod
    def jobs(self, allocations: list[Allocation]) -> Iterator[tuple[str, AllocationStatus]]:
        """The names and states of all this user's jobs."""

    @abstractmethod
    def cancel(self, allocations: list[Allocation]) -> None: ...

    @abstractmethod
    def kill(self, allocations: list[Allocation]) -> None: ...

    @abstractmethod
    def passes_on(self, variable: bytes) -> bool:
        """Whether the scheduler's commands may see this variable of the user's."""

    def submit(self, allocation: Allocation) -> str:
        request = allocation.request
        command = [*map(os.fsdecode, request.command), "0", f"{allocation.directory}/ticket"]
        script = self.script(request, set_up(request), shlex.join(command))
        return self.submit_script(allocation, script)

    def poll(self, prefix: str, allocations: list[Allocation]) -> dict[str, AllocationStatus]:
        return {name: job for name, job in self.jobs(allocations) if name.startswith(prefix)}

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
            raise EngineError(f"{argv[0]} did not answer in {timeout_s} s") from None
        if done.returncode:
            raise EngineError(" ".join(os.fsdecode(done.stderr).split()) or f"{argv[0]} failed")
        return os.fsdecode(done.stdout)
