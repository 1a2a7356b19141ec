"""What clients, the controller and agents say to each other.

Everything between controller and agent names an attempt, so it is safe to repeat, and a stale
message cannot touch a newer attempt of the same job.
"""

from typing import Literal

from sexton.model.jobs import Context, Data, Options, Outcome, Reason, State, Task

# To withdraw is to cancel only if the job has not begun.
Verb = Literal["withdraw", "cancel", "kill"]


class Use(Data, tag=1):
    """The submits that follow on this connection have this context."""

    context: Context


class Submit(Data, tag=2):
    task: Task
    options: Options


class Stop(Data, tag=3):
    verb: Verb
    jobs: list[int] | None = None  # None means all of this client's


class Quit(Data, tag=4):
    """Ends a private pool, and whatever still runs in it."""

    force: bool


FromClient = Use | Submit | Stop | Quit


class Accepted(Data, tag=10):
    """The ids of the client's next submits, in order."""

    jobs: list[int]


class Changed(Data, tag=11):
    job: int
    state: State
    pids: tuple[int, ...] = ()  # those that make it stuck


class Final(Data, tag=12):
    job: int
    state: State
    reason: Reason | None
    attempts: int
    outcome: Outcome


ToClient = Accepted | Changed | Final


class Define(Data, tag=20):
    """Lets later assignments name a context by its id."""

    context: Context
    forget_others: bool


class Assign(Data, tag=21):
    """The attempts of one lane run one after another, in the order of their assignment."""

    attempt: int
    lane: int
    job: int
    number: int  # of this attempt among its job's, from 1
    context: int
    task: Task
    options: Options


class StopAttempt(Data, tag=22):
    attempt: int
    lane: int
    verb: Verb


ToAgent = Define | Assign | StopAttempt


class Started(Data, tag=30):
    """Left out for an attempt that is over before the agent gets to say so."""

    attempt: int


class Stopping(Data, tag=31):
    attempt: int
    cause: Reason | None  # None: the main process ended by itself, and its leftovers are swept


class Stuck(Data, tag=32):
    attempt: int
    pids: tuple[int, ...]


class Finished(Data, tag=33):
    """The only proof of death: every process of the attempt is gone."""

    attempt: int
    outcome: Outcome


class Returned(Data, tag=34):
    """These attempts never began, and never will."""

    attempts: list[int]


FromAgent = Started | Stopping | Stuck | Finished | Returned
