"""Fixed seeds of the simulator, and proof that it notices when a safeguard is taken away."""

import os
import re
import subprocess
import sys

import pytest
from msgspec import structs

from sexton import core
from sexton.agent import session
from sexton.agent.attempts import AttemptRunner
from sexton.agent.session import Session
from sexton.agent.spool import SpoolAdd
from sexton.client.session import ClientSession
from sexton.controller.controller import Controller
from sexton.core import actors, attempts, dependencies, events, groups, ledger, records, values
from sexton.journal.writer import JournalWriter
from sexton.model.jobs import Outcome
from sexton.protocol import agent as ap
from simulator import faults
from simulator.clock import Party
from simulator.machines import Machine
from simulator.processes import Keeper, Runner
from simulator.world import World

SEEDS = 300
BLOCK = 50
OUTCOMES = [
    "done (None)", "cancelled (cancel)", "cancelled (kill)", "failed (exit)", "failed (timeout)",
    "failed (lost)", "failed (prolog)", "failed (dependency)",
]  # fmt: skip
RARITIES = [
    "Stuck", "Returned", "Cleaned", "StopHousekeeping", "SignalAttempt", "ScanResult", "Left",
    "fenced", "presumed lost", "refused", "submit refused", "spool write failed",
    "killed before a commit", "killed after a commit", "killed before a send",
    "killed after a spool write", "Shortage", "a gate was passed", "a group is full",
    "a warm worker is handed over", "a warm worker is told to end", "an actor is called",
    "a call has a job's result",
]  # fmt: skip


def test_the_first_seeds_reach_every_fault_and_outcome():
    missing = {*OUTCOMES, *RARITIES, *(fault.__name__ for fault in faults.ALL)}
    for seed in range(SEEDS):
        if missing or seed < BLOCK:
            missing -= {what for what, count in World(seed).run().seen.items() if count}
    assert not missing


@pytest.mark.parametrize(
    ("fault", "rarity"),
    [
        (faults.starve_machine, "a rank waits"),
        (faults.cut_spool, "a cut goes unnoticed"),
        (faults.kill_two, "swept without an agent"),
        (faults.suspend, "a fence passes in a suspension"),
    ],
)
def test_a_fault_reaches_its_rarest_case(fault, rarity):
    assert any(World(seed, only=[fault]).run().seen[rarity] for seed in range(SEEDS))


@pytest.mark.parametrize("first", range(BLOCK, SEEDS, BLOCK))
def test_the_promises_hold(first):
    for seed in range(first, first + BLOCK):
        print(f"make simulate SEEDS={seed}")
        World(seed).run()


def test_a_seed_replays_exactly_in_any_process():
    script = (
        "from simulator.world import World; print([World(each).run().digest for each in range(6)])"
    )
    digests = [World(seed).run().digest for seed in range(6)]
    env = os.environ | {"PYTHONHASHSEED": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output([sys.executable, "-c", script], env=env, text=True) == (
        f"{digests}\n"
    )
    assert len(set(digests)) == len(digests)


def wrap(patch, owner, name, replacement):
    """The replacement gets the original as its first argument."""
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda *args, **more: replacement(original, *args, **more))


def no_fence(patch):
    patch.setattr(session, "_FENCE", 1000)
    return [faults.partition, faults.freeze_agent]


def start_before_the_spool_has_it(patch):
    def on_assign(original, self, assign):
        original(self, assign)
        if taken := self._unrecorded.pop(assign.attempt, None):
            self._records.append(SpoolAdd([(assign.attempt, assign.job)]))
            self.attempts.start(*taken)

    wrap(patch, Session, "_on_assign", on_assign)
    return [faults.kill_agent, faults.fill_spool_disk]


def effects_before_the_commit(patch):
    def commit(original, self):
        self.outbox.flush()
        return original(self)

    wrap(patch, Controller, "commit", commit)


