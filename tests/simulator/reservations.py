"""Fake warm workers and actors, which report as `agent.slots.warm` and `agent.slots.actor` do.

A call is a tree like any other. A warm worker is one more beside it, which belongs to whichever
attempt has the grant. An actor is the tree of its own job.
"""

from sexton.agent.attempts import HandedOver, is_warm
from sexton.protocol import agent as ap
from simulator.processes import Keeper, Runner, Tree

IDLE_TIMEOUT_S = 12


class WarmKeeper(Keeper):
    worker = None
    holder = None  # the attempt that has finished, and has the grant

    def claim(self):
        if self.tickets and not (self.worker or self.dead or self.cannot_start):
            self.worker = Tree(self, self.attempts[0], self.attempts[0], "worker")
        super().claim()

    def give_to(self, assign):
        if self.worker:
            self.worker.own = self.worker.assign = assign

    def end_worker(self):
        """At once, as it is part of the tree of a call that has just been ended."""
        self.dead = True
        if worker := self.worker:
            self.worker = None
            worker.vanish()

    def retire(self, grace_s):
        if self.holder and self.worker:
            self.dead = True
            self.worker.stop(grace_s)

    def orphan(self):
        if self.holder:
            self.retire(0)
        else:
            if not self.tree:
                self.end_worker()
                self.dead = False
            super().orphan()

    def on_empty(self, tree):
        if tree.kind != "worker":
            if tree.signalled or self.dead:
                was_dead = self.dead
                self.end_worker()
                self.dead, self.cannot_start = was_dead, True
            super().on_empty(tree)
        elif self.worker and self.holder:
            self.worker = None
            self.send(ap.Cleaned(self.holder.attempt))
        else:
            self.worker = None


class ActorKeeper(Keeper):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.followers = []

    @property
    def is_serving(self):
        return self.tree and not (self.dead or self.tree.signalled)

    def claim(self):
        earlier = self.tree
        super().claim()
        if self.tree is not earlier:
            self.machine.hardware.later(0.3, self._serve)

    def _serve(self):
        if self.is_serving:
            self.send(ap.Serving(self.tree.own.attempt))

    def on_empty(self, tree):
        for calls in self.followers:
            call = calls.tree
            calls.orphan()
            if call:
                call.vanish()
        super().on_empty(tree)


class CallsKeeper(Keeper):
    def __init__(self, runner, actor):
        super().__init__(runner, False)
        self.actor, self.cannot_start = actor, False
        actor.followers.append(self)

    def on_empty(self, tree):
        super().on_empty(tree)
        if tree.assign.options.ends_actor and self.actor.tree:
            self.actor.tree._exit(0, False)


class ReservingRunner(Runner):
    def start(self, assign, context):
        keeper = self.keepers.get(assign.follows)
        if not assign.follows:
            super().start(assign, context)
        elif assign.options.actor and keeper and keeper.is_serving:
            self._launch(assign)
        elif is_warm(assign) and keeper and not (keeper.dead or keeper.cannot_start):
            if holder := keeper.holder:
                keeper.holder = None
                keeper.give_to(assign)
                self.world.note("a warm worker is handed over", assign.attempt)
                self.world.check("handed_over", holder.attempt, self.machine.name)
                self.report(HandedOver(holder.attempt, assign.attempt))
            self._launch(assign)
        else:
            if assign.options.actor:
                self.session.send(ap.NotServing(assign.follows))
            self.report(ap.Returned([assign.attempt]))

    def _new_keeper(self, assign, fenced):
        if assign.options.actor:
            return CallsKeeper(self, self.keepers[assign.follows])
        kind = ActorKeeper if assign.options.is_actor else WarmKeeper if is_warm(assign) else Keeper
        return kind(self, fenced)

    def _on_waited_long(self, keeper, assign):
        if type(keeper) is not CallsKeeper:
            super()._on_waited_long(keeper, assign)

    def _review(self, keeper):
        if type(keeper) is WarmKeeper and not keeper.attempts:
            if keeper.holder:
                return
            keeper.end_worker()
        super()._review(keeper)

    def stop(self, assign, stop_mode):
        keeper = self.keepers.get(assign.lane)
        if type(keeper) is WarmKeeper and keeper.holder is assign:
            self.world.note("a warm worker is told to end", assign.attempt)
            keeper.retire(0 if stop_mode == "kill" else 1)
        else:
            super().stop(assign, stop_mode)

    def receive(self, keeper, report):
        if type(keeper) is not WarmKeeper:
            super().receive(keeper, report)
        elif keeper.holder:
            if type(report) is ap.Cleaned:
                keeper.holder = None
                self._review(keeper)
            if type(report) in (ap.Cleaned, ap.Stuck):
                self.report(report)
        elif type(report) is ap.Finished and keeper.attempts:
            self._on_warm_finish(keeper, report)
        else:
            super().receive(keeper, report)

    def _on_warm_finish(self, keeper, report):
        if not keeper.worker:
            self._hand_back(keeper)
        elif len(keeper.attempts) > 1:
            keeper.give_to(keeper.attempts[1])
        else:
            holder = keeper.holder = keeper.attempts[0]
            report = ap.Finished(report.attempt, report.outcome, housekeeping=True, is_warm=True)
            self.party.later(IDLE_TIMEOUT_S, lambda: keeper.holder is holder and keeper.retire(1))
        super().receive(keeper, report)
