"""Drives the core by hand, with a clock and a journal in memory, and no agents but the test."""

from simulator.disk import Database, SimulatedJournal

from sexton import core
from sexton.core import records
from sexton.core.events import (
    NodeHeard,
    NodeJoined,
    Place,
    Submitted,
    Tick,
    ToAgentEffect,
    ToClientEffect,
)
from sexton.model.jobs import UNIT, Context, Final, Options, Outcome
from sexton.model.nodes import AgentId, NodeInfo
from sexton.model.tasks import Command
from sexton.protocol.agent import Assign, Finished, Join
from sexton.protocol.client import Submit

CONTEXT = Context(1, b"/", {}, b"python", [], [], [])


class Driver:
    def __init__(self, release_after_s=0):
        self.cluster = core.ClusterState(release_after_s)
        self.disk = Database()
        self.now = 0.0
        self.running = {}  # by job and node, in the order of their starts
        self.started, self.entries, self.orders, self.notices = [], [], [], []
        self.finals = {}
        self._journal = SimulatedJournal(self.disk)
        self.apply(self._journal.snapshot())

    def restart(self):
        self.cluster = core.ClusterState(self.cluster.release_after_s)
        self._journal = SimulatedJournal(self.disk)
        self.apply(self._journal.snapshot())

    def apply(self, *events):
        for event in (*events, Place()):
            for effect in core.apply(self.cluster, event, self.now):
                if isinstance(effect, ToAgentEffect) and isinstance(effect.message, Assign):
                    self.running[effect.message.job, effect.node] = effect.message
                    self.started.append(effect.message.job)
                elif isinstance(effect, ToAgentEffect):
                    self.orders.append((effect.node, effect.message))
                elif isinstance(effect, ToClientEffect) and isinstance(effect.message, Final):
                    self.finals[effect.message.job] = effect.message.state, effect.message.reason
                elif isinstance(effect, ToClientEffect):
                    self.notices.append(effect.message)
        self.entries += self.cluster.unsaved.entries
        batch = records.pending(self.cluster)
        groups = records.pending_groups(self.cluster)
        self._journal.commit(
            batch.last_job, len(batch.entries), batch.finals, groups, lambda: batch
        )
        records.mark_saved(self.cluster)

    def join(self, name, cpus=1, gpus=0, lease_s=None, **counts):
        offer = NodeInfo(name, AgentId(name, 1, 1, (name, "", "")), cpus * UNIT, gpus, counts)
        node = self.cluster.nodes.get(name)
        self.apply(NodeJoined(Join(offer, list(node.attempts) if node else []), lease_s))

    def submit(self, count=1, owner=1, cpus=1, gpus=0, **options):
        options = Options(cpus=int(cpus * UNIT), gpus=int(gpus * UNIT), **options)
        first = self.cluster.last_job + 1
        self.apply(Submitted(owner, 0, CONTEXT, [Submit(Command([b"true"]), options)] * count))
        return first if count == 1 else list(range(first, first + count))

    def finish(self, job=None, node=None, *, housekeeping=False, reason=None):
        """The oldest that matches. Returns its attempt."""
        key = next(k for k in self.running if job in (None, k[0]) and node in (None, k[1]))
        attempt = self.running.pop(key).attempt
        self.apply(Finished(attempt, Outcome(wall_s=1, reason=reason), housekeeping))
        return attempt

    def wait(self, seconds, heard=()):
        for _ in range(seconds):
            self.now += 1
            self.apply(*map(NodeHeard, heard), Tick())

    def releases(self):
        return [(e.node, e.detail["final"]) for e in self.entries if e.type == "release"]
