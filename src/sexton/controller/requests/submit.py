"""Decides of each submit whether it is a new job, a job that exists, or refused."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from msgspec import structs

from sexton.controller.requests import bursts, selections
from sexton.controller.requests.context import BadRequest, RequestContext
from sexton.core.dependencies import would_wait_for_itself
from sexton.core.events import FoundForGroup, Replaced, StopRequested, Submitted
from sexton.journal.interface import JobRow, JournalError
from sexton.model.groups import GroupRecord
from sexton.model.jobs import AfterGroup, Context, Final, Options, Outcome
from sexton.model.tasks import Call, CallRange, Command, count_of, may_form_range, serials_of
from sexton.protocol.client import Accepted, KeyTaken, Refused, Submit

MAX_LIVE_JOBS = 10_000_000


def forgotten(job_id: int) -> Final:
    return Final(job_id, "failed", "lost", 0, Outcome(error="it was forgotten, with its result"))


def take(
    ctx: RequestContext,
    owner: int,
    serial: int,
    context: Context,
    submits: list[Submit],
    reply: Callable[[Accepted | Refused], None],
    earlier: Sequence[int] = (),
    retried: JobRow | None = None,
) -> int:
    """Deals with as many of the first submits as are alike in this, and returns their number.

    `earlier` has the ids of the owner's submits just before these, and 0 for each that was refused.
    """
    cluster, keep_inputs = ctx.cluster, ctx.controller.store.keep_inputs
    if why := _why_closed(ctx, owner, submits[0].options.parent):
        reply(Refused(len(submits), why))
        return len(submits)
    private = ctx.lifecycle.owner is not None
    batch = _Batch(ctx, Submitted(owner, serial, context, [], private), retried)
    taken = batch.event.submits
    ids, last_job = list[int](), cluster.last_job  # an id for each submit
    try:
        for submit in bursts.join(submits, context):
            if submit.after_submits:
                _name_by_ids(submit, earlier, cluster.last_job, len(ids))
            if not batch.prepare(submit):
                break
            keep_inputs(submit.task, context, submit.options)
            taken.append(submit)
            batch.size += (count := count_of(submit.task))
            ids += range(last_job + 1, last_job + 1 + (serials := serials_of(submit.task)))
            last_job += count
            if submit.numbers or count != serials:  # the ids of a batch are consecutive
                break
        if not taken:
            return _take_found(ctx, submits, reply)
    except (BadRequest, JournalError, OSError) as error:
        if not taken:
            reply(Refused(1, str(error), lacks_file=isinstance(error, OSError)))
            return 1
    reply(Accepted(ids))
    ctx.apply(batch.finish())
    if ctx.lifecycle.closing and private:
        ctx.apply(StopRequested("cancel", [], calls=[(ids[0], last_job)]))
    return len(ids)


def _take_found(
    ctx: RequestContext, submits: list[Submit], reply: Callable[[Accepted | Refused], None]
) -> int:
    """The first submits, whose keys find jobs."""
    found: dict[int, None] = {}
    joining: list[tuple[Submit, JobRow]] = []
    for submit in submits:
        if not (job_id := _find(ctx, submit.options)) or job_id in found:
            break
        found[job_id] = None
        if (
            submit.options.group
            and (row := selections.one(ctx, job_id)).group != submit.options.group
        ):
            joining.append((submit, row))
    names = {submit.options.group or "" for submit, _ in joining}
    records = {name: _group(ctx, name) for name in names}
    reply(Accepted(list(found), tuple(found)))
    for submit, row in joining:
        adopts = bool(row.final and not row.group and not row.retried_as)
        group = records[submit.options.group or ""]
        ctx.apply(FoundForGroup(group, row.id, row.origin or row.id, submit.params, adopts))
    return len(found)


def _group(ctx: RequestContext, name: str) -> GroupRecord:
    return ctx.group(name) or GroupRecord(name, ctx.cluster.last_job + 1)


def count_not_done(ctx: RequestContext, group: GroupRecord, size: int) -> int:
    """Of the group's first inputs, those that have ended in another way."""
    count = group.ended.get("failed", 0) + group.ended.get("cancelled", 0)
    if count and size < group.size:
        _commit(ctx)
        return ctx.journal.count_not_done(group, size)
    return count


def _commit(ctx: RequestContext) -> None:
    if not ctx.controller.commit():
        raise BadRequest(ctx.controller.commit_error)


