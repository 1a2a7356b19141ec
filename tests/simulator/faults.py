"""What goes wrong. Each seed enables some of these, so that rare pairs meet often."""

from functools import partial, wraps

from sexton.model.jobs import UNIT


def _span_s(world):
    """Around the lease, and far to both sides of it."""
    return world.random.choice([0.3, 2, 6, 9, 11, 16])


def _on_a_machine(fault):
    """Nothing happens on one that is suspended."""

    @wraps(fault)
    def strike(world):
        if awake := [each for each in world.machines if not each.hardware.is_suspended]:
            fault(world, world.random.choice(awake))

    return strike


def _kill(world, party):
    if world.chance(0.3):
        party.kill()
    else:
        party.fuse = world.random.randrange(12)


def kill_controller(world):
    _kill(world, world.service.party)


@_on_a_machine
def kill_agent(world, machine):
    _kill(world, machine.agent.party)


def kill_client(world):
    _kill(world, world.random.choice(world.clients).party)


def _kill_a_keeper(world, machine):
    keepers = [each for each in machine.agent.runner.keepers.values() if not each.dead]
    if keepers and not machine.hardware.is_suspended:
        world.random.choice(keepers).kill()


@_on_a_machine
def kill_keeper(world, machine):
    _kill_a_keeper(world, machine)


def _kill_now(party):
    if not party.hardware.is_suspended:
        party.kill()


def _kill_together(world, machine, count):
    """Most are of one machine, where they would have covered for each other."""
    other = world.random.choice(world.machines)
    parties = [world.service.party, machine.agent.party, other.agent.party]
    parties += [client.party for client in world.clients[:2]]
    victims = [(party, partial(_kill_now, party)) for party in dict.fromkeys(parties)]
    victims += [(None, partial(_kill_a_keeper, world, each)) for each in (machine, machine, other)]
    victims.append((None, machine.agent.runner.kill_fork_server))
    if world.chance(0.4):  # an agent, a keeper and their fork server
        victims = [victims[1], victims[-3], victims[-1]]
    (first, kill_first), *rest = world.random.sample(victims, count)
    kills = [kill for _, kill in rest]
    if first and world.chance(0.7):
        first.fuse, first.companions = world.random.randrange(12), kills
    else:
        for kill in (kill_first, *kills):
            kill()


@_on_a_machine
def kill_two(world, machine):
    _kill_together(world, machine, 2)


@_on_a_machine
def kill_three(world, machine):
    _kill_together(world, machine, 3)


def kill_everything(world):
    world.service.party.kill()
    for machine in world.machines:
        if not machine.hardware.is_suspended:
            machine.agent.runner.kill_fork_server()
            for keeper in list(machine.agent.runner.keepers.values()):
                keeper.kill()
            machine.agent.party.kill()


@_on_a_machine
def lose_spool(world, machine):
    machine.lose_spool()


@_on_a_machine
def cut_spool(world, machine):
    """A spool is read only by the next agent, so the damage comes with the death of this one."""
    party = machine.agent.party
    party.companions = [partial(machine.cut_spool, is_noticed=world.chance(0.5))]
    _kill(world, party)


@_on_a_machine
def suspend(world, machine):
    if machine.remote:
        machine.suspend(_span_s(world) * world.random.choice([1, 3]))


@_on_a_machine
def starve_machine(world, machine):
    """It can start no process, and perhaps write to no file."""
    machine.short_until = world.clock.now + _span_s(world)
    if world.chance(0.3):
        _fill_spool(world, machine)


def starve_controller(world):
    world.service.short_until = world.clock.now + _span_s(world)


@_on_a_machine
def reboot(world, machine):
    machine.reboot()


@_on_a_machine
def replace_machine(world, machine):
    """The next agent of the name cannot prove the last one dead."""
    if machine.remote:
        machine.reboot()
        machine.lose_spool()
        machine.host += "'"


@_on_a_machine
def reconfigure(world, machine):
    """It holds from the next agent on."""
    machine.hooks = [world.chance(0.3), world.chance(0.5)]
    machine.cpus += UNIT
    world.check("reconfigured", machine)
    _kill(world, machine.agent.party)


@_on_a_machine
def leave(world, machine):
    agent = machine.agent
    stop_mode = world.random.choice(["drain", "cancel", "kill"])
    agent.party.run(agent.session.leave, stop_mode, "its agent got a signal")


def down(world):
    service = world.service
    service.party.run(service.lifecycle.close, "cancel")
    service.party.later(3, service.lifecycle.close, "kill")
    service.party.later(15, service.party.kill)


def freeze_controller(world):
    world.service.party.freeze(_span_s(world))


@_on_a_machine
def freeze_agent(world, machine):
    machine.agent.party.freeze(_span_s(world))


def cut(world):
    """Between machines, either side or both may be left half open."""
    if ends := world.service.party.ends:
        end = world.random.choice(ends)
        remote = any(each.remote and each.name == end.other.party.name for each in world.machines)
        for side in (end, end.other):
            side.sever(told=not remote or world.chance(0.5))


@_on_a_machine
def partition(world, machine):
    if machine.remote:
        until = world.clock.now + _span_s(world)
        for direction in world.random.choice([["up"], ["down"], ["up", "down"]]):
            machine.route.blocked_until[direction] = until


@_on_a_machine
def lag(world, machine):
    if machine.remote:
        machine.route.lag_s = world.random.choice([0, 0.05, 0.7, 3])


@_on_a_machine
def repeat_reports(world, machine):
    agent = machine.agent
    agent.party.run(agent.repeat_reports)


def fill_state_disk(world):
    disk = world.service.disk
    disk.room = world.random.choice(["none", "none", "reserve"])
    world.clock.after(_span_s(world), setattr, disk, "room", "plenty")


def _fill_spool(world, machine):
    if spool := machine.spool:
        spool.full = True
        world.clock.after(_span_s(world), setattr, spool, "full", False)


@_on_a_machine
def fill_spool_disk(world, machine):
    _fill_spool(world, machine)


ALL = [
    kill_controller, kill_agent, kill_client, kill_keeper, kill_everything, lose_spool, reboot,
    replace_machine, reconfigure, leave, down, freeze_controller, freeze_agent, cut, partition, lag,
    repeat_reports, fill_state_disk, fill_spool_disk, kill_two, kill_three, cut_spool, suspend,
    starve_machine, starve_controller,
]  # fmt: skip
