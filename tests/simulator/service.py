"""The real controller with its journal and connections, put together as `mains.controller` does."""

from sexton import core
from sexton.controller.controller import Controller
from sexton.controller.handlers.agent import AgentHandler
from sexton.controller.handlers.client import ClientHandler
from sexton.controller.lifecycle import Lifecycle
from sexton.controller.requests.context import RequestContext
from sexton.core.events import Tick
from sexton.model.jobs import UNIT
from sexton.protocol.agent import FromAgent, ToAgent
from sexton.protocol.client import FromClient, ToClient
from simulator import network
from simulator.clock import Party
from simulator.disk import Database, SimulatedJournal, SimulatedStore, Transfers
from simulator.ranges import single_changes

LEASE_S = 10.0
SHARED = {"seat": 2 * UNIT}


class _ClientHandler(ClientHandler):
    def __init__(self, ctx, peer):
        super().__init__(ctx, peer)
        self._number = next(ctx.controller.loop.world.numbers)

    def __hash__(self):
        """They are kept in sets, whose order must not follow their addresses."""
        return self._number


class _Controller(Controller):
    def apply(self, event):
        nodes = self.cluster.nodes.values() if type(event) is Tick else ()
        before = [(node, set(node.presumed_lost)) for node in nodes]
        super().apply(event)
        for node, earlier in before:
            if attempts := node.presumed_lost.keys() - earlier:
                self.loop.world.note("presumed lost", node.name)
                self.loop.world.check("presumed_lost", attempts)


class _Lifecycle(Lifecycle):
    def close_within(self, timeout_s):
        raise AssertionError("no simulated client asks for a `down`")


class Service:
    def __init__(self, world):
        self.world = world
        self.disk = Database()
        self.release_after_s = world.random.choice([0, 0, 1, 5])
        self.party = self.controller = self.lifecycle = self.ctx = None
        self.short_until = 0.0  # it has no descriptor for a new connection
        self._states = []
        self._in_ranges = set()

    def new_state(self):
        self._states.append(core.ClusterState(self.release_after_s, dict(SHARED)))
        return self._states[-1]

    def close(self):
        """Live attempts are in cycles that the collector cannot see, so they are taken apart."""
        self.disk.close()
        for state in self._states:
            for attempt in state.attempts.values():
                attempt.lane = attempt.gang = None

    def start(self):
        if self.party and self.party.alive:
            return
        world = self.world
        world.note("controller starts", "")
        self.party = party = Party(world, "controller", self._on_death)
        state = self.new_state()

        def on_commit(changes):
            world.check("committed", single_changes(changes, self._in_ranges), state)

        journal = SimulatedJournal(self.disk, party.step, on_commit)
        self.controller = controller = _Controller(party, state, journal, SimulatedStore())
        self.lifecycle = lifecycle = _Lifecycle(controller, None)
        self.ctx = RequestContext(lifecycle, None)
        controller.flush_listeners.append(lambda: lifecycle.has_closed and party.kill())
        snapshot = journal.snapshot()
        world.check("controller_started", snapshot.last_attempt)
        party.run(controller.apply, snapshot)

    def _on_death(self):
        self.world.clock.after(self.world.restart_delay(), self.start)

    def _accept(self, caller, hears, says, route):
        if self.world.clock.now < self.short_until:
            return None
        return network.connect(caller, hears, self.party, says, route)

    def admit_agent(self, caller, machine):
        near = self._accept(caller, ToAgent, FromAgent, machine.route)
        if near:
            lease_s = LEASE_S if machine.remote else None
            end = AgentHandler(self.ctx, near.other, lease_s, self.party.time())
            end._fetcher = Transfers(self.party)
            near.other.receive, near.other.ended = end.receive, end.drop
        return near

    def admit_client(self, caller):
        near = self._accept(caller, ToClient, FromClient, network.Route())
        if near:
            end = _ClientHandler(self.ctx, near.other)
            near.other.receive, near.other.ended = end.receive, end.drop
        return near
