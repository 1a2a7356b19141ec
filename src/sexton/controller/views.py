"""Jobs, groups, nodes and events as users see them: the objects that `--json` prints."""

from collections import Counter
from typing import Any

from sexton.core import explain, groups, unmade
from sexton.core.state import ClusterState, NodeState
from sexton.journal.interface import History, JobRow
from sexton.model import resources, results
from sexton.model.groups import GroupRecord, decode_params
from sexton.model.jobs import FINAL, STATES, Outcome
from sexton.model.records import EventRecord
from sexton.model.tasks import SLOT_NUMBER, Command
from sexton.model.units import printable

View = dict[str, Any]
_NOTHING = Outcome()
MAX_HOLDERS = 10_000


def _text(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


def _error_line(outcome: Outcome) -> str:
    """Our sentences come first. A function's exception follows the last frame of its traceback."""
    lines = outcome.error.splitlines() or [""]
    if outcome.value is None:
        return lines[0]
    frames = [at for at, line in enumerate(lines) if line.startswith('  File "')]
    rest = lines[frames[-1] :] if frames else []
    return next((line for line in rest if line[:1].strip()), lines[-1])


def job(cluster: ClusterState, journal: History, row: JobRow, now: float | None) -> View:
    final = row.final
    if final:
        state, reason, attempts, node = final.state, final.reason, final.attempts, final.node
    elif live := cluster.holding(row.id):
        ranks = cluster.ranks(live)
        state, reason, attempts = live.state, None, live.attempts
        node = ranks[0].lane.node.name if ranks and state != "queued" else None
    else:
        of = cluster.range_of(row.id)
        state, reason, attempts, node = of.state if of else "queued", None, 0, None
    outcome = final.outcome if final else _NOTHING
    code = outcome.returncode
    ran = bool(final and final.attempts)
    found, results_error = results.read(outcome)
    elapsed = outcome.wall_s if ran else None
    if node and now and not final and (started := journal.event_times(row.id).get("start")):
        elapsed = max(0.0, now - started)
    return {
        "id": row.id,
        "name": row.name,
        "state": state,
        "reason": reason,
        "exit_code": code if code is not None and code >= 0 else None,
        "signal": -code if code is not None and code < 0 else None,
        "attempts": attempts,
        "node": node,
        "leftovers": outcome.leftovers,
        "error": printable(_error_line(outcome)[:500]) or None,
        "wall_time": outcome.wall_s if ran else None,
        "cpu_time": outcome.cpu_s if ran else None,
        "peak_memory": outcome.peak_bytes if ran else None,
        "elapsed": elapsed,
        "retried_as": row.retried_as,
        "group": row.group,
        "params": decode_params(row.params),
        "results": found,
        "results_error": results_error or None,
    }


def job_details(cluster: ClusterState, journal: History, row: JobRow, journal_error: str) -> View:
    """What a job has in full."""
    live = unmade.find(cluster, row.id)
    record = None if live else journal.job(row.id)
    spec, context = live or (record and record.spec), (live or record)
    assert spec and context
    task, options = spec.task, spec.options
    why = live and explain.why_waiting(cluster, live)
    if live and live.state == "queued" and live.attempt is None and journal_error:
        why = f"waits because {journal_error}"
    times = journal.event_times(row.id)
    return {
        "why": why,
        "pids": cluster.stuck_pids(live) if live else (),
        "command": [_text(word.replace(SLOT_NUMBER, b"{%}")) for word in task.argv]
        if isinstance(task, Command)
        else None,
        "cwd": _text(options.cwd or context.context.cwd),
        "key": options.key,
        "needs": resources.show_need(resources.need_of(options, None)) | {"nodes": options.nodes},
        "priority": options.priority,
        "after": options.after,
        "after_any": options.after_any,
        "after_groups": [each.group for each in options.after_groups],
        "stdout": options.stdout and _text(options.stdout),
        "stderr": options.stderr and _text(options.stderr),
        "timeout": options.timeout_s,
        "retries": options.retries,
        "reentrant": options.may_rerun,
        "is_actor": options.is_actor,
        "actor": options.actor or None,
        "keep_warm": options.keep_warm,
        "launch": "once" if options.starts_once else "each",
        "submitted": spec.submitted_at or times.get("submit"),
        "started": times.get("start"),
        "ended": times.get(row.final.state) if row.final else None,
        "traceback": row.final.outcome.error
        if row.final and row.final.reason == "exception"
        else (row.final and row.final.outcome.stack) or None,
    }


def group(cluster: ClusterState, record: GroupRecord) -> View:
    live = cluster.groups.get(record.name)
    counts = dict(live.counts) if live else dict.fromkeys(STATES, 0) | record.ended
    return {
        "name": record.name,
        "jobs": counts,
        "total": sum(counts.values()),
        "unsubmitted": (live.record if live else record).unsubmitted,
        "time_left": groups.time_left_s(cluster, live) if live else None,
        "max_running": record.max_running or None,
        "max_fails": record.max_fails or None,
    }


def node(cluster: ClusterState, node: NodeState) -> View:
    """Of very many holders it lists some, and the unusual ones first."""
    state, reason = explain.node_state(cluster, node)
    granted = [each for each in node.attempts.values() if each.granted]
    if len(cluster.attempts) > MAX_HOLDERS:
        granted.sort(key=lambda each: each.phase == "running" and each.id not in node.stuck)
        del granted[max(1, MAX_HOLDERS // len(cluster.nodes)) :]
    holders = [
        {
            "job": each.job_id,
            "attempt": each.shown_id,
            "state": each.job.state
            if each.job and each.phase == "running"
            else "warm worker"
            if each.is_warm
            else _PHASES[each.phase],
            "resources": resources.show_need(each.need),
            "pids": node.stuck.get(each.id, ()),
        }
        for each in granted
    ]
    info = node.info
    return {
        "name": node.name,
        "state": state,
        "reason": reason,
        "pid": info.agent.pid,
        "host": info.agent.machine[0],
        "containment": info.containment,
        "python": info.python,
        "local": node.local,
        "drained_by": node.drained_by,
        "connected": node.presence == "connected",
        "pilot": info.pilot,
        "total": resources.show(node.total),
        "free": resources.show(node.free),
        "holders": holders,
    }


_PHASES = {"running": "ended", "housekeeping": "housekeeping", "clean": "held for the other nodes"}


def event(seq: int, time: float, entry: EventRecord) -> View:
    where = {"job": entry.job, "attempt": entry.attempt, "node": entry.node}
    named = {name: value for name, value in where.items() if value is not None}
    return {"seq": seq, "time": time, "type": entry.type} | named | (entry.detail or {})


def totals(cluster: ClusterState, journal: History) -> View:
    nodes = Counter(explain.node_state(cluster, each)[0] for each in cluster.nodes.values())
    jobs = {state: (journal.ended if state in FINAL else cluster.counts)[state] for state in STATES}
    return {"jobs": jobs, "nodes": dict(nodes), "last_event": journal.last_event}
