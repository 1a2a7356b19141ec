"""Races that the seeds meet too seldom, staged in the simulator's world."""

import pytest

from sexton.model.jobs import Options
from sexton.model.tasks import Command
from sexton.protocol import client as cp
from simulator.clients import Client
from simulator.disk import Transfers
from simulator.machines import CONTEXT, Machine
from simulator.world import World


def calm_world():
    world = World(0)
    world.stormy = False
    world.machines = [Machine(world, "n0", remote=True)]
    world.service.start()
    return world


def test_an_agent_whose_first_join_is_never_answered_dials_again():
    world = calm_world()
    [machine] = world.machines
    machine.route.lag_s = 5
    machine.start_agent()
    world.clock.run_for(1)
    machine.agent.end.sever(told=False)
    machine.agent.end.other.sever(told=False)
    machine.route.lag_s = 0
    world.clock.run_for(60)
    assert world.service.controller.cluster.nodes["n0"].open


def test_a_new_controller_learns_of_a_shortage_that_goes_on():
    world = calm_world()
    [machine] = world.machines
    machine.short_until = world.clock.now + 10
    machine.start_agent()
    client = Client(world)
    client.party.run(client.submit)
    world.clock.run_for(3)
    world.service.party.kill()
    world.clock.run_for(3)
    node = world.service.controller.cluster.nodes["n0"]
    assert "limit on processes" in node.shortage
    world.clock.run_for(10)
    assert node.shortage == ""


def test_a_client_hears_no_new_id_before_those_that_it_missed():
    """It would name that id on its next connection, and the older jobs would be taken again."""
    world = calm_world()
    refused, taken = (
        cp.Submit(Command([name, b"1", b"sound"]), Options()) for name in (b"a", b"b")
    )
    client, heard = Client(world), []

    def connect(hello):
        end = world.service.admit_client(client.party)
        end.receive, end.ended = heard.extend, lambda: None
        end.send([hello, cp.UseContext(CONTEXT)])
        return end

    def send(end, submit):
        heard.clear()
        end.send([submit])
        world.clock.run_for(1)
        return [job for each in heard if type(each) is cp.Accepted for job in each.jobs]

    assert send(connect(cp.Hello(99, serial=1)), taken) == [1]
    again = connect(cp.Hello(99, serial=0, since=0))
    assert send(again, refused) == []
    assert send(again, taken) == [2, 1]


def hold_inputs(monkeypatch):
    """No input reaches a node until its callback, in the list that is returned, is called."""
    held = []
    monkeypatch.setattr(
        Transfers, "get", lambda _, files, then: held.append(then) if files else then("")
    )
    return held


def submitter(world, options):
    """Returns a function that submits short jobs, each with the input that it is given."""
    end = world.service.admit_client(Client(world).party)
    end.receive, end.ended = lambda messages: None, lambda: None
    end.send([cp.Hello(99), cp.UseContext(CONTEXT)])

    def submit(*inputs):
        for each in inputs:
            task = Command([b"%d" % next(world.numbers), b"0.0005", b"sound"], each)
            end.send([cp.Submit(task, options)])
        world.clock.run_for(0.5)

    return submit


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_node_that_comes_back_starts_nothing_that_was_given_up(monkeypatch, reentrant):
    """The second job waits behind the first, whose input is late."""
    held, world = hold_inputs(monkeypatch), calm_world()
    [machine] = world.machines
    machine.hooks = [False, False]
    machine.start_agent()
    submit = submitter(world, Options(cpus=machine.cpus, reentrant=reentrant))
    submit(*[None] * 20)  # so that they are known to be short
    while world.service.controller.cluster.jobs:
        world.clock.run_for(0.5)
    submit(("1.input", 1 << 20), None)
    node, runner = world.service.controller.cluster.nodes["n0"], machine.agent.runner
    stale = set(node.attempts)
    assert len(stale) == 2
    machine.route.blocked_until = dict.fromkeys(["up", "down"], world.clock.now + 100)
    world.clock.run_for(99)
    assert node.presumed_lost.keys() == stale

    started, start, renew = set(), runner.start, runner.stages.fence

    def renew_as_the_input_arrives(deadline):
        renew(deadline)
        while reentrant and held:
            held.pop()("")

    runner.stages.fence = renew_as_the_input_arrives
    runner.start = lambda assign, context: (started.add(assign.attempt), start(assign, context))
    world.clock.run_for(30)
    assert node.open
    assert not node.presumed_lost
    assert not started & stale
