"""Compares three views of what is held: the journal's events, the live ledger, and each node.

It does its own sums, and shares no code with the ledger. The first two views are taken at the same
commit. A node's view is later, so what it lacks counts only if the ledger still has it by then.
"""

import time
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from sexton.controller.controller import Chore, Controller
from sexton.controller.history import JournalError
from sexton.core.events import Noted, Reclaimed, Recounted
from sexton.core.state import Node, World
from sexton.model.messages import Census, Counted, Exterminate
from sexton.model.records import Entry

if TYPE_CHECKING:
    from sexton.controller.journal import Journal

_STEP = 5000
_CENSUS_S = 10.0
_MOST_SHOWN = 1000

Grant = tuple[int, int, str]  # job, attempt and node


class Finding(NamedTuple):
    kind: str
    node: str
    text: str
    job: int | None = None
    attempt: int | None = None
    pids: tuple[int, ...] = ()


class Books:
    """The journal's grants less its releases, up to an event. It can be carried forward."""

    def __init__(self) -> None:
        self.seq = 0
        self.balance: Counter[Grant] = Counter()

    def add(self, lines: Iterable[Any]) -> None:
        for _, kind, job, attempt, node in lines:
            grant = job, attempt, node
            self.balance[grant] += -1 if kind == "release" else 1
            if not self.balance[grant]:
                del self.balance[grant]


def _ledger(world: World) -> dict[Grant, int]:
    return {
        (each.job_id, each.gang.id if each.gang else each.id, each.lane.node.name): each.id
        for each in world.attempts.values()
        if each.granted
    }


def _is_balanced(world: World, node: Node) -> bool:
    left = Counter({"cpus": node.total.cpus - node.free.cpus})
    left["gpus"] = sum(node.total.devices) - sum(node.free.devices)
    for name, total in node.total.counts.items():
        left[f"count {name}"] = total - node.free.counts.get(name, 0)
    for each in node.attempts.values():
        if each.granted and each.id in world.attempts:
            left.subtract({"cpus": each.need.cpus, "gpus": each.need.gpus})
            left.subtract({f"count {name}": amount for name, amount in each.need.counts})
    return not any(left.values())


def _within_ledger(world: World) -> Iterable[Finding]:
    for known in world.nodes.values():
        if not _is_balanced(world, known):
            yield Finding("imbalance", known.name, "what is free is not the total less the grants")
    for each in world.attempts.values():
        where = each.job_id, each.id
        node = each.lane.node.name
        if each.phase == "running" and each.job_id not in world.jobs:
            yield Finding("grant_without_job", node, "the job has ended, but still holds", *where)
        elif each.phase == "running" and not any(ahead.granted for ahead in each.lane.attempts):
            yield Finding("job_without_grant", node, "the job runs, but holds nothing", *where)


def _against_journal(
    journal: "Journal", books: Books, ledger: dict[Grant, int]
) -> Iterable[Finding]:
    for grant in books.balance.keys() | ledger.keys():
        if books.balance[grant] == (grant in ledger):
            continue
        # Read again in one piece: the job may have been forgotten in the middle of the scan.
        again = Books()
        again.add(journal.ledger_lines(0, books.seq, grant[0]))
        balance = books.balance[grant] = again.balance[grant]
        job, attempt, node = grant
        if balance < 0:
            yield Finding("double_release", node, "it was released more than once", job, attempt)
        elif balance > (grant in ledger):
            text = "the journal has a grant that was never released"
            yield Finding("unreleased_grant", node, text, job, attempt)
        elif balance < (grant in ledger) and journal.job(job):
            text = "the ledger has a grant that the journal lacks"
            yield Finding("unrecorded_grant", node, text, job, attempt)


