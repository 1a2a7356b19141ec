"""Who is connected, and what waits to be sent to them. Nothing leaves before the next commit."""

import time
from typing import Protocol

from sexton.controller import views
from sexton.core import pilots
from sexton.core.state import Unsaved
from sexton.model import range_events
from sexton.model.jobs import Context, Final
from sexton.protocol import agent as ap
from sexton.protocol import client as cp
from sexton.store.value_store import ValueStore
from sexton.wire.loop import Callback

_MAX_EVENTS = 1000  # in one message


class ClientPeer(Protocol):
    watched: dict[int, bool]  # others' jobs, and whether it submitted their keys

    def send(self, message: cp.ToClient) -> None: ...
    def flush(self) -> None: ...
    def resume(self) -> None: ...
    def send_last(self, message: cp.ToClient) -> None: ...
    def finish(self) -> None: ...
    def drop(self) -> None: ...


class AgentPeer(Protocol):
    name: str
    closed: bool

    def send(self, message: ap.ToAgent, context: Context | None = None) -> None: ...
    def flush(self) -> None: ...
    def flush_stops(self) -> None: ...
    def drop(self) -> None: ...


class Outbox:
    def __init__(self, store: ValueStore, flush_soon: Callback) -> None:
        self._store = store
        self._flush_soon = flush_soon
        self._unsent: dict[ClientPeer | AgentPeer, None] = {}
        self._watchers: dict[int, set[ClientPeer]] = {}  # of each job, apart from its owner
        self.clients: dict[int, ClientPeer] = {}  # by owner
        self.agents: dict[str, AgentPeer] = {}  # by node
        self.subscribers: set[ClientPeer] = set()  # to events
        self.progress: dict[int, cp.Progressed] = {}  # the last of each live job; not journalled
        self.pulls: dict[int, cp.Pull | None] = {}  # for each stream that waits for its reader

    def schedule(self, peer: ClientPeer | AgentPeer) -> None:
        """The peer has something to send."""
        self._unsent[peer] = None
        self._flush_soon()

    def flush(self) -> None:
        while self._unsent:
            self._unsent.popitem()[0].flush()

    def to_agents(self, message: ap.ToAgent) -> None:
        for agent in self.agents.values():
            agent.send(message)

    def resume_clients(self) -> None:
        for client in list(self.clients.values()):
            client.resume()

    def about_job(self, owner_id: int, message: cp.Changed | Final | cp.Progressed) -> None:
        """To the job's owner, and to those who watch it."""
        if type(message) is cp.Progressed:
            self.progress[message.job] = message
        elif self.progress and type(message) is Final:
            for job_id in range(message.job, message.job + message.count):
                self.progress.pop(job_id, None)
        if owner := self.clients.get(owner_id):
            owner.send(message)
        elif type(message) is Final:
            self._store.release_after_commit(message.outcome)
        if not self._watchers:
            return
        if not isinstance(message, cp.Progressed) and message.count > 1:
            for job_id in range(message.job, message.job + message.count):
                if job_id in self._watchers:
                    self._to_watchers(message.of_job(job_id), owner)
        elif message.job in self._watchers:
            self._to_watchers(message, owner)

    def _to_watchers(
        self, message: cp.Changed | Final | cp.Progressed, owner: ClientPeer | None
    ) -> None:
        for client in self._watchers[message.job] - {owner}:
            client.send(message)
        if type(message) is Final:
            for client in self._watchers.pop(message.job):
                client.watched.pop(message.job, None)

    def reader_of(self, job_id: int, owner: int) -> ClientPeer | None:
        """The job's owner or, if that has left, a client that has submitted its key."""
        others = (each for each in self._watchers.get(job_id, ()) if each.watched[job_id])
        return self.clients.get(owner) or next(others, None)

    def watch(self, client: ClientPeer, job_id: int, is_own: bool) -> None:
        client.watched[job_id] = is_own or client.watched.get(job_id, False)
        self._watchers.setdefault(job_id, set()).add(client)

    def remove(self, owner: int, client: ClientPeer) -> None:
        self.clients.pop(owner, None)
        self.subscribers.discard(client)
        for job_id in client.watched:
            self._watchers[job_id].discard(client)
            if not self._watchers[job_id]:
                del self._watchers[job_id]
        client.watched.clear()

    def publish(self, committed: Unsaved, last_event: int) -> None:
        """Changes of pilots go to every client, and events to the subscribers."""
        for client in self.clients.values() if committed.pilots else ():
            client.send(cp.PilotsChanged(list(map(pilots.view, committed.pilots.values()))))
        if self.subscribers:
            made = (each for entry in committed.entries for each in range_events.expand(entry))
            numbered = enumerate(made, last_event - committed.event_count + 1)
            now = time.time()
            events = [views.event(seq, now, each) for seq, each in numbered]
            for client in self.subscribers:
                for at in range(0, len(events), _MAX_EVENTS):
                    client.send(cp.EventBatch(events[at : at + _MAX_EVENTS]))
