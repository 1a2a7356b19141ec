"""Makes the jobs of one map a group."""

from msgspec import structs

from sexton.client import groups
from sexton.client.map.plan import MapPlan, Runner
from sexton.client.map.source import Iterables, length
from sexton.client.runner import ConnectedRunner
from sexton.model.jobs import Options


def options_for(runner: Runner, given: Options, function: str, is_named: bool) -> Options:
    """A map with a key is the same group in every run."""
    if given.stdout or given.stderr:
        raise ValueError(
            "all the jobs of a map would write to one file; use submit, with a path for each job"
        )
    if not is_named:
        given = structs.replace(given, group=groups.new_name(given.name or function, given.key))
    if given.after_groups and isinstance(runner, ConnectedRunner):
        given = groups.with_sizes(runner.ask, given)
    return given


def paired(runner: Runner, given: Options, plan: MapPlan, iterables: Iterables) -> Iterables:
    """For `after_each`. It reads the whole input, as a map of another size must not begin."""
    if plan.chunksize != 1:
        raise ValueError("after_each pairs single items, so chunksize must be 1")
    if (count := length(iterables)) is None:
        items = list(zip(*iterables, strict=False))
        iterables, count = tuple(zip(*items, strict=True)), len(items)
    if isinstance(runner, ConnectedRunner):
        groups.check_pairs(runner.ask, given, count, given.key is not None)
    return iterables
