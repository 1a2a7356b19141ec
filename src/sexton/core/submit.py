"""Makes jobs of the submits that a client has sent."""

from sexton.core import jobs, queues
from sexton.core.events import Submitted
from sexton.core.state import ClusterState, JobState
from sexton.model import resources
from sexton.model.jobs import Context, Options, Outcome
from sexton.model.records import EventRecord
from sexton.model.resources import Requirements
from sexton.model.tasks import Call, Task, Unsendable


class JobFactory:
    """Makes jobs. One shares what it can with the job before it, which keeps a million small."""

    def __init__(self) -> None:
        self._last: JobState | None = None

    def need(self, task: Task, options: Options, context: Context) -> Requirements:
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
        return self._last


def on_submitted(cluster: ClusterState, event: Submitted) -> None:
    make = JobFactory().make
    not_done = set(event.failed_dependencies)
    for serial, submit in enumerate(event.submits, event.serial):
        cluster.last_job += 1
        what = (submit.name, event.context, submit.task, submit.options, event.private)
        job = make(cluster.last_job, event.owner, serial, *what)
        cluster.unsaved.new_jobs.append(job)
        cluster.log(EventRecord("submit", job.id))
        jobs.add(cluster, job)
        if type(job.task) is Unsendable:
            not_done.add(job.id)
            outcome = Outcome(reason="exception", error=job.task.error, is_unpicklable=True)
            jobs.end(cluster, job, "fail", "exception", outcome)
        elif not_done and (causes := not_done.intersection(job.options.after)):
            not_done.add(job.id)
            jobs.end(cluster, job, "fail", "dependency", jobs.failed_dependency(min(causes)))
        elif job.waits:
            jobs.notify_owner(cluster, job)
        else:
            queues.enqueue(cluster, job)
