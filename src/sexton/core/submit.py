"""Makes jobs of the submits that a client has sent."""

from zlib import crc32

from sexton.core import dependencies, groups, jobs, ranges, stop, unmade, values
from sexton.core.events import Replaced, Submitted
from sexton.core.state import ClusterState, GroupState, JobState
from sexton.core.transitions import Move
from sexton.model import resources
from sexton.model.groups import Numbers
from sexton.model.jobs import Context, Options, Outcome
from sexton.model.records import EventRecord, JobRecord, JobSpec, RangeRecord
from sexton.model.resources import Requirements
from sexton.model.tasks import Call, CallRange, Task, Unsendable, count_of, kind_of, serials_of


def _kind_of_worker(context: Context, options: Options) -> int:
    """Calls that have the same need may follow each other in one warm worker."""
    settings = repr((options.env, options.may_rerun)).encode()
    return (context.workers or context.id) ^ crc32(settings) or 1


class JobFactory:
    """Makes jobs. One shares what it can with the job before it, which keeps a million small."""

    def __init__(self, cluster: ClusterState) -> None:
        self._shared = cluster.shared
        self._last: JobState | None = None

    def need(self, task: Task, options: Options, context: Context) -> Requirements:
        last = self._last
        same = last and options is last.options and context is last.context
        if last and same and kind_of(task) is kind_of(last.task):
            return last.need
        is_call = kind_of(task) is Call
        warm = _kind_of_worker(context, options) if options.keep_warm and is_call else 0
        python = context.version if is_call else None
        need = resources.need_of(
            options, python, warm, self._shared, brings_python=not context.host
        )
        return last.need if last and need == last.need else need

    def make(
        self,
        job_id: int,
        owner: int,
        serial: int,
        name: str,
        context: Context,
        task: Task,
        options: Options,
        private: bool,
    ) -> JobState:
        if last := self._last:
            options = last.options if options == last.options else options
            name = last.name if name == last.name else name
            owner = last.owner if owner == last.owner else owner
            was = last.task
            if type(task) is Call and type(was) is Call and task.function == was.function:
                task.function = was.function
        need = self.need(task, options, context)
        self._last = JobState(job_id, owner, serial, name, context, task, options, need, private)
        self._last.count = count_of(task)
        return self._last


def on_submitted(cluster: ClusterState, event: Submitted) -> None:
    make = JobFactory(cluster).make
    not_done = set(event.failed_dependencies)
    loaded = {name: groups.load(cluster, record) for name, record in event.groups.items()}
    for (name, size), count in event.not_done.items():
        dependencies.ensure_gate(cluster, loaded[name], size, count)
    serial = event.serial
    for place, submit in enumerate(event.submits):
        what = (submit.name, event.context, submit.task, submit.options, event.private)
        job = make(cluster.last_job + 1, event.owner, serial, *what)
        cluster.last_job += job.count
        serial += serials_of(job.task)
        options, old = job.options, event.replaced.get(place) if event.replaced else None
        if old:
            groups.replace(cluster, old, job.id)
            job.origin = old.origin
        job.params, unrun = submit.params, None
        if options.group:
            _join(cluster, job, loaded[options.group], old, submit.numbers)
            if options.max_fails and not old and groups.has_failed(loaded[options.group]):
                unrun = stop.too_many_failures(loaded[options.group])
        if not_done and (causes := not_done.intersection(options.after)):
            unrun = dependencies.job_not_done(min(causes))
        if type(job.task) is Unsendable:
            unrun = Outcome(reason="exception", error=job.task.error, is_unpicklable=True)
        if submit.numbers:
            _add_range(cluster, job, submit.numbers, event.time, unrun)
            continue
        if type(job.task) is CallRange:
            job.params = job.task.params_at(0)
            cluster.unsaved.call_ranges.append(jobs.record_of(job))
            cluster.unsaved.range_parts[job.id] = job
        else:
            cluster.unsaved.new_jobs.append(job)
        cluster.log(EventRecord("submit", job.id, count=job.count))
        if type(job.task) is Call and job.task.jobs and not unrun:
            values.register(cluster, job, waits=True)
        jobs.add(cluster, job)
        if unrun:
            not_done.add(job.id)
            how: Move = "cancel" if unrun.reason == "cancel" else "fail"
            jobs.end(cluster, job, how, unrun.reason, unrun)
        else:
            jobs.admit(cluster, job)


def _join(
    cluster: ClusterState,
    job: JobState,
    group: GroupState,
    old: Replaced | None,
    numbers: Numbers | None,
) -> None:
    job.group, record, options = group, group.record, job.options
    if old and old.keeps_position:
        job.position = old.position
    else:
        count = numbers.count if numbers else job.count
        job.position = groups.add_inputs(cluster, group, job.origin or job.id, count)
    record.max_running = options.max_running or record.max_running
    record.max_fails = options.max_fails or record.max_fails
    record.planned = options.planned or record.planned


def _add_range(
    cluster: ClusterState, first: JobState, numbers: Numbers, time: float, unrun: Outcome | None
) -> None:
    """Its first job is made at once, as that is how a submit which is sent again is known."""
    assert first.group
    cluster.last_job += numbers.count - 1
    spec = JobSpec(first.task, first.options, first.private, time)
    pattern = JobRecord(first.id, first.owner, first.serial, first.name, first.context, spec)
    pattern.position = first.position
    added = ranges.add(
        cluster, RangeRecord(pattern, numbers, [(first.id, cluster.last_job)]), first.group
    )
    ranges.register(cluster, added)
    if unrun:
        unmade.end_all(cluster, added, unrun)
        ranges.end_next(cluster, added)
    else:
        ranges.make_next(cluster, added)
