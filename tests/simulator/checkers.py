"""One checker for each promise. They judge the journal and the clients' news by what really ran.

The promises have limits, and `Limits` is the one place that knows them.
"""

from collections import Counter, defaultdict

from msgspec import structs

from sexton import core
from sexton.controller.requests import selections
from sexton.core.attempts import MAX_RERUNS
from sexton.model.jobs import FINAL, UNIT
from sexton.model.tasks import CallRange
from sexton.protocol import agent as ap
from sexton.protocol import client as cp
from simulator.disk import SimulatedJournal
from simulator.processes import FENCE_CHECK_S, words
from simulator.service import SHARED

_BETWEEN_JOBS = ("housekeeping", "worker")


class Broken(AssertionError):
    pass


def token(task):
    """Tells one submit from all others."""
    return words(task.part(0, 1) if type(task) is CallRange else task)[0]


class Limits:
    def __init__(self):
        self.presumed_lost = set()  # attempts, given up with their node
        self.forgotten = set()  # attempts, whose node lost its spool
        self.unspooled = set()  # attempts, whose end met a full spool
        self.cut_off = set()  # attempts, whose end was cut from their spool
        self.stopped_groups = set()  # their jobs may be stopped unasked

    def on_asked_to_stop_group(self, query):
        self.stopped_groups.add(query.selection.group)

    def on_failed_in_group(self, name):
        self.stopped_groups.add(name)

    def may_stop(self, tree):
        return tree.assign.options.group in self.stopped_groups

    def on_presumed_lost(self, attempts):
        self.presumed_lost.update(attempts)

    def on_controller_started(self, last_attempt):
        """Higher ids were never committed, and will be given to other attempts."""
        self.presumed_lost = {each for each in self.presumed_lost if each <= last_attempt}

    def on_forgot(self, attempts):
        self.forgotten.update(attempts)

    def on_cut(self, records):
        ends = ap.Finished, ap.Cleaned
        self.cut_off.update(each.attempt for each in records if type(each) in ends)

    def on_unspooled(self, records):
        self.unspooled.update(each.attempt for each in records if type(each) is ap.Finished)

    def is_repeat(self, tree):
        """An agent that cannot know that housekeeping was done, does it again."""
        attempt = tree.assign.attempt
        return tree.kind == "housekeeping" and (
            attempt in self.forgotten or attempt in self.unspooled or attempt in self.cut_off
        )

    def may_linger(self, tree):
        """Whether it may live on although the controller is done with its attempt."""
        attempt = tree.assign.attempt
        if attempt in self.presumed_lost:
            fenced = tree.kind == "job" and tree.assign.options.may_rerun
            hardware = tree.machine.hardware
            is_drowsy = hardware.clock.now <= hardware.wakes_at + FENCE_CHECK_S
            return not fenced or tree.sigkilled or tree.is_unguarded or is_drowsy
        return (attempt in self.forgotten and tree.sigkilled) or self.is_repeat(tree)


class Checker:
    promise = ""

    def __init__(self, world, limits):
        self.world, self.limits = world, limits

    def demand(self, holds, *what):
        if not holds:
            raise Broken(f"{self.promise}: {' '.join(map(str, what))}")

    def trees(self, job):
        """Those that are alive, and have no excuse."""
        return [
            tree
            for machine in self.world.machines
            for tree in machine.trees
            if tree.assign.job == job and not self.limits.may_linger(tree)
        ]