def run(controller: Controller, *, fix: bool, books: Books | None = None) -> Chore:
    world = controller.world
    books = books or Books()
    ledger, last_event = _ledger(world), controller.history.last_event
    findings = list(_within_ledger(world))
    agents, question = dict(controller.agents), id(ledger)
    absent = [n for n in world.nodes.values() if n.name not in agents]
    unasked = [node.name for node in absent if node.presence == "away" or node.attempts]
    for agent in agents.values():
        agent.order(Census(question))
    controller.loop.soon(controller.settle)
    deadline = controller.loop.time() + _CENSUS_S
    controller.wake(_CENSUS_S)

    if controller.history.durable:
        journal = cast("Journal", controller.history)
        while books.seq < last_event:
            end = min(books.seq + _STEP, last_event)
            books.add(journal.ledger_lines(books.seq, end))
            books.seq = end
            yield True
        findings += _against_journal(journal, books, ledger)

    while controller.loop.time() < deadline and any(
        question not in agent.answers and not agent.closed for agent in agents.values()
    ):
        yield False
    counts = {name: agent.answers.pop(question, None) for name, agent in agents.items()}
    counted = {name: count for name, count in counts.items() if isinstance(count, Counted)}
    for name in [*unasked, *(counts.keys() - counted.keys())]:
        findings.append(Finding("unreachable", name, "the node could not be asked"))
    findings += _against_nodes(world, ledger, counted)

    shown = [
        each._asdict() | {"fixed": fix and _mend(controller, each, counted.get(each.node))}
        for each in findings
    ]
    if world.pilots:
        for kind, engine, text, fixed in (yield from controller.need_fleet().census(fix)):
            shown.append(Finding(kind, engine, text)._asdict() | {"fixed": fixed})
    left = sum(not each["fixed"] for each in shown)
    controller.last_audit = {"time": time.time(), "findings": left}
    return shown[:_MOST_SHOWN]


def in_passing(controller: Controller, books: Books) -> Chore:
    """The audit that a service runs by itself. It reads only the events since the last."""
    try:
        for finding in (yield from run(controller, fix=False, books=books)):
            controller.log(
                f"audit: node {finding['node']}, job {finding['job']}: {finding['text']}"
            )
    except JournalError as error:
        controller.log(str(error))


def _against_nodes(
    world: World, ledger: dict[Grant, int], counted: dict[str, Counted]
) -> Iterable[Finding]:
    holds = {name: set(count.holds) for name, count in counted.items()}
    for (job, _, node), attempt_id in ledger.items():
        attempt = world.attempts.get(attempt_id)
        unknown = node in holds and attempt_id not in holds[node]
        if unknown and attempt and attempt.phase in ("running", "housekeeping"):
            text = "the ledger holds it, but the node knows nothing of it"
            yield Finding("vanished", node, text, job, attempt_id)
    for name, count in counted.items():
        for job_id in {each.job for each in count.strays}:
            pids = tuple(each.pid for each in count.strays if each.job == job_id)
            text = "processes live on that belong to no running job"
            yield Finding("stray_processes", name, text, job_id, None, pids)


def _mend(controller: Controller, finding: Finding, counted: Counted | None) -> bool:
    """Frees only what the node itself has just said to be unused."""
    kind, node, _, job, attempt, pids = finding
    known = controller.world.nodes.get(node)
    gone = known is None or (known.presence in ("lost", "left") and not known.attempts)
    unused = gone or (
        counted is not None
        and attempt not in counted.holds
        and all(each.job != job for each in counted.strays)
    )

    def note(entry_type: str, **detail: Any) -> None:
        controller.apply(Noted(Entry(entry_type, job, attempt, node, detail | {"by": "audit"})))

    if kind in ("imbalance", "job_without_grant"):
        controller.apply(Recounted(node))
    elif kind == "double_release":
        note("void_release")
    elif kind == "unrecorded_grant":
        note("grant")
    elif kind == "unreleased_grant" and unused:
        note("release", final=True)
    elif kind in ("vanished", "grant_without_job") and unused and attempt:
        controller.apply(Reclaimed(attempt))
    elif kind == "stray_processes" and counted and (agent := controller.agents.get(node)):
        note("signal", signal=9, pids=pids)
        agent.order(Exterminate([(each.pid, each.start) for each in counted.strays]))
    else:
        return False
    return True
