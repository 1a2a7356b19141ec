"""The client's side of the protocol, with no sockets, threads or clock.

A driver queues what it wants sent, writes what `take_outgoing` returns, and passes each message
that arrives to `receive`. Every connection, the first included, begins with `resume`, which
repeats all that is still open. So a broken connection or a new controller loses nothing, and no
submit becomes two jobs.

A handle is whatever the driver wants back when there is news of a job. It is never looked into.
A range of calls has one handle, until there is news of just one of its jobs.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import Any, Generic

from msgspec import structs

from sexton.client.session_ranges import Handle, OpenRange, OpenRanges
from sexton.model.jobs import ArrayRecord, Context, Final, State
from sexton.model.tasks import Call, CallRange
from sexton.protocol import client as cp
from sexton.protocol.agent import StopMode
from sexton.wire.greetings import IN_DOUBT

Places = tuple[Handle, range]  # of some jobs in a range

_MAX_WATCHED = 1000  # in one message
_ANSWERED_EVERY = 1024  # submits


class ClientSession(Generic[Handle]):
    def __init__(
        self,
        owner: int,
        *,
        follows_jobs: bool = True,
        member: Callable[[Handle, int], Handle] = lambda handle, _: handle,
    ) -> None:
        """Without `follows_jobs`, a job is forgotten as soon as its id is known.

        `member` makes a handle for the job at some place in a range.
        """
        self._member = member
        self._ranges = OpenRanges[Handle]()
        self.unanswered: deque[tuple[Handle, Context, cp.Submit]] = deque()
        self.own_jobs: dict[int, Handle] = {}  # that it submitted, and that have not ended
        self.requests: dict[int, cp.Request] = {}  # that have no response yet
        self.pilots: dict[int, dict[str, Any]] = {}  # the latest view of each
        self.stall = ""  # why the controller can run nothing that is queued
        self.shutting_down: cp.ShuttingDown | None = None  # if this controller has said so
        self._owner = owner
        self._follows_jobs = follows_jobs
        self._outgoing: list[ArrayRecord] = []
        self._context: Context | None = None  # the last one sent on this connection
        self._serial = 0  # of the first unanswered submit
        self._reported = 0  # what it last was in `Answered`
        # By serial, the unanswered submits that come after others, and how to learn those ids.
        self._dependants: dict[int, tuple[Sequence[Handle], Callable[[Handle], int]]] = {}
        self._serials: dict[int, int] = {}  # of unanswered handles, by `id`; filled when needed
        self._since: int | None = None  # no unanswered submit can have an id up to this
        self._watched: dict[int, list[Handle]] = {}  # those looked up, and second ones of a key
        self._begun: dict[int, State] = {}  # own jobs that have left the queue
        self._request_ids = count(1)
        self._stops: dict[int, dict[StopMode, None]] = {}  # by job, in the order they were asked
        self._standing: dict[object, ArrayRecord] = {}  # stops that every new connection repeats
        self._lend: cp.Lend | None = None
        self._last_event: int | None = None  # None until it subscribes

    def submit(self, handle: Handle, context: Context, message: cp.Submit) -> None:
        self.unanswered.append((handle, context, message))
        if context is not self._context:
            self._context = context
            self._outgoing.append(cp.UseContext(context))
        self._outgoing.append(message)

    def submit_after(
        self,
        handle: Handle,
        context: Context,
        message: cp.Submit,
        earlier: Sequence[Handle],
        id_of: Callable[[Handle], int],
    ) -> None:
        """For a job that comes after earlier submits of this session, answered or not.

        `earlier` begins with the jobs among its arguments, in their order. `id_of` is asked about
        those that are answered, and gives 0 for one that was refused.
        """
        serial = self._serial + len(self.unanswered)
        for back, (each, _, _) in enumerate(reversed(self.unanswered), 1):
            if id(each) in self._serials:
                break
            self._serials[id(each)] = serial - back
        self._dependants[serial] = earlier, id_of
        self._link(message, serial)
        self.submit(handle, context, message)

    def _link(self, message: cp.Submit, serial: int) -> None:
        earlier, id_of = self._dependants[serial]
        serials = self._serials
        message.after_submits = tuple(
            [serial - serials[id(e)] for e in earlier if id(e) in serials]
        )
        if type(call := message.task) is Call and call.jobs:
            named = earlier[: len(call.jobs)]
            call.jobs = tuple(
                serials[id(e)] - serial if id(e) in serials else id_of(e) for e in named
            )
        if len(message.after_submits) < len(earlier):
            ids = {*message.options.after, *(id_of(e) for e in earlier if id(e) not in serials)}
            message.options = structs.replace(message.options, after=tuple(sorted(ids)))

    def _on_answered(self, handles: list[Handle]) -> list[Handle]:
        if self._dependants or self._serials:
            for serial, handle in enumerate(handles, self._serial):
                self._dependants.pop(serial, None)
                self._serials.pop(id(handle), None)
        self._serial += len(handles)
        return handles

    def watch(self, handles: dict[int, Handle]) -> None:
        """Follows jobs, by their ids, that it need not have submitted."""
        for job_id, handle in handles.items():
            self._watched.setdefault(job_id, []).append(handle)
        self._send_watch(handles, own=False)

    def _send_watch(self, jobs: Iterable[int], *, own: bool) -> None:
        ids = list(jobs)
        for at in range(0, len(ids), _MAX_WATCHED):
            self._outgoing.append(cp.Watch(ids[at : at + _MAX_WATCHED], own))

    def new_request(self, query: cp.Query) -> cp.Request:
        """It is open from when it is given to `send` until its response, or `drop_request`."""
        return cp.Request(next(self._request_ids), query)

    def drop_request(self, request: cp.Request) -> None:
        self.requests.pop(request.id, None)

    def send(self, message: ArrayRecord) -> None:
        """For all but submits and watches. What must outlast the connection is remembered."""
        self._outgoing.append(message)
        match message:
            case cp.Request():
                self.requests[message.id] = message
            case cp.Stop(jobs=None):
                self._standing[message.stop_mode] = message
            case cp.Stop(jobs=[first]) if message.count > 1:
                if found := self._ranges.find(first):
                    found.stops.append(message)
            case cp.Stop(jobs=list(jobs)):
                for job_id in filter(self._known_handles, jobs):
                    self._stops.setdefault(job_id, {})[message.stop_mode] = None
            case cp.StopPilot():
                self._standing[message.stop_mode, message.pilot] = message
            case cp.Quit():
                self._standing["quit", message.force] = message
            case cp.Lend():
                self._lend = message
            case cp.Subscribe():
                self.events_begin_after(message.after)

    def events_begin_after(self, seq: int) -> None:
        """Where a new connection takes up the subscription, if no event arrives before it."""
        self._last_event = self._last_event or seq

    def take_outgoing(self) -> list[ArrayRecord]:
        if self._serial >= self._reported + _ANSWERED_EVERY and self._outgoing:
            self._reported = self._serial
            self._outgoing.append(cp.Answered(self._serial))
        messages, self._outgoing = self._outgoing, []
        return messages

    def fail_unrepeatable(self) -> list[cp.Response]:
        """Errors for the open requests that a lost controller may have carried out already."""
        requests = [r for r in self.requests.values() if isinstance(r.query, cp.NEVER_RESENT)]
        return [cp.Response(self.requests.pop(each.id).id, None, IN_DOUBT) for each in requests]

    def resume(self) -> list[cp.Response]:
        """Replaces what is outgoing with the start of a new connection.

        Returns what `fail_unrepeatable` does.
        """
        failed, unanswered = self.fail_unrepeatable(), self.unanswered
        if unanswered:  # they may be jobs by now, so the next greeting's last id is no bound
            self._since = self._since or 0
        self._outgoing = [cp.Hello(self._owner, self._serial, self._since if unanswered else None)]
        self._context = self.shutting_down = None
        if self._lend:
            self._outgoing.append(self._lend)
        if self._last_event is not None:
            self._outgoing.append(cp.Subscribe(self._last_event))
        self._send_watch(self.own_jobs, own=True)
        for each in self._ranges.all:
            self._send_watch(each.ids(), own=True)
            self._outgoing += each.stops
        self._send_watch((each for each in self._watched if each not in self.own_jobs), own=False)
        self._outgoing += (cp.Stop(m, [job]) for job, modes in self._stops.items() for m in modes)
        for serial, (_, _, message) in enumerate(unanswered, self._serial):
            if serial in self._dependants:  # the next handler knows no submit that is answered
                self._link(message, serial)
        for _ in range(len(unanswered)):
            self.submit(*unanswered.popleft())
        self._outgoing += [*self._standing.values(), *self.requests.values()]
        return failed

    def receive(self, message: cp.ToClient) -> Sequence[Handle]:
        """Returns the handles of the submits that it answers, or of the job that it is about.

        Of a job's handles, the one that was submitted first comes first. A message with a `count`
        is for `receive_range`.
        """
        if type(message) is Final:
            handles = self._handles(message.job)
            self.own_jobs.pop(message.job, None)
            self._begun.pop(message.job, None)
            if self._watched or self._stops:
                self._watched.pop(message.job, None)
                self._stops.pop(message.job, None)
            return handles
        if type(message) is cp.Accepted:
            return self._accept(message)
        if type(message) is cp.Changed:
            if message.state in ("waiting", "queued"):
                self._begun.pop(message.job, None)
                return self._known_handles(message.job)
            if self.own_job(message.job) is not None:
                self._begun[message.job] = message.state
            return self._handles(message.job)
        match message:
            case cp.Refused():
                refused = [self.unanswered.popleft()[0] for _ in range(message.count)]
                return self._on_answered(refused)
            case cp.Progressed() | cp.Yielded() | cp.NeedValues():
                return self._handles(message.job)
            case cp.Response():
                self.requests.pop(message.id, None)
            case cp.HelloAccepted() if self._since is None:
                self._since = message.last_job
            case cp.EventBatch():
                self._last_event = message.events[-1]["seq"]
            case cp.PilotsChanged():
                self.pilots |= {view["id"]: view for view in message.views}
            case cp.Stalled():
                self.stall = message.why
            case cp.ShuttingDown():
                self.shutting_down = message
        return ()

    def receive_range(self, message: Final | cp.Changed) -> tuple[list[int], list[Places[Handle]]]:
        """Returns its jobs that have handles of their own, and the others that it ends.

        The driver is to `receive` the message once more for each of the first kind.
        """
        ids = range(message.job, message.job + message.count)
        singles = sorted((self.own_jobs.keys() & ids) | (self._watched.keys() & ids))
        for job_id in singles if self._watched else ():
            self.own_job(job_id)
        is_end = type(message) is Final
        return singles, list(self._ranges.take(message.job, message.count)) if is_end else []

    def take_own(self, ids: range) -> list[Handle] | None:
        """For jobs that have ended. None, unless each has one handle, and nothing else is known."""
        others = (self._watched, self._stops, self._begun)
        if not all(map(self.own_jobs.__contains__, ids)) or any(
            each.keys() & ids for each in others if each
        ):
            return None
        return list(map(self.own_jobs.pop, ids))

    def own_job(self, job_id: int) -> Handle | None:
        """Of a job that it submitted, and that has not ended. One in a range gets a handle now."""
        for handle, places in self._ranges.take(job_id, 1) if self._ranges.all else ():
            self.own_jobs[job_id] = self._member(handle, places.start)
        return self.own_jobs.get(job_id)

    def first_open(self, first: int) -> int | None:
        """Of the jobs of this range that have no handles of their own."""
        found = self._ranges.find(first)
        return found.ids()[0] if found else None

    def _accept(self, message: cp.Accepted) -> list[Handle]:
        found, handles = set(message.found), []
        for job_id in message.jobs:
            handle, _, submit = self.unanswered.popleft()
            handles.append(handle)
            if type(submit.task) is CallRange:
                self._ranges.all.append(OpenRange(job_id, len(submit.task.arguments), handle))
            elif job_id in self.own_jobs:
                self._watched.setdefault(job_id, []).append(handle)
            elif self._follows_jobs:
                self.own_jobs[job_id] = handle
            if job_id not in found:
                self._since = job_id
        return self._on_answered(handles)

    def _handles(self, job_id: int) -> list[Handle]:
        if self._ranges.all:
            self.own_job(job_id)
        return self._known_handles(job_id)

    def _known_handles(self, job_id: int) -> list[Handle]:
        own = [self.own_jobs[job_id]] if job_id in self.own_jobs else []
        return own + self._watched[job_id] if job_id in self._watched else own

    def followed(self) -> list[int]:
        """The jobs whose end it is waiting for."""
        return list(self.own_jobs | self._watched)

    def is_stalled(self) -> bool:
        """Nothing runs but what is stuck, and something is stuck or cannot be placed."""
        states = list(self._begun.values())
        return bool(states or self.stall) and all(state == "stuck" for state in states)

    def close_ranges(self) -> list[Places[Handle]]:
        """Call it before `close`. Returns the jobs of ranges that never got their end."""
        return self._ranges.take_all()

    def close(self) -> list[Handle]:
        """There will be no other connection. Returns the handles that never got their end."""
        handles = [handle for job_id in self.followed() for handle in self._handles(job_id)]
        handles += (submission[0] for submission in self.unanswered)
        for each in (self.own_jobs, self._watched, self.unanswered, self._begun, self._stops):
            each.clear()
        self._dependants.clear()
        return handles
