"""What the controller and the process that runs its engines say to each other."""

from typing import Literal

from sexton.model.jobs import ArrayRecord
from sexton.model.pilots import Allocation, AllocationStatus


class EngineCall(ArrayRecord):
    """To the process that runs the engines."""

    id: int
    action: Literal["submit", "poll", "cancel", "kill"]
    prefix: str  # of the names of all this service's allocations
    allocations: list[Allocation]


class EngineReply(ArrayRecord):
    id: int
    error: str = ""
    engine_id: str | None = None
    statuses: dict[str, AllocationStatus] = {}  # noqa: RUF012 (msgspec copies it)
    fastest_s: float = 1.0
    slowest_s: float = 30.0
    temporary: bool = False  # these two are as the error says
    in_doubt: bool = False