def repeated_submits_are_not_known(patch):
    patch.setattr(JournalWriter, "submitted", lambda *_: {})


def a_client_forgets_what_it_watches(patch):
    patch.setattr(ClientSession, "_send_watch", lambda *_, **__: None)


def any_lost_job_runs_again(patch):
    wrap(
        patch,
        attempts,
        "_may_rerun",
        lambda real, job, why, how: why == "lost" or real(job, why, how),
    )


def stuck_passes_for_dead(patch):
    def report(original, self, report):
        if type(report) is ap.Stuck and not self.held[report.attempt].finished:
            self.send(ap.Finished(report.attempt, Outcome(reason="lost"), housekeeping=True))
        original(self, report)

    wrap(patch, Session, "report", report)


def release_before_housekeeping(patch):
    wrap(patch, attempts, "finish", lambda real, *args, **_: real(*args, housekeeping=False))


def a_node_that_is_presumed_lost_opens_at_once(patch):
    def refresh(original, world, node):
        kept, node.presumed_lost = node.presumed_lost, {}
        original(world, node)
        node.presumed_lost = kept

    wrap(patch, ledger, "refresh", refresh)
    return [faults.partition, faults.freeze_agent]


def a_stop_hits_the_neighbours(patch):
    def stop(original, self, attempt, stop_mode):
        for each in list(self._states):
            original(self, each, stop_mode)

    wrap(patch, AttemptRunner, "stop", stop)


def spooled_reports_are_not_read(patch):
    def replay(original, self, record):
        if not isinstance(record, ap.Finished | ap.Cleaned):
            original(self, record)

    wrap(patch, Session, "_replay", replay)
    return [faults.kill_agent, faults.freeze_controller]


def reports_are_not_sent_again(patch):
    def connect(original, self, *arguments):
        held = self.held
        self.held = {
            attempt: session.SpooledAttempt(each.job, []) for attempt, each in held.items()
        }
        original(self, *arguments)
        self.held = held

    wrap(patch, Session, "connect", connect)


def a_cancel_is_not_journalled(patch):
    patch.setattr(records, "_COPIED", [each for each in records._COPIED if each != "stopped_by"])


def the_fence_stands_still_in_a_suspension(patch):
    patch.setattr(Party, "boot_time", Party.time)
    return [faults.suspend]


def a_start_in_the_journal_is_not_believed(patch):
    def on_joined(cluster, event, original=core._HANDLERS[events.NodeJoined]):
        node = cluster.nodes.get(event.join.info.name)
        if node and node.info.agent.spool == event.join.info.agent.spool:
            node.info.agent = event.join.info.agent
        original(cluster, event)

    patch.setitem(core._HANDLERS, events.NodeJoined, on_joined)
    return [faults.cut_spool]


def a_cut_spool_keeps_its_name(patch):
    patch.setattr(Machine, "_rename_spool", lambda _: None)
    return [faults.cut_spool]


def the_fork_server_leaves_orphans(patch):
    def kill_keepers_and_agents(world):
        for machine in world.machines:
            if keepers := [each for each in machine.agent.runner.keepers.values() if each.fenced]:
                machine.agent.party.kill()
                for keeper in keepers:
                    keeper.kill()

    patch.setattr(Keeper, "sweep_from_fork_server", lambda _: None)
    patch.setattr(World, "restart_delay", lambda _: 13)  # or the next agent sweeps within the lease
    return [kill_keepers_and_agents]


def a_shortage_hands_back_a_rank(patch):
    patch.setattr(Runner, "_must_keep", lambda *_: False)
    return [faults.starve_machine]


def a_start_that_is_taken_back_is_a_loss(patch):
    def on_returned(cluster, event):
        for attempt in map(cluster.attempts.get, reversed(event.attempts)):
            if attempt and attempt.phase == "running" and attempt.began:
                attempts.lose(cluster, attempt, "it could not start")
        attempts.on_returned(cluster, event)

    patch.setitem(core._HANDLERS, ap.Returned, on_returned)
    return [faults.starve_machine]