class EndedMeansGone(Checker):
    promise = "ended means gone"

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._final = set()

    def on_committed(self, changes, state):
        for final in changes.finals:
            self._final.add(final.job)
            for tree in self.trees(final.job):
                self.demand(tree.kind in _BETWEEN_JOBS, tree, "outlives its job")

    def on_started(self, tree):
        if tree.assign.job in self._final and tree.kind != "housekeeping":
            self.demand(self.limits.may_linger(tree), tree, "starts after its job has ended")
        session = tree.keeper.runner.session
        first = max(each for each in session.held if each <= tree.assign.attempt)
        self.demand(tree.assign.attempt in session.every_id([first]), tree, "is not in the spool")
        held = session.held[first]
        is_stuck = tree.kind == "job" and any(type(report) is ap.Stuck for report in held.reports)
        self.demand(not is_stuck, tree, "starts while its attempt is said to be stuck")

    def on_awake(self, machine):
        for tree in machine.trees:
            if tree.assign.attempt in self.limits.presumed_lost:
                self.demand(self.limits.may_linger(tree), tree, "runs on after a suspension")


class FreedMeansFree(Checker):
    promise = "freed means free"

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._held, self._released = set(), set()
        self._dirty = {}  # grants under which something ran, and no housekeeping since

    def _grant(self, tree):
        return tree.assign.attempt - tree.assign.rank, tree.machine.name

    def on_started(self, tree):
        machine, use = tree.machine, defaultdict(int)
        if tree.kind == "housekeeping":
            self._dirty.pop(self._grant(tree), None)
        elif tree.keeper.runner.stages._setup.housekeeping and not tree.assign.options.actor:
            self._dirty[self._grant(tree)] = tree
        # An agent that finds a dead one's lane in the spool keeps house for all of it at once.
        users = {t.assign.lane if t.kind == "housekeeping" else t: t for t in machine.trees}
        for each in users.values():
            if not (each.assign.attempt in self.limits.forgotten or self.limits.is_repeat(each)):
                options = each.assign.options
                if options.actor:
                    continue
                if not options.keep_warm or each.kind in ("job", "prolog"):
                    use["cpus"] += options.cpus
                if options.keep_warm and each.kind == "job":  # its worker has the rest
                    continue
                use["memory"] += options.memory
                use["cores"] += options.pin
                for name, amount in options.resources:
                    use[name] += amount * (name not in SHARED)
                for device in each.assign.devices:
                    use[device] += min(options.gpus, UNIT)
        total = {"cpus": machine.cpus, **machine.counts, **dict.fromkeys(range(machine.gpus), UNIT)}
        total["cores"] = machine.cpus // UNIT // 2
        for name, amount in use.items():
            self.demand(amount <= total.get(name, 0), machine.trees, "use", amount, name, total)
        if SHARED.keys() & dict(tree.assign.options.resources):
            self._count_seats()

    def _count_seats(self):
        """A node that was presumed lost may still be using what it had."""
        holders, excused = {}, {*self.limits.forgotten, *self.limits.presumed_lost}
        for each in (tree for machine in self.world.machines for tree in machine.trees):
            assign = each.assign
            if each.kind == "job" and assign.attempt not in excused and not assign.options.actor:
                holders[assign.attempt - assign.rank] = dict(assign.options.resources).get(
                    "seat", 0
                )
        self.demand(sum(holders.values()) <= SHARED["seat"], holders, "use too many seats")

    def on_handed_over(self, attempt, node):
        self._dirty.pop((attempt, node), None)

    def on_reconfigured(self, machine):
        self._dirty = {key: tree for key, tree in self._dirty.items() if key[1] != machine.name}

    def on_committed(self, changes, state):
        for entry in changes.entries:
            if entry.type == "grant":
                grant = entry.attempt, entry.node
                is_new = grant not in self._held and grant not in self._released
                self.demand(is_new, grant, "is granted again")
                self._held.add(grant)
            elif entry.type == "release":
                self._release(entry, (entry.attempt, entry.node))
            else:
                self.demand(entry.type != "bug", entry)

    def _release(self, entry, grant):
        self.demand(grant in self._held, grant, "is released, but not held")
        self._held.remove(grant)
        self._released.add(grant)
        for tree in self.trees(entry.job):
            self.demand(self._grant(tree) != grant, tree, "outlives its grant")
        if (tree := self._dirty.get(grant)) and tree.machine.hooks[1]:
            attempt, limits = tree.assign.attempt, self.limits
            excused = attempt in limits.presumed_lost or attempt in limits.forgotten
            self.demand(excused or self.world.seen["StopHousekeeping"], tree, "had no housekeeping")
        is_last = all(attempt != entry.attempt for attempt, _ in self._held)
        self.demand(entry.detail["final"] == is_last, entry, "is wrongly marked")

    def on_answered(self, question, answer):
        if isinstance(question, cp.Audit) and not answer.error:
            alarms = [each for each in answer.value if each["kind"] != "unreachable"]
            self.demand(not alarms, "the audit found", alarms)

    def on_rest(self):
        self.demand(not self._held, self._held, "are never released")