class _Batch:
    """Looks up in the journal what the core must know of some submits."""

    def __init__(self, ctx: RequestContext, event: Submitted, retried: JobRow | None) -> None:
        self._ctx, self._cluster = ctx, ctx.cluster
        self.event = event
        self.size = 0  # how many jobs it has
        self._retried = retried
        self._keys: set[str] = set()
        self._paths: set[bytes] = set()
        self._not_done: set[int] = set()
        self._added: dict[str, int] = {}  # how many inputs it adds to each group

    def finish(self) -> Submitted:
        """Leaves out what was looked up for a submit that was not taken after all."""
        event = self.event
        event.failed_dependencies, event.time = frozenset(self._not_done), time.time()
        if event.groups:
            named = {each.options.group for each in event.submits}
            event.groups = {k: v for k, v in event.groups.items() if v.size or k in named}
        return event

    def prepare(self, submit: Submit) -> bool:
        """False if it must begin another batch, or its key finds a job. Raises BadRequest."""
        ctx, options, old = self._ctx, submit.options, self._retried
        follows = options.after or options.after_any or options.after_groups or options.after_each
        follows = follows or (submit.task.jobs if type(submit.task) is Call else None)
        if options.key is not None or follows:
            unsaved = self._cluster.unsaved
            if unsaved.finals or unsaved.adoptions or (options.after_each and unsaved.positions):
                _commit(ctx)
            if self._depends_on_batch(options):
                return False
        if options.key is not None:
            if options.key in self._keys or _find(ctx, options):
                return False
            self._keys.add(options.key)
            old = old or ctx.journal.failed_with_key(options.key)
        if old and follows and self.event.submits:  # to look for a cycle, the core must have them
            return False
        if submit.numbers:
            self._check_range(submit)
        if type(submit.task) is CallRange:
            _check_calls(submit, submit.task, self.event.context)
        if options.stdout or options.stderr:
            self._claim_paths(submit)
        position = self._replace(old, options) if old else 0
        if name := options.group:
            if name not in self._added:
                self.event.groups[name], self._added[name] = _group(ctx, name), 0
            if not position:
                self._added[name] += count_of(submit.task)
                position = self.event.groups[name].size + self._added[name]
        if follows:
            submit.options = self._resolve(options, position)
            if type(submit.task) is Call and submit.task.jobs:
                submit.task = self._with_latest_arguments(submit.task, submit.options)
            group = self._cluster.groups.get(name or "")
            if (
                old
                and group
                and would_wait_for_itself(ctx.cluster, group, position, submit.options)
            ):
                raise BadRequest(
                    f"it would wait for itself, as it comes after a job that waits for group {name}"
                )
        return True

    def _depends_on_batch(self, options: Options) -> bool:
        """Then the core must have the submits before it first."""
        if self.event.replaced and (options.after or options.after_any or options.after_each):
            retried = {each.job for each in self.event.replaced.values()}
            if not retried.isdisjoint((*options.after, *options.after_any)):
                return True
        names = (options.after_each, *(each.group for each in options.after_groups))
        return any(name in self._added for name in names)

    def _check_range(self, submit: Submit) -> None:
        assert submit.numbers
        options = submit.options
        if type(submit.task) is not Command or not options.group or options.parent:
            raise BadRequest("only commands in a group can be submitted as a range")
        if (
            options.key is not None
            or options.files
            or options.after_each
            or self._ctx.lifecycle.owner
        ):
            raise BadRequest("these jobs cannot be submitted as a range")
        if self._cluster.live + submit.numbers.count > MAX_LIVE_JOBS:
            raise BadRequest(f"the queue would pass its limit of {MAX_LIVE_JOBS:,} jobs")

    def _claim_paths(self, submit: Submit) -> None:
        """Of a range, only the first job's are looked at."""
        paths = submit.options.output_paths()
        if numbers := submit.numbers:
            paths = {numbers.fill_bytes(path, 0) for path in paths}
        for path in paths:
            if (other := self._cluster.output_paths.get(path)) or path in self._paths:
                who = f"job {other}, which has not ended," if other else "another job"
                raise BadRequest(f"{who} writes its output to {os.fsdecode(path)!r} too")
        self._paths |= paths

    def _replace(self, old: JobRow, options: Options) -> int:
        """Returns the position that it takes over, or 0."""
        assert old.final
        group = self._ctx.group(old.group) if old.group else None
        keeps = bool(group) and old.group == options.group
        if not self._retried and any(each.group == old.group for each in options.after_groups):
            keeps = False  # its old position is among those that it is to come after
        what = old.id, old.final.state, old.origin or old.id, group, old.position, keeps
        self.event.replaced[len(self.event.submits)] = Replaced(*what)
        return old.position if keeps else 0

    def _resolve(self, options: Options, position: int) -> Options:
        """Names each job that it comes after by its last retry, and each group with its size."""
        after = options.after
        if options.after_each:
            after += (self._partner(options.after_each, position),)
        after, after_any = self._latest(after, True), self._latest(options.after_any, False)
        gates = tuple(map(self._gate, options.after_groups))
        if (after, after_any, gates) == (options.after, options.after_any, options.after_groups):
            return options
        return structs.replace(
            options, after=after, after_any=after_any, after_groups=gates, after_each=None
        )

    def _with_latest_arguments(self, call: Call, options: Options) -> Call:
        after = set(options.after)
        if after.issuperset(call.jobs):
            return call
        retried = selections.retried(self._ctx, set(call.jobs) - after)
        jobs = tuple(retried.get(each, each) for each in call.jobs)
        if gone := set(jobs) - after:
            raise BadRequest(f"job {min(gone)} is among its arguments, but was forgotten")
        return structs.replace(call, jobs=jobs)

    def _partner(self, name: str, position: int) -> int:
        group = self._find_group(name)
        if not position:
            raise BadRequest("after_each pairs the jobs of two groups, but it is in none")
        origin = self._ctx.journal.origin_at(name, position) if position <= group.size else None
        if origin is None:
            what = f"job number {position:,} of group {name}"
            raise BadRequest(f"it is to come after {what}, but that has only {group.size:,}")
        return origin

    def _find_group(self, name: str) -> GroupRecord:
        if name not in self.event.groups:
            self.event.groups[name] = selections.find_group(self._ctx, name)
        if not self.event.groups[name].size:
            raise BadRequest(f"there is no group {name!r}")
        return self.event.groups[name]

    def _gate(self, after: AfterGroup) -> AfterGroup:
        group = self._find_group(after.group)
        size = min(after.size or group.size, group.size)
        if (group.name, size) not in self.event.not_done:
            is_there = any(gate.size == size for gate in group.gates)
            count = 0 if is_there else count_not_done(self._ctx, group, size)
            self.event.not_done[group.name, size] = count
        return AfterGroup(group.name, size, after.must_be_done)

    def _latest(self, ids: tuple[int, ...], must_be_done: bool) -> tuple[int, ...]:
        ctx, cluster = self._ctx, self._cluster
        newest = cluster.last_job + self.size
        over = {n for n in ids if not cluster.is_live(n) and not cluster.last_job < n <= newest}
        if not over:
            return ids
        if 0 in over:
            raise BadRequest("it is to come after a job that was refused")
        if retried := selections.retried(ctx, over):
            ids = tuple(sorted({retried.get(each, each) for each in ids}))
            over = {n for n in (retried.get(each, each) for each in over) if not cluster.is_live(n)}
        outcomes = ctx.journal.are_done(over)
        if unknown := over - outcomes.keys():
            raise BadRequest(f"it is to come after job {min(unknown)}, but there is no such job")
        if must_be_done:
            self._not_done |= {each for each, is_done in outcomes.items() if not is_done}
        return ids