def the_end_of_a_shortage_is_not_told(patch):
    wrap(patch, Session, "set_shortage", lambda real, self, why: why and real(self, why))
    return [faults.starve_machine]


def a_group_is_never_full(patch):
    patch.setattr(groups, "is_full", lambda _: False)


def a_retry_leaves_the_old_job_in_the_counts(patch):
    def replace(original, cluster, old, retry):
        original(cluster, old, retry)
        if old.group:
            cluster.groups[old.group.name].counts[old.state] += 1

    wrap(patch, groups, "replace", replace)


def nobody_waits_for_a_group(patch):
    def register(original, cluster, waiter, job_id, options):
        original(cluster, waiter, job_id, structs.replace(options, after_groups=()))

    wrap(patch, dependencies, "register", register)


def a_warm_worker_is_taken_for_gone(patch):
    def finish(original, self, report):
        original(self, ap.Finished(report.attempt, report.outcome, count=report.count))

    wrap(patch, AttemptRunner, "_finish", finish)


def an_actors_lane_is_not_drained_first(patch):
    def open_lane(original, cluster, actor):
        actor.lane = None
        return original(cluster, actor)

    wrap(patch, actors, "open_lane", open_lane)


def a_result_is_not_handed_on(patch):
    patch.setattr(values, "takes", lambda *_: False)


@pytest.mark.parametrize(
    ("sabotage", "complaint"),
    [
        (no_fence, "freed means free: the job tree .* outlives its grant"),
        (start_before_the_spool_has_it, "at most once: .* runs again"),
        (effects_before_the_commit, "nothing is lost: .* not in the journal"),
        (repeated_submits_are_not_known, "at most once: a submit makes a second job"),
        (a_client_forgets_what_it_watches, "no convergence: .* waits"),
        (any_lost_job_runs_again, "at most once: .* runs again"),
        (stuck_passes_for_dead, "ended means gone"),
        (release_before_housekeeping, "freed means free"),
        (a_node_that_is_presumed_lost_opens_at_once, "freed means free: .* use"),
        (a_stop_hits_the_neighbours, "only ours"),
        (spooled_reports_are_not_read, "nothing is lost: .* succeeded"),
        (reports_are_not_sent_again, "no convergence"),
        (a_cancel_is_not_journalled, "the journal restores the live state"),
        (the_fence_stands_still_in_a_suspension, "ended means gone: .* after a suspension"),
        (a_start_in_the_journal_is_not_believed, "at most once: .* runs again"),
        (a_cut_spool_keeps_its_name, "at most once: .* runs again"),
        (the_fork_server_leaves_orphans, ".*: the job tree .* outlives its"),
        (a_shortage_hands_back_a_rank, "a shortage fails no job"),
        (a_start_that_is_taken_back_is_a_loss, "a shortage fails no job"),
        (the_end_of_a_shortage_is_not_told, "no convergence: .* marked short"),
        (a_group_is_never_full, "groups add up: .* run at once"),
        (a_retry_leaves_the_old_job_in_the_counts, "groups add up"),
        (nobody_waits_for_a_group, "groups add up: .* does not wait for"),
        (a_warm_worker_is_taken_for_gone, "freed means free: the worker tree"),
        (an_actors_lane_is_not_drained_first, "no wrong answer: .* was overtaken"),
        (a_result_is_not_handed_on, "no wrong answer: .* for job"),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_a_missing_safeguard_is_caught(monkeypatch, sabotage, complaint):
    only = sabotage(monkeypatch)  # some name the faults that show them up soonest
    for seed in range(SEEDS):
        try:
            World(seed, only=only).run()
        except AssertionError as error:
            if re.match(complaint, str(error)):
                return
    pytest.fail("every seed passed, or failed for another reason")
