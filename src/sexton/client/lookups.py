"""Handles for jobs that are looked up by id, and may be another client's."""

from functools import partial
from typing import Any

from sexton.client import errors, results
from sexton.client.connection import Connection
from sexton.client.job import Job, Reader, StoredJob
from sexton.client.serialize.serializer import Serializer
from sexton.protocol import client as cp


def one(link: Connection, packer: Serializer, job_id: int) -> Job[Any]:
    if own := link.handle_of(job_id):
        return own
    try:
        view = link.ask(cp.ShowJob(job_id))
    except ValueError as error:
        # This raises again if the fault is the journal's, and the job may well exist.
        link.ask(cp.ListJobs(cp.Selection([(job_id, job_id)], lenient=True)))
        raise errors.NoSuchJob(str(error)) from None
    if found := _handles(link, packer, [view]):
        return found[0]
    if link.backend.private:
        raise errors.NoSuchJob(
            f"job {job_id} was submitted by a job, and only a pool with a state directory shares it"
        )
    # In a job's own pool, files come with the job's end and do not stay, so they are read at once.
    job: Job[Any] = Job(link, view["name"], _reader(view), packer)
    job._id, job._looked_up = job_id, True
    link.watch([job])
    return job


def every(link: Connection, packer: Serializer) -> list[Job[Any]]:
    found: list[Job[Any]] = []
    while page := link.ask(cp.ListJobs(cp.Selection(), found[-1].id if found else 0, True)):
        found += _handles(link, packer, page)
        if not link.backend.durable and not (found and found[-1].id == page[-1]["id"]):
            break
    return found


def _handles(link: Connection, packer: Serializer, views: list[dict[str, Any]]) -> list[Job[Any]]:
    jobs = [link.handle_of(view["id"]) for view in views]
    if link.backend.durable:
        pairs = zip(jobs, views, strict=True)
        jobs = [job or _stored(link, packer, view) for job, view in pairs]
        link.watch([job for job in jobs if job and job._looked_up])
    return list(filter(None, jobs))


def _stored(link: Connection, packer: Serializer, view: dict[str, Any]) -> Job[Any]:
    """Until it ends it holds the packer, so a pool that nobody else holds stays connected."""
    job = StoredJob(link, view["name"], _reader(view), packer)
    job._id = view["id"]
    return job


def _reader(view: dict[str, Any]) -> Reader:
    argv = view["command"]
    return partial(results.read_command, argv) if argv else results.read_call
