"""All that the controller knows. It holds live jobs only.

A lane is a line of attempts that one node runs one after another. Only the first of them holds a
grant; each of the others gets its own when the one before it is released. That is how short jobs
are queued ahead at a node while its use never passes its total.
"""

from collections import deque

from msgspec import Struct, field

from sexton.core.events import Effect
from sexton.model.jobs import Context, Options, Reason, State, Task

# Jobs that can follow each other in a lane: the context's id, the kind of task, CPUs, environment.
Shape = tuple[int, type, int, tuple[tuple[bytes, bytes], ...]]


class Node(Struct, eq=False):
    name: str
    total: int
    free: int


class Lane(Struct, eq=False):
    id: int
    node: Node
    shape: Shape
    attempts: "deque[Attempt]" = field(default_factory=deque)
    open: bool = True  # it may take more


class Job(Struct, eq=False, gc=False):
    id: int
    owner: int
    context: Context
    task: Task
    options: Options
    state: State = "queued"
    attempt: int | None = None
    attempts: int = 0  # those that began
    failures: int = 0
    losses: int = 0


class Attempt(Struct, eq=False, gc=False):
    id: int
    job: Job
    lane: Lane
    granted: bool = False
    began: bool = False
    withdrawn: bool = False
    stopped_by: Reason | None = None  # its owner's `cancel` or `kill`, which rules out a rerun
    # Why it is stopping. The first cause wins; None is the job's own end.
    cause: Reason | None = None


class World(Struct):
    jobs: dict[int, Job] = {}
    attempts: dict[int, Attempt] = {}
    nodes: dict[str, Node] = {}
    # For each owner, in turn, a heap of job ids. Ids of jobs that ended meanwhile are skipped.
    queues: dict[int, list[int]] = {}
    too_large: list[int] = []  # jobs that no node could hold even if it were empty
    roomy: dict[str, Node] = {}  # nodes with something free
    hungry: dict[Shape, dict[Lane, None]] = {}  # lanes that may have room, in turn
    pace_s: dict[Shape, float] = {}  # how long such jobs have lately taken
    last_job: int = 0
    last_attempt: int = 0
    effects: list[Effect] = []  # of the event at hand
