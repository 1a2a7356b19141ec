"""Pilots on this machine, for trying things out. Each node is an agent of its own."""

from sexton.engines import Allocation, EngineError
from sexton.engines.scripts import with_ticket_on_stdin
from sexton.engines.tended import ProcessEngine


class Local(ProcessEngine):
    def commands(self, allocation: Allocation) -> list[list[str]]:
        request = allocation.request
        if request.arguments:
            raise EngineError("the local engine takes no arguments")
        scripts = (with_ticket_on_stdin(request, rank) for rank in range(request.nodes))
        return [["/bin/sh", "-c", script] for script in scripts]
