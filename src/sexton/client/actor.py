"""An Actor: a handle to an object that lives in a worker, and whose method calls are jobs."""

import os
import weakref
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple, Protocol, Self

from msgspec import structs

from sexton.client.job import Job
from sexton.client.serialize.pickler import OfAnotherPool, gathering
from sexton.model.jobs import Options
from sexton.worker import current
from sexton.worker.cancelled import Cancelled


class ActorAddress(NamedTuple):
    """All of a handle that is pickled."""

    job: int
    name: str
    methods: frozenset[str] | None  # None if a function makes the object
    options: Options  # of its calls
    token: bytes


class ActorRunner(Protocol):
    origin: str

    def call_method(
        self, address: ActorAddress, method: str, args: Any, kwargs: Any
    ) -> Job[Any]: ...
    def end_actor(self, address: ActorAddress) -> None: ...
    def job(self, job_id: int) -> Job[Any]: ...


# So that a handle which comes back in a result is the one that was sent.
_made_here = weakref.WeakValueDictionary[bytes, "Actor"]()


def methods_of(cls: object) -> frozenset[str] | None:
    if not callable(cls):
        raise TypeError(f"an actor is made by a class, but {cls!r} is none")
    if not isinstance(cls, type) or hasattr(cls, "__getattr__"):
        return None
    names = frozenset(name for name in dir(cls) if callable(getattr(cls, name, None)))
    if "job" in names:
        raise ValueError(f"{cls.__name__} has a method job, which is the one name that Actor keeps")
    return names


def address_of(life: Job[Any], methods: frozenset[str] | None, given: Options) -> ActorAddress:
    """A call runs again only if that was asked for by name, as `retries` is about the actor."""
    options = Options(actor=life.id, grace_s=given.grace_s, reentrant=given.reentrant)
    return ActorAddress(life.id, life.name, methods, options, os.urandom(8))


def ending_options(address: ActorAddress) -> Options:
    return structs.replace(address.options, ends_actor=True)


def _rebuild(address: ActorAddress) -> "Actor":
    """Journals hold pickles that name it."""
    return _made_here.get(address.token) or Actor(address, None, None)


class Actor:
    """Its methods are those of its class, and each returns a `Job`. See `Pool.actor`.

    It can be passed to other jobs and actors. Leaving its `with` block lets the pending calls
    finish, and then ends it.
    """

    __module__ = "sexton"

    def __init__(
        self, address: ActorAddress, runner: ActorRunner | None, life: Job[Any] | None
    ) -> None:
        """Without a `runner` it was unpickled, and uses the pool of the job that is running."""
        self.__address, self.__runner, self.__life = address, runner, life
        if runner:
            _made_here[address.token] = self

    def __repr__(self) -> str:
        return f"<sexton.Actor {self.__address.name}, job {self.__address.job}>"

    def __dir__(self) -> list[str]:
        return ["job", *(name for name in self.__address.methods or () if name[0] != "_")]

    def __get_runner(self) -> ActorRunner:
        if self.__runner:
            return self.__runner
        if current.get() is None:
            raise RuntimeError(f"{self!r} can be used only in a job, or by the client that made it")
        # That module needs Pool, which needs this one.
        runner: ActorRunner = import_module("sexton.client.nested").current_pool()._runner
        return runner

    @property
    def job(self) -> Job[Any]:
        """The actor's life. To end the actor at once, cancel or kill this job."""
        return self.__life or self.__get_runner().job(self.__address.job)

    def __getattr__(self, name: str) -> Callable[..., Job[Any]]:
        if name.startswith(("_Actor__", "__")):
            raise AttributeError(name)
        methods = self.__address.methods
        if (name[0] == "_") if methods is None else (name not in methods):
            text = f"the actor {self.__address.name} has no method {name!r}"
            raise AttributeError(text, name=name, obj=self)
        return partial(_call, self, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Job[Any]:
        """Calls the object itself."""
        return _call(self, "__call__", *args, **kwargs)

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[ActorAddress]]:
        store, address = gathering.origin, self.__address
        if store is not None and store.directory != self.__get_runner().origin:
            raise OfAnotherPool(f"the actor of job {address.job} ({address.name})")
        return _rebuild, (address,)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exc_type: object, exc_val: object, exc_tb: object) -> None:
        life = self.job
        if isinstance(exc_val, KeyboardInterrupt | Cancelled):
            life.cancel()
        elif not life.done():
            self.__get_runner().end_actor(self.__address)
        try:
            life._wait_for_end(None)
        except (KeyboardInterrupt, Cancelled):
            life.cancel()
            raise


def _call(actor: Any, method: str, /, *args: Any, **kwargs: Any) -> Job[Any]:
    """A function, as every name in Actor would hide a method of the user's."""
    runner: ActorRunner = actor._Actor__get_runner()
    return runner.call_method(actor._Actor__address, method, args, kwargs)