class NothingIsLost(Checker):
    promise = "nothing is lost"

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._jobs, self._finals, self._ends = {}, {}, {}
        self._results = {}  # by attempt, those that reached a spool
        self._stopped = set()

    def on_committed(self, changes, state):
        for job in changes.jobs:
            self._jobs[job.id] = job.spec
        for final in changes.finals:
            self.world.note(f"{final.state} ({final.reason})", final.job)
            self.demand(final.job not in self._finals, "job", final.job, "ends twice")
            self._finals[final.job] = final
            if final.state == "done":
                tree = self._ends[int(final.outcome.value)]
                self.demand(tree.assign.job == final.job, final, "has the result of", tree)
                self.demand(tree.returncode == 0, tree, "failed, but its job is done")

    def on_accepted(self, submit, job):
        self.demand(job in self._jobs, "job", job, "is acknowledged, but not in the journal")
        spec, key = self._jobs[job], submit.options.key
        own = (
            submit.numbers.fill_bytes(token(submit.task), 0)
            if submit.numbers
            else token(submit.task)
        )
        same = token(spec.task) == own or (key and key == spec.options.key)
        self.demand(same, "job", job, "is not what was submitted")

    def on_refused(self, submit):
        own = token(submit.task).partition(b"-")[0]
        taken = any(token(spec.task).partition(b"-")[0] == own for spec in self._jobs.values())
        self.demand(not taken, submit, "was refused, but is a job")

    def on_shown(self, final):
        self.demand(final == self._finals.get(final.job), final, "is not in the journal")

    def on_ended(self, tree):
        self._ends[tree.pid] = tree

    def on_asked_to_stop(self, stop):
        self._stopped.update(job + at for job in stop.jobs for at in range(stop.count))

    def on_spooled(self, records):
        for record in records:
            if type(record) is ap.Stopping and record.cause:
                self._results[record.attempt] = None
            elif type(record) is ap.Finished and not record.outcome.reason:
                self._results.setdefault(record.attempt, self._ends[int(record.outcome.value)])

    def on_rest(self):
        ids = set(range(1, self.world.service.controller.cluster.last_job + 1))
        self.demand(self._finals.keys() == self._jobs.keys() == ids, "some job has no final state")
        excused = self.limits.presumed_lost | self.limits.forgotten | self.limits.cut_off
        for attempt in self._results.keys() - excused:
            tree = self._results[attempt]
            is_stopped = tree and (tree.assign.job in self._stopped or self.limits.may_stop(tree))
            if tree and not tree.assign.hosts and not is_stopped:
                final = self._finals[tree.assign.job]
                self.demand(final.outcome.value == b"%d" % tree.pid, tree, "succeeded:", final)
                self.demand(final.state == "done", tree, "succeeded:", final)


