"""The jobs of a range that are not yet made. They are live, but are only spans of ids."""

from collections.abc import Iterator

from msgspec import structs

from sexton.core import call_ranges, groups
from sexton.core.state import ClusterState, JobState, RangeState
from sexton.model.groups import Span, encode_params
from sexton.model.jobs import Outcome
from sexton.model.tasks import Command
from sexton.model.units import job_name


def within(of: RangeState, first: int, last: int) -> Iterator[Span]:
    for start, end in of.record.spans():
        if start <= last and first <= end:
            yield max(first, start), min(last, end)


def count(cluster: ClusterState, of: RangeState, more: int) -> None:
    cluster.counts[of.state] += more
    groups.count_live(of.group, of.record.pattern.position, of.state, more)


def set_ready(cluster: ClusterState, of: RangeState) -> None:
    count(cluster, of, -of.record.size())
    of.state = "queued"
    count(cluster, of, of.record.size())


def end(cluster: ClusterState, of: RangeState, span: Span, outcome: Outcome) -> None:
    """From now on they cannot start. `ranges.on_end_ranges` makes them final, some at a time."""
    record, rest = of.record, []
    for first, last in record.unmade:
        if first <= span[1] and span[0] <= last:
            record.ending.append((max(first, span[0]), min(last, span[1]), outcome))
            rest += [(first, span[0] - 1), (span[1] + 1, last)]
            cluster.ending_ranges[of] = None
        else:
            rest.append((first, last))
    record.unmade = [(first, last) for first, last in rest if first <= last]
    cluster.unsaved.ranges[record.pattern.id] = of


def end_all(cluster: ClusterState, of: RangeState, outcome: Outcome) -> None:
    end(cluster, of, (0, cluster.last_job), outcome)


def name_and_params(of: RangeState, job_id: int) -> tuple[str, bytes]:
    pattern, numbers = of.record.pattern, of.record.numbers
    index = job_id - pattern.id
    return job_name(numbers.fill(pattern.name, index)), encode_params({"1": numbers.value(index)})


def job(of: RangeState, job_id: int) -> JobState:
    """It is no part of the state."""
    pattern, numbers = of.record.pattern, of.record.numbers
    index, spec, options = job_id - pattern.id, pattern.spec, pattern.spec.options
    assert type(spec.task) is Command

    def fill(data: bytes | None) -> bytes | None:
        return data and numbers.fill_bytes(data, index)

    name, params = name_and_params(of, job_id)
    argv = [numbers.fill_bytes(word, index) for word in spec.task.argv]
    if options.env or options.cwd or options.stdout or options.stderr or options.name:
        options = structs.replace(
            options,
            name=options.name and name,
            env=tuple((key, numbers.fill_bytes(value, index)) for key, value in options.env),
            cwd=fill(options.cwd),
            stdout=fill(options.stdout),
            stderr=fill(options.stderr),
        )
    return JobState(
        job_id, pattern.owner, pattern.serial, name, pattern.context, Command(argv), options,
        of.need, spec.private, of.group, pattern.position + index, params, 0, spec.submitted_at,
    )  # fmt: skip


def find(cluster: ClusterState, job_id: int) -> JobState | None:
    """A live job, to look at. One that is in a range is a stand-in."""
    found = cluster.holding(job_id)
    if found and found.count > 1:
        return call_ranges.part(found, job_id - found.id, job_id - found.id + 1)
    if found is None and (of := cluster.range_of(job_id)):
        found = job(of, job_id)
        found.state = of.state
    return found
