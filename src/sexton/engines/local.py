"""Pilots on this machine, for trying things out. Each node is an agent of its own."""

import os
import shlex

from sexton.engines import Allocation, EngineError
from sexton.engines.tended import Tended
from sexton.model.pilots import Request


def script(request: Request, rank: int) -> str:
    """Set-up lines get no stdin, where the ticket waits."""
    command = shlex.join([*map(os.fsdecode, request.command), str(rank), "-"])
    setup = "\n".join(map(os.fsdecode, request.setup))
    return (f"{{ {setup}\n}} </dev/null\n" if setup.strip() else "") + f"exec {command}"


class Local(Tended):
    def commands(self, allocation: Allocation) -> list[list[str]]:
        request = allocation.request
        if request.arguments:
            raise EngineError("the local engine takes no arguments")
        return [["/bin/sh", "-c", script(request, rank)] for rank in range(request.nodes)]