def _check_calls(submit: Submit, calls: CallRange, context: Context) -> None:
    is_whole = len(calls.params) in (0, len(calls.arguments))
    if submit.after_submits or not (is_whole and may_form_range(submit.options, context)):
        raise BadRequest("these jobs cannot be submitted as a range")


def _name_by_ids(submit: Submit, earlier: Sequence[int], last_job: int, count: int) -> None:
    """The `count` submits between `earlier` and this one get the ids that follow `last_job`."""

    def id_of(back: int) -> int:
        if not 0 < back <= count + len(earlier):
            raise BadRequest("it is to come after a submit that the controller has not seen")
        return last_job + count + 1 - back if back <= count else earlier[count - back]

    ids = {*submit.options.after, *map(id_of, submit.after_submits)}
    if type(submit.task) is Call and submit.task.jobs:
        submit.task.jobs = tuple(id_of(-each) if each < 0 else each for each in submit.task.jobs)
    submit.options = structs.replace(submit.options, after=tuple(sorted(ids)))
    submit.after_submits = ()


def differing(ctx: RequestContext, submits: list[Submit], found: list[int]) -> Iterator[KeyTaken]:
    """The jobs that keys found and whose bytes differ. Only a client can reply what that means."""
    for position, (submit, job_id) in enumerate(zip(submits, found, strict=False)):
        with suppress(JournalError):  # reading its result will say so
            if job := ctx.cluster.jobs.get(job_id):
                name, task, options = job.name, job.task, job.options
            elif record := ctx.journal.job(job_id):
                name, task, options = record.name, record.spec.task, record.spec.options
            else:
                continue
            if task != submit.task and not submit.options.cache:
                yield KeyTaken(position, job_id, name, options.name is not None, task)


def _why_closed(ctx: RequestContext, owner: int, parent: int) -> str:
    attempt = ctx.cluster.attempts.get(parent)
    if parent and not (attempt and attempt.phase == "running"):
        return "the job that submitted it has ended"
    if not parent and ctx.lifecycle.owner not in (None, owner):
        return "the state directory is in use by a private pool, which takes no jobs from others"
    if (ctx.cluster.live if ctx.cluster.call_ranges else len(ctx.cluster.jobs)) >= MAX_LIVE_JOBS:
        return f"the queue is at its limit of {MAX_LIVE_JOBS:,} jobs"
    return ctx.journal_error


def _find(ctx: RequestContext, options: Options) -> int | None:
    """An actor is of use only while it lives."""
    if (key := options.key) is None:
        return None
    return ctx.cluster.keys.get(key) or (
        None if options.is_actor else ctx.journal.done_with_key(key)
    )
