"""What goes wrong. Each seed enables some of these, so that rare pairs meet often."""

from sexton.model.jobs import UNIT


def _span_s(world):
    """Around the lease, and far to both sides of it."""
    return world.random.choice([0.3, 2, 6, 9, 11, 16])


def _machine(world):
    return world.random.choice(world.machines)


def _kill(world, party):
    if world.chance(0.3):
        party.kill()
    else:
        party.fuse = world.random.randrange(12)


def kill_controller(world):
    _kill(world, world.service.party)


def kill_agent(world):
    _kill(world, _machine(world).agent.party)


def kill_client(world):
    _kill(world, world.random.choice(world.clients).party)


def kill_keeper(world):
    if keepers := list(_machine(world).agent.runner.keepers.values()):
        world.random.choice(keepers).kill()


def kill_everything(world):
    world.service.party.kill()
    for machine in world.machines:
        for keeper in list(machine.agent.runner.keepers.values()):
            keeper.kill()
        machine.agent.party.kill()


def lose_spool(world):
    _machine(world).lose_spool()


def reboot(world):
    _machine(world).reboot()


def replace_machine(world):
    """The next agent of the name cannot prove the last one dead."""
    if (machine := _machine(world)).remote:
        machine.reboot()
        machine.lose_spool()
        machine.host += "'"


def reconfigure(world):
    """It holds from the next agent on."""
    machine = _machine(world)
    machine.hooks = [world.chance(0.3), world.chance(0.5)]
    machine.cpus += UNIT
    world.check("reconfigured", machine)
    _kill(world, machine.agent.party)


def leave(world):
    agent = _machine(world).agent
    stop_mode = world.random.choice(["drain", "cancel", "kill"])
    agent.party.run(agent.session.leave, stop_mode, "its agent got a signal")


def down(world):
    service = world.service
    service.party.run(service.lifecycle.close, "cancel")
    service.party.later(3, service.lifecycle.close, "kill")
    service.party.later(15, service.party.kill)


def freeze_controller(world):
    world.service.party.freeze(_span_s(world))


def freeze_agent(world):
    _machine(world).agent.party.freeze(_span_s(world))


def cut(world):
    """Between machines, either side or both may be left half open."""
    if ends := world.service.party.ends:
        end = world.random.choice(ends)
        remote = any(each.remote and each.name == end.other.party.name for each in world.machines)
        for side in (end, end.other):
            side.sever(told=not remote or world.chance(0.5))


def partition(world):
    if (machine := _machine(world)).remote:
        until = world.clock.now + _span_s(world)
        for direction in world.random.choice([["up"], ["down"], ["up", "down"]]):
            machine.route.blocked_until[direction] = until


def lag(world):
    if (machine := _machine(world)).remote:
        machine.route.lag_s = world.random.choice([0, 0.05, 0.7, 3])


def repeat_reports(world):
    agent = _machine(world).agent
    agent.party.run(agent.repeat_reports)


def fill_state_disk(world):
    disk = world.service.disk
    disk.room = world.random.choice(["none", "none", "reserve"])
    world.clock.after(_span_s(world), setattr, disk, "room", "plenty")


def fill_spool_disk(world):
    if spool := _machine(world).spool:
        spool.full = True
        world.clock.after(_span_s(world), setattr, spool, "full", False)


ALL = [
    kill_controller, kill_agent, kill_client, kill_keeper, kill_everything, lose_spool, reboot,
    replace_machine, reconfigure, leave, down, freeze_controller, freeze_agent, cut, partition, lag,
    repeat_reports, fill_state_disk, fill_spool_disk,
]  # fmt: skip
