"""What clients ask for: new jobs, signals, and the ways to stop a job."""

from sexton.core import attempts, jobs, queues
from sexton.core.events import Abandoned, Order, SignalRequested, StopRequested, Submitted
from sexton.core.state import Job, World
from sexton.model import resources
from sexton.model.jobs import Call, Context, Options, Outcome, Reason, Task, Unsendable
from sexton.model.records import Entry, Need
from sexton.protocol.agent import SignalAttempt, StopAttempt


class Maker:
    """Makes jobs. One shares what it can with the job before it, which keeps a million small."""

    def __init__(self) -> None:
        self._last: Job | None = None

    def need(self, task: Task, options: Options, context: Context) -> Need:
        last = self._last
        same = last and options is last.options and context is last.context
        if last and same and type(task) is type(last.task):
            return last.need
        need = resources.need_of(options, context.version if type(task) is Call else None)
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
    ) -> Job:
        if last := self._last:
            options = last.options if options == last.options else options
            name = last.name if name == last.name else name
            owner = last.owner if owner == last.owner else owner
            was = last.task
            if type(task) is Call and type(was) is Call and task.function == was.function:
                task.function = was.function
        need = self.need(task, options, context)
        self._last = Job(job_id, owner, serial, name, context, task, options, need, private)
        return self._last


def on_submitted(world: World, event: Submitted) -> None:
    make = Maker().make
    spoilt = set(event.spoilt)
    for serial, submit in enumerate(event.submits, event.serial):
        world.last_job += 1
        what = (submit.name, event.context, submit.task, submit.options, event.private)
        job = make(world.last_job, event.owner, serial, *what)
        world.unsaved.new_jobs.append(job)
        world.unsaved.entries.append(Entry("submit", job.id))
        jobs.admit(world, job)
        if type(job.task) is Unsendable:
            spoilt.add(job.id)
            outcome = Outcome(reason="exception", error=job.task.error)
            jobs.end(world, job, "fail", "exception", outcome)
        elif spoilt and (causes := spoilt.intersection(job.options.after)):
            spoilt.add(job.id)
            jobs.end(world, job, "fail", "dependency", jobs.spoilt_by(min(causes)))
        elif job.waits:
            jobs.announce(world, job)
        else:
            queues.enqueue(world, job)


def on_stop_requested(world: World, event: StopRequested) -> None:
    reason: Reason = "kill" if event.verb == "kill" else "cancel"
    # From the back, so that a dependant is cancelled with the rest, and does not fail of them.
    for job_id in sorted(event.jobs, reverse=True):
        job = world.jobs.get(job_id)
        if job is None:
            continue
        ranks = world.ranks(job)
        if event.verb == "withdraw" and (
            job.state not in ("waiting", "queued") or job.attempts or (ranks and ranks[0].gang)
        ):
            continue
        if not ranks:
            jobs.end(world, job, "cancel", reason, Outcome())
        for attempt in ranks:
            if event.verb == "withdraw":
                attempt.withdrawn = True
                world.unsaved.attempts[attempt.id] = attempt
            elif not attempt.stopped_by or (reason == "kill" and not attempt.killed):
                attempt.stopped_by = attempt.stopped_by or reason
                attempt.killed = reason == "kill"
                world.tell(reason, attempt)
                attempts.begin_stopping(world, attempt, reason)
            world.effects.append(Order(attempt.lane.node.name, StopAttempt(attempt.id, event.verb)))


def on_abandoned(world: World, event: Abandoned) -> None:
    for job_id in sorted(event.jobs, reverse=True):
        if job := world.jobs.get(job_id):
            if job.attempt is None:
                jobs.end(world, job, "cancel", "cancel", Outcome())
            for attempt in world.ranks(job):
                attempt.stopped_by = attempt.stopped_by or "cancel"
                world.unsaved.attempts[attempt.id] = attempt


def on_signal_requested(world: World, event: SignalRequested) -> None:
    job = world.jobs.get(event.job)
    for attempt in world.ranks(job) if job else ():
        if attempt.began:
            order = SignalAttempt(attempt.id, event.signal)
            world.effects.append(Order(attempt.lane.node.name, order))
