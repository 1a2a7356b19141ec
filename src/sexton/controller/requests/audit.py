"""Compares three views of what is held: the journal's events, the live ledger, and each node.

It does its own sums, and shares no code with the ledger. The first two views are taken at the same
commit. A node's view is later, so what it lacks counts only if the ledger still has it by then.
"""

import math
import os
import time
from collections import Counter
from collections.abc import Collection, Generator, Iterable
from typing import Any, NamedTuple

from sexton.contain.startup import say
from sexton.controller.operations import AgentRpc, Operation
from sexton.controller.requests import audit_groups
from sexton.controller.requests.context import RequestContext
from sexton.core.events import AttemptReclaimed, EventLogged, NodeRecounted, SharedRecounted
from sexton.core.state import ClusterState, NodeState
from sexton.journal.interface import History, JournalError
from sexton.model.jobs import files_among
from sexton.model.records import EventRecord
from sexton.protocol.agent import KillStrays, ScanProcesses, ScanResult

_STEP = 5000
_SCAN_TIMEOUT_S = 10.0
_DYING_S = 2.0  # how long stray processes are given to die of SIGKILL
_MAX_SHOWN = 1000
_OF_THE_JOURNAL = ("double_release", "unreleased_grant", "unrecorded_grant")

Grant = tuple[int, int, str]  # job, attempt and node


class Finding(NamedTuple):
    kind: str
    node: str
    text: str
    job: int | None = None
    attempt: int | None = None
    pids: tuple[int, ...] = ()


class GrantBalance:
    """The journal's grants less its releases, up to an event. It can be carried forward."""

    def __init__(self) -> None:
        self.seq = 0
        self.held: Counter[Grant] = Counter()

    def add(self, events: Iterable[Any]) -> None:
        for _, kind, job, attempt, node in events:
            grant = job, attempt, node
            self.held[grant] += -1 if kind == "release" else 1
            if not self.held[grant]:
                del self.held[grant]


def _ledger(cluster: ClusterState) -> dict[Grant, int]:
    granted = (each for each in cluster.attempts.values() if each.granted)
    return {(each.job_id, each.shown_id, each.lane.node.name): each.id for each in granted}


