"""What goes into the core, and what comes out."""

from msgspec import Struct

from sexton.model.jobs import Context, Outcome
from sexton.model.messages import Assign, FromAgent, StopAttempt, Submit, ToClient, Verb


class Submitted(Struct):
    owner: int
    context: Context
    submits: list[Submit]


class StopRequested(Struct):
    verb: Verb
    jobs: list[int]


class NodeJoined(Struct):
    name: str
    cpus: int


class Place(Struct):
    """Hands out whatever is free. It follows each batch of other events."""


Event = Submitted | StopRequested | NodeJoined | Place | FromAgent


class Order(Struct, gc=False):
    node: str
    message: Assign | StopAttempt
    context: Context | None = None  # the one that an assignment names


class Notice(Struct, gc=False):
    owner: int
    message: ToClient


class Entry(Struct, gc=False):
    """A line of the ledger."""

    type: str
    job: int
    attempt: int
    node: str
    cpus: int


class Discard(Struct, gc=False):
    """Nobody will read this outcome's files."""

    outcome: Outcome


Effect = Order | Notice | Entry | Discard
