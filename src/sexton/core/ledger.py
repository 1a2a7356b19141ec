"""Grants and releases. Nothing else changes what a node has free."""

from sexton.core.events import Entry
from sexton.core.state import Attempt, World


def grant(world: World, attempt: Attempt) -> None:
    node, cpus = attempt.lane.node, attempt.job.options.cpus
    assert not attempt.granted and cpus <= node.free
    attempt.granted = True
    node.free -= cpus
    if not node.free:
        del world.roomy[node.name]
    world.effects.append(Entry("grant", attempt.job.id, attempt.id, node.name, cpus))


def release(world: World, attempt: Attempt) -> None:
    node, cpus = attempt.lane.node, attempt.job.options.cpus
    assert attempt.granted and node.free + cpus <= node.total
    attempt.granted = False
    node.free += cpus
    world.roomy[node.name] = node
    world.effects.append(Entry("release", attempt.job.id, attempt.id, node.name, cpus))
