"""The audit's search for allocations that an engine has, and for which no pilot is live."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from sexton.controller.controller import Controller
from sexton.controller.operations import Operation
from sexton.controller.pilots.engine_host import OnReply
from sexton.controller.pilots.files import PilotFiles
from sexton.core import pilots
from sexton.model.pilots import Allocation, AllocationStatus, PilotRecord
from sexton.protocol.engine import EngineReply

_TIMEOUT_S = 20.0

# Its kind, its engine, its text, and whether it was fixed.
_StrayAllocation = tuple[str, str, str, bool]


class StraySearch:
    def __init__(
        self,
        controller: Controller,
        files: PilotFiles,
        allocation_of: Callable[[PilotRecord], Allocation],
        call: Callable[[str, Iterable[Allocation], OnReply], None],
    ) -> None:
        self._cluster, self._operations = controller.cluster, controller.operations
        self._files = files
        self._allocation_of = allocation_of
        self._call = call
        self._replies: dict[str, EngineReply | None] = {}

    def run(self, fix: bool) -> Operation:
        cluster, asked = self._cluster, dict[str, list[Allocation]]()
        for pilot in reversed(cluster.pilots.values()):
            if pilot.submitted:
                asked.setdefault(pilot.request.engine, []).append(self._allocation_of(pilot))
        live, newest = set(cluster.live_pilots), pilots.next_id(cluster)
        for name, some in asked.items():
            self._call("poll", some, partial(self._on_reply, name))
        yield from self._operations.until(lambda: len(self._replies) == len(asked), _TIMEOUT_S)
        live |= {each for each in cluster.pilots if each >= newest}
        names = {f"{self._files.prefix}{each}" for each in live}
        return [each for name in asked for each in self._judge(name, asked[name], names, fix)]

    def _on_reply(self, name: str, reply: EngineReply | None) -> None:
        self._replies[name] = reply
        self._operations.wake()

    def _judge(
        self, engine: str, asked: list[Allocation], live: set[str], fix: bool
    ) -> Iterator[_StrayAllocation]:
        reply = self._replies.get(engine)
        statuses = reply.statuses if reply else {}
        # A cluster that never took a pilot, as one whose name was mistyped, has nothing of ours.
        used = (statuses.get(each.name) for each in asked if each.engine_id or each.is_live)
        errors = [each.words for each in used if each and each.state == "unknown"]
        if error := (reply.error or next(iter(errors), "")) if reply else "no answer":
            yield "unreachable", engine, f"the engine could not be asked: {error}", False
        for name, status in statuses.items():
            if status.state not in ("gone", "unknown") and name not in live:
                text = f"{engine} has the allocation {status.engine_id} ({name}), of no live pilot"
                yield "stray_allocation", engine, text, fix
                if fix:
                    self._kill(name, status, asked)

    def _kill(self, name: str, status: AllocationStatus, asked: list[Allocation]) -> None:
        """On another cluster, its id may be that of somebody's job."""
        request = next((each for each in asked if each.name == status.seen_with), asked[0]).request
        directory = self._files.directory(name.removeprefix(self._files.prefix))
        stray = Allocation(name, directory, request, status.engine_id, status.state == "running")
        self._call("kill", [stray], lambda _: None)
