"""Jobs as arguments, actors and streams, on a pool whose jobs run in the client."""

import copy
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, Protocol

from sexton.client.actor import Actor, ActorAddress, address_of
from sexton.client.errors import JobError
from sexton.client.job import Job
from sexton.client.stream import Stream
from sexton.model.jobs import Options
from sexton.worker.actor import Instance
from sexton.worker.streams import values_of

_MAX_DEPTH = 20


class InlineCaller(Protocol):
    origin: str

    def call(
        self, name: str, function: Any, args: Any, kwargs: Any, given: Options
    ) -> Job[Any]: ...


def with_results(value: Any, origin: str, jobs: list[Job[Any]], depth: int = _MAX_DEPTH) -> Any:
    """Only what holds a job is copied. It looks into lists, tuples, dicts and dataclasses."""
    if isinstance(value, Job):
        if value._origin != origin:
            raise ValueError(f"the arguments hold {value._title()}, which is of another pool")
        jobs.append(value)
        return value._result
    is_dataclass = hasattr(type(value), "__dataclass_fields__") and hasattr(value, "__dict__")
    if not (depth and (is_dataclass or isinstance(value, list | tuple | dict))):
        return value
    before, inner = len(jobs), vars(value) if is_dataclass else value
    pairs = inner.items() if isinstance(inner, dict) else enumerate(inner)
    found = {key: with_results(each, origin, jobs, depth - 1) for key, each in pairs}
    if len(jobs) == before:
        return value
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(found.values())
    other = copy.copy(value)
    for key, each in found.items():
        (vars(other) if is_dataclass else other)[key] = each
    return other


def _unended(first: Job[Any]) -> Job[Any]:
    """A job that goes on after the call that began it, unless that has failed."""
    if first.state != "done":
        return first
    job: Job[Any] = Job(None, first._origin, first.name, None, None)
    job._on_accepted(first.id)
    job._job_state = "running"
    return job


class InlineActor:
    def __init__(
        self, runner: InlineCaller, name: str, cls: Callable[..., object], call: Any, given: Options
    ) -> None:
        self.origin, self._runner, self._given = runner.origin, runner, given
        made = runner.call(name, cls, call[0], call[1], given)
        self._instance, self._life = Instance(made._result), _unended(made)

    def handle(self, methods: frozenset[str] | None) -> Actor:
        return Actor(address_of(self._life, methods, self._given), self, self._life)

    def job(self, job_id: int) -> Job[Any]:
        return self._life

    def _call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        if self._life.done():
            raise self._life.exception() or JobError(f"its actor, {self._life._title()}, has ended")
        return self._instance.call(method, *args, **kwargs)

    def call_method(self, address: ActorAddress, method: str, args: Any, kwargs: Any) -> Job[Any]:
        given = Options(env=self._given.env, cwd=self._given.cwd)
        return self._runner.call(
            f"{address.name}.{method}", self._call, (method, *args), kwargs, given
        )

    def end_actor(self, address: ActorAddress) -> None:
        self._instance.end()
        self._life._set_final("done", None)


class InlineStream(Stream[Any]):
    """Its generator runs as each value is asked for."""

    def __init__(self, started: Job[Any]) -> None:
        self._job = _unended(started)
        self._values: Any = self._run(started)

    def _run(self, started: Job[Any]) -> Iterator[Any]:
        source = started.result()
        try:
            self._job._set_final("done", None, result=(yield from values_of(source)))
        except Exception as error:
            self._job._set_final("failed", "exception", error)
            raise

    def __next__(self) -> Any:
        return next(self._values)

    async def __anext__(self) -> Any:
        import asyncio

        # An asynchronous generator needs a loop of its own.
        for value in await asyncio.to_thread(lambda: list(islice(self, 1))):
            return value
        raise StopAsyncIteration

    def close(self) -> None:
        self._values.close()
        if not self._job.done():
            self._job._set_final("done", None)