def _is_balanced(cluster: ClusterState, node: NodeState) -> bool:
    left = Counter({"cpus": node.total.cpus - node.free.cpus})
    for index, (total, free) in enumerate(zip(node.total.devices, node.free.devices, strict=True)):
        left[f"gpu {index}"] = total - free
    for name, total in node.total.counts.items():
        left[f"count {name}"] = total - node.free.counts.get(name, 0)
    left["cores"] = node.total.cores - node.free.cores
    for each in node.attempts.values():
        if each.granted and each.id in cluster.attempts:
            left["cores"] -= math.ceil(each.need.pinned / node.total.threads)
            left["cpus"] -= each.need.cpus
            left.subtract({f"gpu {i}": each.need.gpus // len(each.devices) for i in each.devices})
            left.subtract({f"count {name}": amount for name, amount in each.need.counts})
    return not any(left.values())


def _unbalanced_shared(cluster: ClusterState) -> list[str]:
    left = Counter(cluster.shared_held)
    granted = {
        each.shown_id: each.need.shared for each in cluster.attempts.values() if each.granted
    }
    for amounts in granted.values():
        left.subtract(dict(amounts))
    return [name for name, amount in left.items() if amount]


def _within_ledger(cluster: ClusterState) -> Iterable[Finding]:
    for name in _unbalanced_shared(cluster):
        text = f"what is free of the shared resource {name!r} is not the total less the grants"
        yield Finding("shared_imbalance", "", text)
    for known in cluster.nodes.values():
        if not _is_balanced(cluster, known):
            yield Finding("imbalance", known.name, "what is free is not the total less the grants")
    for each in cluster.attempts.values():
        where = each.job_id, each.id
        node = each.lane.node.name
        if each.phase == "running" and each.job_id not in cluster.jobs:
            yield Finding("grant_without_job", node, "the job has ended, but still holds", *where)
        elif each.phase == "running" and not any(ahead.granted for ahead in each.lane.attempts):
            yield Finding("job_without_grant", node, "the job runs, but holds nothing", *where)


def _missing_values(cluster: ClusterState, directory: str) -> Iterable[Finding]:
    """Of jobs that have yet to be placed. A node may have a copy of its own."""
    missing = {name for name in cluster.argument_files if not os.path.exists(f"{directory}/{name}")}
    for job in cluster.jobs.values() if missing else ():
        for of, values in job.values.items() if job.values and job.attempt is None else ():
            if any(name in missing for name, _ in files_among(*values)):
                text = f"the result of job {of} is among its arguments, but is gone from the store"
                yield Finding("missing_value", "", text, job.id)


def _against_journal(
    journal: History, balance: GrantBalance, ledger: dict[Grant, int]
) -> Iterable[Finding]:
    for grant in balance.held.keys() | ledger.keys():
        if balance.held[grant] == (grant in ledger):
            continue
        # Read again in one piece: the job may have been forgotten in the middle of the scan.
        again = GrantBalance()
        again.add(journal.grant_events(0, balance.seq, grant[0]))
        held = balance.held[grant] = again.held[grant]
        if not held:
            del balance.held[grant]
        job, attempt, node = grant
        if held < 0:
            yield Finding("double_release", node, "it was released more than once", job, attempt)
        elif held > (grant in ledger):
            text = "the journal has a grant that was never released"
            yield Finding("unreleased_grant", node, text, job, attempt)
        elif held < (grant in ledger) and journal.job(job):
            text = "the ledger has a grant that the journal lacks"
            yield Finding("unrecorded_grant", node, text, job, attempt)


def _scan(ctx: RequestContext, names: Collection[str]) -> AgentRpc[ScanResult]:
    rpc = AgentRpc(ctx.operations, ScanResult)
    for name, agent in ctx.agents.items():
        if name in names:
            rpc.ask(agent, ScanProcesses(rpc.id))
    return rpc


def run(ctx: RequestContext, *, fix: bool, balance: GrantBalance | None = None) -> Operation:
    """With a `balance` it reads only what is new, and so not the history of groups."""
    cluster, is_whole = ctx.cluster, balance is None
    balance = balance or GrantBalance()
    ledger, last_event = _ledger(cluster), ctx.journal.last_event
    findings = [*_within_ledger(cluster), *_missing_values(cluster, ctx.controller.store.directory)]
    names = [node.name for node in cluster.nodes.values() if node.is_present or node.attempts]
    scan = _scan(ctx, set(names))

    while balance.seq < last_event:
        end = min(balance.seq + _STEP, last_event)
        balance.add(ctx.journal.grant_events(balance.seq, end))
        balance.seq = end
        yield True
    findings += _against_journal(ctx.journal, balance, ledger)

    scanned = yield from scan.answers(_SCAN_TIMEOUT_S)
    for node in filter(None, (cluster.nodes.get(name) for name in names if name not in scanned)):
        if node.presence != "left" or node.attempts:  # one that left meanwhile holds nothing
            findings.append(Finding("unreachable", node.name, "the node could not be asked"))
    findings += _against_nodes(cluster, ledger, scanned)

    fixed = (yield from _repair(ctx, findings, scanned)) if fix else [False] * len(findings)
    yield True  # so that journal and counts are at one commit
    for text in (yield from audit_groups.run(ctx, fix=fix, with_history=is_whole)):
        findings.append(Finding("miscounted_group", "", text))
        fixed.append(fix)
    if cluster.pilots:
        for kind, engine, text, repaired in (yield from ctx.pilot_manager().find_strays(fix)):
            findings.append(Finding(kind, engine, text))
            fixed.append(repaired)
    ctx.last_audit = {"time": time.time(), "findings": fixed.count(False)}
    shown = zip(findings[:_MAX_SHOWN], fixed, strict=False)
    return [each._asdict() | {"fixed": repaired} for each, repaired in shown]


def run_periodic(ctx: RequestContext, balance: GrantBalance) -> Operation:
    """The audit that a service runs by itself. It reads only the events since the last."""
    try:
        for finding in (yield from run(ctx, fix=False, balance=balance)):
            job = f", job {finding['job']}" if finding["job"] else ""
            where = f"node {finding['node']}{job}: " if finding["node"] else job and f"{job[2:]}: "
            say(f"audit: {where}{finding['text']}")
    except JournalError as error:
        say(str(error))


def _against_nodes(
    cluster: ClusterState, ledger: dict[Grant, int], scanned: dict[str, ScanResult]
) -> Iterable[Finding]:
    holds = {name: set(scan.holds) for name, scan in scanned.items()}
    for (job, _, node), attempt_id in ledger.items():
        attempt = cluster.attempts.get(attempt_id)
        unknown = node in holds and attempt_id not in holds[node]
        if unknown and attempt and attempt.phase in ("running", "housekeeping"):
            text = "the ledger holds it, but the node knows nothing of it"
            yield Finding("vanished", node, text, job, attempt_id)
    for name, scan in scanned.items():
        for job_id in {each.job for each in scan.strays}:
            pids = tuple(each.pid for each in scan.strays if each.job == job_id)
            text = "processes live on that belong to no running job"
            yield Finding("stray_processes", name, text, job_id, None, pids)


def _repair(
    ctx: RequestContext, findings: list[Finding], scanned: dict[str, ScanResult]
) -> Generator[bool, None, list[bool]]:
    """Returns which are repaired. Processes come first, as their grants are in use until then.

    Time has passed, and another audit may have been here, so each is judged anew.
    """
    strays = [each for each in findings if each.kind == "stray_processes"]
    for each in strays:
        _record(ctx, each, "signal", signal=9, pids=each.pids)
    pending = {each.node for each in strays}
    deadline = ctx.controller.loop.time() + _DYING_S
    while pending and ctx.controller.loop.time() < deadline:
        for name in pending & ctx.agents.keys():
            processes = [(each.pid, each.start) for each in scanned[name].strays]
            ctx.agents[name].send(KillStrays(processes))
        again = yield from _scan(ctx, pending).answers(_SCAN_TIMEOUT_S)
        scanned |= again
        pending = {name for name, scan in again.items() if scan.strays}
    fixed = {}
    for each in findings:
        if each.kind not in _OF_THE_JOURNAL:
            fixed[each] = _repair_ledger(ctx, each, scanned.get(each.node))
    for each in findings:
        if each.kind in _OF_THE_JOURNAL:
            yield True  # so that journal and ledger are at one commit
            fixed[each] = _repair_journal(ctx, each, scanned.get(each.node))
    return [fixed[each] for each in findings]


def _record(ctx: RequestContext, finding: Finding, kind: str, **detail: Any) -> None:
    where = finding.job, finding.attempt, finding.node
    ctx.apply(EventLogged(EventRecord(kind, *where, detail | {"by": "audit"})))


def _is_unused(
    node: NodeState | None, scanned: ScanResult | None, job: int | None, attempts: Iterable[int]
) -> bool:
    """Only on the node's own word, unless it is gone and all that it held is presumed lost."""
    if scanned is None:
        return node is None or (node.presence in ("lost", "left") and not node.attempts)
    return set(scanned.holds).isdisjoint(attempts) and all(s.job != job for s in scanned.strays)


def _repair_ledger(ctx: RequestContext, finding: Finding, scanned: ScanResult | None) -> bool:
    cluster = ctx.cluster
    node = cluster.nodes.get(finding.node)
    if finding.kind == "missing_value":
        return False
    if finding.kind == "shared_imbalance":
        ctx.apply(SharedRecounted())
        return not _unbalanced_shared(cluster)
    if node is None:  # it has been dropped with its pilot, so it holds nothing
        return True
    if finding.kind == "stray_processes":
        return _is_unused(node, scanned, finding.job, ())
    if finding.kind in ("imbalance", "job_without_grant"):
        # A recount frees what is missing from either list of attempts.
        listed = {key: each for key, each in cluster.attempts.items() if each.lane.node is node}
        for key, each in (listed | node.attempts).items():
            dropped = each.granted and not (key in listed and key in node.attempts)
            if dropped and not _is_unused(node, scanned, each.job_id, [key]):
                return False
        ctx.apply(NodeRecounted(node.name))
        return _is_balanced(cluster, node)
    if finding.attempt and _is_unused(node, scanned, finding.job, [finding.attempt]):
        ctx.apply(AttemptReclaimed(finding.attempt))
        return True
    return False


def _repair_journal(ctx: RequestContext, finding: Finding, scanned: ScanResult | None) -> bool:
    assert finding.job is not None and finding.attempt is not None
    cluster, journal = ctx.cluster, ctx.journal
    grant = finding.job, finding.attempt, finding.node
    balance = GrantBalance()
    balance.add(journal.grant_events(0, journal.last_event, finding.job))
    record, held = journal.job(finding.job), grant in _ledger(cluster)
    excess = balance.held[grant] - held
    # The ranks of a job on several nodes have consecutive ids, and its events name the first.
    ranks = range(finding.attempt, finding.attempt + (record.spec.options.nodes if record else 1))
    node = cluster.nodes.get(finding.node)
    if excess > 0 and not held and not _is_unused(node, scanned, finding.job, ranks):
        return False
    for _ in range(excess):
        _record(ctx, finding, "release", final=not held)
    for _ in range(-excess):
        _record(ctx, finding, "void_release" if finding.kind == "double_release" else "grant")
    return True