class OnlyOurs(Checker):
    """Here that means: no order ever hits a bystander."""

    promise = "only ours"

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._asked, self._signals = set(), Counter()

    def on_asked_to_stop(self, stop):
        self._asked.update((n + at, stop.stop_mode) for n in stop.jobs for at in range(stop.count))

    def on_asked_to_signal(self, job):
        self._signals[job] += 1

    def on_signalled(self, tree):
        self._signals[tree] += 1
        self.demand(self._signals[tree] <= self._signals[tree.assign.job], tree, "is signalled")

    def on_stopped(self, tree, cause):
        assign = tree.assign
        self.demand(
            cause == "timeout"
            or tree.kind == "housekeeping"
            or (assign.job, cause) in self._asked
            or self.limits.may_stop(tree)
            or (assign.hosts and cause == "cancel")
            or assign.attempt in self.limits.presumed_lost
            or tree.machine.agent.session.leaving,
            tree, "gets a", cause, "that nobody asked for",
        )  # fmt: skip


class AtMostOnce(Checker):
    promise = "at most once"

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._runs = defaultdict(list)
        self._tokens, self._keys, self._states = set(), {}, {}
        self._ladders = {}
        self._hidden, self._journalled = set(), set()  # attempts

    def on_hid(self, attempts):
        self._hidden.update(attempts)

    def _counts(self, tree):
        """Not if the journal never had its start, and its spool lost it without a trace."""
        return tree.assign.attempt in self._journalled or tree.assign.attempt not in self._hidden

    def on_committed(self, changes, state):
        for entry in changes.entries:
            if entry.type == "start":
                self._journalled.add(entry.attempt)
        for final in changes.finals:
            self._states[final.job] = final.state
        for job in changes.jobs:
            is_retry = job.serial == 0 and job.origin
            is_new = token(job.spec.task) not in self._tokens
            self.demand(is_new or is_retry, "a submit makes a second job")
            self._ladders[job.id] = len(job.spec.options.next_timeout_s)
            self._tokens.add(token(job.spec.task))
            if key := job.spec.options.key:
                earlier = self._states.get(self._keys[key]) if key in self._keys else "failed"
                self.demand(earlier in ("failed", "cancelled"), key, "makes a second job")
                self._keys[key] = job.id

    def on_started(self, tree):
        if tree.kind != "job":
            return
        assign, options = tree.assign, tree.assign.options
        runs = self._runs[assign.job, assign.rank]
        runs.append(tree)
        # Each planned stop of a node allows another.
        most = 1 + options.retries + MAX_RERUNS + self.world.seen["Leaving"]
        steps = self._ladders[assign.job] - len(options.next_timeout_s)
        count = 1 + sum(map(self._counts, runs[:-1])) - steps
        self.demand(count <= (most if options.may_rerun else 1), tree, "runs again")
        for other in self.trees(assign.job):
            same = other.assign.attempt - other.assign.rank == assign.attempt - assign.rank
            self.demand(same or other.kind in _BETWEEN_JOBS, tree, "overlaps", other)
        for earlier in options.after:
            self.demand(self._states.get(earlier) == "done", tree, "does not wait for", earlier)
        for earlier in options.after_any:
            self.demand(earlier in self._states, tree, "does not wait for", earlier)


