"""The flags by which commands select jobs: ids, `--group`, `--where`, `--failed` and `--all`."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

import click
from msgspec import structs

from sexton.cli import flags, ids
from sexton.client.blocking import Ask, list_jobs
from sexton.model import units
from sexton.model.groups import fold, valid
from sexton.protocol import client as cp

_SHOWN_NAMES = 20

group_flags = flags.all_of(
    [
        click.option("--group", metavar="NAME", help="The jobs of this group."),
        click.option("--where", metavar="PARAM=VALUE", multiple=True, help="The jobs with it."),
    ]
)
job_flags = flags.all_of(
    [
        click.argument("jobs", nargs=-1, metavar="[ID|RANGE]..."),
        click.option("--all", "every", is_flag=True, help="Every job."),
        click.option("--failed", is_flag=True, help="The jobs that failed, or were preempted."),
        group_flags,
    ]
)


def of(words: Iterable[str], group: str | None, where: tuple[str, ...]) -> cp.Selection:
    """Raises ValueError."""
    pairs = [next(iter(flags.pairs("--where", (text,)).items())) for text in where]
    return cp.Selection(
        ids.ranges(words) if words else None,
        group=None if group is None else units.group_name("--group", group),
        where=[(valid(name.strip()), valid(value.strip())) for name, value in pairs],
    )


def take(given: dict[str, Any], *, may_be_all: bool = False) -> cp.Selection:
    """Removes `job_flags`, but for --all. Raises ValueError."""
    named, failed, group, where = map(given.pop, ("jobs", "failed", "group", "where"))
    if named and given["every"]:
        raise ValueError("give ids or --all, not both")
    if not (named or given["every"] or failed or group is not None or where or may_be_all):
        raise ValueError("name the jobs: ids, ranges such as 10-20, --group, --all or --failed")
    selection = of(named, group, where)
    return structs.replace(selection, states=["failed"], preempted=True) if failed else selection


def check_where(ask: Ask, selection: cp.Selection, *, must_match: bool = True) -> None:
    """A slip in `--where` must not pass for jobs that are all well. Raises ValueError."""
    if not selection.where or next(list_jobs(ask, structs.replace(selection, states=None)), None):
        return
    names = ask(cp.ListColumns(structs.replace(selection, states=None, where=[])))["params"]
    for name, _ in selection.where:
        if fold(name) not in map(fold, names):
            known = ", ".join(names[:_SHOWN_NAMES]) or "none"
            raise ValueError(f"these jobs have no param {name!r}; they have {known}")
    if must_match:
        wanted = " and ".join(f"{name}={value}" for name, value in selection.where)
        raise ValueError(f"no job has {wanted}; params are compared as text")


def one(ask: Ask, word: str | None, group: str | None, where: tuple[str, ...]) -> int:
    """Raises ValueError."""
    if group is None and not where:
        if word is None:
            raise ValueError("name the job: by its id, or with --group and --where")
        return ids.one(word)
    selection = structs.replace(of([word] if word else (), group, where), by_input=True)
    check_where(ask, selection)
    found = [job["id"] for job in islice(list_jobs(ask, selection), 4)]
    if len(found) != 1:
        some = f"jobs {', '.join(map(str, found[:3]))}{' and more' * (len(found) > 3)}"
        raise ValueError(f"that selects {some if found else 'no job'}, but one is needed")
    return int(found[0])