class GroupsAddUp(Checker):
    """It keeps a table of its own, from the jobs that are committed."""

    promise = "groups add up"

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._jobs, self._states = {}, {}
        self._rows = defaultdict(dict)  # each group's latest job at each position
        self._passed = defaultdict(set)  # the states in which each position has ever ended

    def on_committed(self, changes, state):
        for job in changes.jobs:
            self._jobs[job.id] = job
        for old in changes.replacements:
            before, retry = self._jobs[old.job], self._jobs[old.retry]
            self.demand(retry.origin == (before.origin or before.id), retry, "has another origin")
            row = self._rows[before.spec.options.group].pop(before.position, old.job)
            self.demand(row == old.job or not before.position, "job", old.job, "is retried twice")
        replaced = {old.job for old in changes.replacements}
        for job in changes.jobs:
            if (name := job.spec.options.group) and job.id not in replaced:
                self.demand(job.position not in self._rows[name], job, "shares its position")
                self._rows[name][job.position] = job.id
        for old in changes.adoptions:
            job = self._jobs[old.job]
            job.position = old.position
            job.spec.options = structs.replace(job.spec.options, group=old.group)
            self._rows[old.group][old.position] = old.job
            self._passed[old.group, old.position].add("done")
        for final in changes.finals:
            job, self._states[final.job] = self._jobs[final.job], final.state
            self._passed[name := job.spec.options.group, job.position].add(final.state)
            if name and final.state == "failed" and self.world.groups[name][1]:
                self.world.check("failed_in_group", name)
        for name, group in state.groups.items():
            ended = Counter(map(self._states.get, self._rows[name].values()))
            counted = {each: group.counts[each] for each in FINAL}
            self.demand(all(ended[k] == n for k, n in counted.items()), name, counted, ended)

    def on_started(self, tree):
        options = tree.assign.options
        if tree.kind != "job" or self.limits.may_linger(tree):
            return
        if most := options.group and self.world.groups[options.group][0]:
            trees = (each for machine in self.world.machines for each in machine.trees)
            running = {
                each.assign.job
                for each in trees
                if each.kind == "job" and each.assign.options.group == options.group
                and not self.limits.may_linger(each)
            }  # fmt: skip
            self.demand(len(running) <= most, running, "run at once in", options.group)
            self.world.note("a group is full" if len(running) == most else "room", options.group)
        for after in options.after_groups:
            self.world.note("a gate was passed", after)
            wanted = {"done"} if after.must_be_done else FINAL
            for position, job in self._rows[after.group].items():
                has_passed = position > after.size or self._passed[after.group, position] & wanted
                self.demand(has_passed, tree, "does not wait for job", job)

    def on_rest(self):
        ctx = self.world.service.ctx
        for name in self.world.groups:
            stored = ctx.journal.group(name)
            ended = Counter(map(self._states.get, self._rows[name].values()))
            self.demand(ended == +Counter(stored.ended if stored else {}), name, stored, ended)
            selection = cp.Selection(group=name, by_input=True)
            listed = [row.id for page in selections.pages(ctx, selection) for row in page]
            self.demand(sorted(listed) == sorted(self._rows[name].values()), name, listed)


class CallsGetWhatTheyWereGiven(Checker):
    promise = "no wrong answer"

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._owners, self._values, self._last_calls = {}, {}, {}

    def on_committed(self, changes, state):
        self._owners |= {job.id: job.owner for job in changes.jobs}
        self._values |= {f.job: (f.outcome.value,) for f in changes.finals if f.state == "done"}

    def on_started(self, tree):
        assign = tree.assign
        if tree.kind != "job" or self.limits.may_linger(tree):
            return
        for job in getattr(assign.task, "jobs", ()):
            self.world.note("a call has a job's result", job)
            given = assign.values.get(job)
            self.demand(given == self._values.get(job), tree, "has", given, "for job", job)
        if actor := assign.options.actor:
            self.world.note("an actor is called", actor)
            caller = actor, self._owners[assign.job]
            self.demand(assign.job >= self._last_calls.get(caller, 0), tree, "was overtaken")
            self._last_calls[caller] = assign.job


class ShortageIsWeather(Checker):
    promise = "a shortage fails no job"

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._waiting = {}  # those that met a shortage and nothing else since, with their runners

    def on_met_shortage(self, assign, runner):
        self._waiting[assign.attempt - assign.rank, runner.machine.name] = assign, runner

    def on_disturbed(self, assigns):
        if self._waiting:
            self._waiting = {k: v for k, v in self._waiting.items() if v[0] not in assigns}

    def on_started(self, tree):
        self.on_disturbed([tree.assign])

    def on_committed(self, changes, state):
        for entry in changes.entries if self._waiting else ():
            if entry.type == "finish" and (entry.attempt, entry.node) in self._waiting:
                assign, runner = self._waiting.pop((entry.attempt, entry.node))
                self.demand(
                    not runner.party.alive
                    or assign.attempt in self.limits.presumed_lost,
                    entry, "never began",
                )  # fmt: skip


class JournalIsWhole(Checker):
    promise = "the journal restores the live state"

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._events, self._finals = [], {}

    def on_rest(self):
        journal, stored = self.world.service.ctx.journal, []
        while page := journal.events(None, len(stored)):
            stored += ((each.type, each.job, each.attempt) for _, _, each in page)
        self.demand(stored == self._events, "other events were stored")
        self.demand(journal.finals(self._finals.keys()) == self._finals, "other ends were stored")

    def on_committed(self, changes, state):
        self._events += ((each.type, each.job, each.attempt) for each in changes.entries)
        self._finals |= {each.job: each for each in changes.finals}
        # A restart ends the wait of clean nodes, as the rest are unreachable at that moment.
        if self.world.chance(0.03) and not state.held_gangs:
            live, restored = summary(state), summary(restore(self.world.service, state))
            for key in live.keys() | restored.keys():
                self.demand(
                    live.get(key) == restored.get(key), key, live.get(key), restored.get(key)
                )


def restore(service, state):
    fresh = service.new_state()
    core.apply(fresh, SimulatedJournal(service.disk).snapshot(), state.now)
    return fresh


def summary(state):
    def shown(job):
        # Once a rank was stuck, its job stays `stopping` even if the others run on undisturbed.
        ranks = state.ranks(job)
        undisturbed = ranks and ranks[0].gang and not any(r.cause for r in ranks[0].gang.ranks)
        return "running" if undisturbed and job.state == "stopping" else job.state

    jobs = {
        ("job", job.id): (
            shown(job),
            job.attempt,
            job.attempts,
            job.failures,
            job.losses,
            job.waits,
            job.position,
            job.origin,
            job.params,
            job.options.timeout_s,
            job.task,
            job.serial,
        )
        for job in state.jobs.values()
    }
    attempts = {
        ("attempt", a.id): (a.phase, a.granted, a.devices, a.cause, a.stopped_by, a.killed, a.began)
        for a in state.attempts.values()
    }
    nodes = {
        ("node", n.name): (repr(n.free), repr(n.total), n.drain, n.stuck, n.presumed_lost)
        for n in state.nodes.values()
    }
    groups = {
        ("group", name): (
            {k: n for k, n in g.counts.items() if k not in ("running", "stopping")},
            g.live,
            g.placed,
            {size: (gate.record, gate.live) for size, gate in g.gates.items()},
        )
        for name, g in state.groups.items()
        if g.live
    }
    ranges = {
        ("range", first): (r.record.unmade, r.record.ending, r.record.unmade and r.waits)
        for first, r in state.ranges.items()
    }
    return (
        jobs
        | attempts
        | nodes
        | groups
        | ranges
        | {"keys": state.keys, "seats": +state.shared_held}
    )


def make(world):
    limits = Limits()
    return [limits, *(kind(world, limits) for kind in Checker.__subclasses__())]


def unrest(world):
    """What is not yet at rest, with every node back at full capacity."""
    state = world.service.controller.cluster
    found = [f"job {job.id} is {job.state}" for job in state.jobs.values()]
    found += [f"range {first} is not over" for first in state.ranges]
    found += [f"attempt {each.id} is {each.phase}" for each in state.attempts.values()]
    for machine in world.machines:
        node, agent = state.nodes.get(machine.name), machine.agent
        found += [f"{tree} lives" for tree in machine.trees]
        found += [f"{machine.name} holds attempt {each}" for each in agent.session.held]
        is_up = agent.is_whole and agent.party.alive and not agent.session.leaving and agent.end
        if not (is_up and node and node.open and repr(node.free) == repr(node.total)):
            found.append(f"{machine.name} is not at full capacity")
        if node and node.shortage:
            found.append(f"{machine.name} is marked short")
    found += [
        f"{client.party.name} waits"
        for client in world.clients
        if client.open or client.unanswered or client.questions
    ]
    return found
