"""Gets a plan's jobs ready for `run` and `submit`, and refuses bad ones before the first starts."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from msgspec import structs

from sexton.cli import flags
from sexton.cli.inputs import Item
from sexton.cli.output import status
from sexton.client import groups, options
from sexton.client.blocking import Ask
from sexton.client.commands import SubmitMaker
from sexton.client.uploads import Uploader
from sexton.model import resources
from sexton.model.groups import Numbers
from sexton.model.jobs import Options
from sexton.model.units import printable
from sexton.protocol.client import Explain, Submit

# A smaller range is submitted job by job.
MIN_RANGE = 1000
# Of a range or a product, which may be vast, only so many inputs are checked beforehand.
_MAX_PREVIEWED = 1_000_000
_MAX_NEEDS = 1000
_INTERPRETER = re.compile(r"python[\d.]*|(ba|z)?sh|Rscript|julia|perl|env|uv|run|-.*|\w+=.*")


def _stem(words: tuple[str, ...]) -> str:
    """What the command is about, for the name of its group."""
    names = (os.path.basename(word) for word in " ".join(words).split() if "{" not in word)
    name = next((each for each in names if not _INTERPRETER.fullmatch(each)), "")
    return os.path.splitext(name)[0]


def _numeral() -> str:
    return f"1{int.from_bytes(os.urandom(8)):020}"


class Preparation:
    """Its methods raise InputError, ValueError or OSError."""

    def __init__(self, job_flags: dict[str, Any], *, elsewhere: bool, resumable: bool) -> None:
        """It takes the input flags out of `job_flags`. `finish` must follow, with the rest."""
        self._words, self._file = job_flags["words"], job_flags["file"]
        self._resumable = resumable
        self.plan = flags.take_plan(job_flags, elsewhere=elsewhere)
        self._paths: dict[int, int] = {}  # the input that has each, by its hash
        self._needs: dict[object, tuple[Options, Item]] = {}
        self._ask: Ask | None = None  # once needs that no node can meet are refused

    def finish(self, job_flags: dict[str, Any], *, is_group: bool) -> None:
        given = flags.options(job_flags)
        per_input = flags.take_per_input(given, self.plan)
        self.maker = maker = SubmitMaker(
            given, per_input, several=not self.plan.once, resumable=self._resumable
        )
        self.has_own_needs = not options.NEEDS.isdisjoint(per_input)
        self._has_paths = any(job_flags[name] for name in ("stdout", "stderr"))
        if not maker.options.group and (is_group or options.needs_group(maker.options)):
            maker.options.group = self._group_name(job_flags)
        if self._resumable and maker.options.group:
            maker.options.planned = min(self.plan.total or 0, 2**62)
        if warning := options.check_command(maker.options, list(map(os.fsencode, self._words))):
            status.say(warning)
        self._preview()

    def _group_name(self, job_flags: dict[str, Any]) -> str:
        if key := self.maker.options.key:
            return groups.new_name(key, key)
        words = self._words[: next((n for n, w in enumerate(self._words) if w[:3] == ":::"), None)]
        stem = _stem(words or (self._file or "",))
        if not self._resumable:
            return groups.new_name(stem)
        texts = (*words, self._file or "", job_flags["cwd"] or "", *job_flags["env"], os.getcwd())
        return groups.new_name(stem, list(map(os.fsencode, texts)))

    def _preview(self) -> None:
        plan = self.plan
        if not (self._has_paths or self.maker.per_input.keys() - {"name"}):
            return
        if plan.preview is None:
            self.plan = plan._replace(items=self._checked(plan.items))
            return
        most = None if plan.files else _MAX_PREVIEWED
        if plan.numbers and not self.maker.per_input.keys() & flags.AMOUNTS:
            most = 2  # numbers never repeat
        for _ in self._checked(islice(plan.preview(), most)):
            pass
        self._paths.clear()

    def _checked(self, items: Iterator[Item]) -> Iterator[Item]:
        for item in items:
            own = self.maker.options_of(item)
            for path in own.output_paths():
                self._check_path(path, item)
            if self.has_own_needs and len(self._needs) < _MAX_NEEDS:
                self._note_need(own, item)
            yield item

    def _note_need(self, own: Options, item: Item) -> None:
        if (need := resources.need_of(own, None)) not in self._needs:
            self._needs[need] = own, item
            if self._ask and (unmet := self._unmet_own_need(self._ask, own, item)):
                raise ValueError(" ".join(unmet))

    def _check_path(self, path: bytes, item: Item) -> None:
        shown = repr(os.fsdecode(path))
        if (other := self._paths.setdefault(hash(path), item.position)) != item.position:
            raise ValueError(
                f"inputs {other} and {item.position} would both write their output to {shown}; "
                "put a placeholder such as {#} in the path"
            )
        if self.reads(path):
            raise ValueError(f"{shown} holds the inputs, and a job's output would replace it")

    def reads(self, path: str | bytes) -> bool:
        with suppress(OSError):
            if self.plan.files and os.path.isfile(path):
                return any(os.path.samestat(os.stat(path), each) for each in self.plan.files)
        return False

    @property
    def fewest_cpus(self) -> int:
        cpus = (own.cpus for own, _ in self._needs.values())
        return min(cpus, default=self.maker.options.cpus)

    def unmet_need(self, ask: Ask) -> tuple[str, str] | None:
        """The first job that no node could run, and the rest of a sentence that says why."""
        if not self.has_own_needs:
            why = ask(Explain(options.largest(self.maker.options), None))
            return ("the job" if self.plan.once else "each job", why) if why else None
        found = (self._unmet_own_need(ask, *each) for each in list(self._needs.values()))
        return next(filter(None, found), None)

    def _unmet_own_need(self, ask: Ask, own: Options, item: Item) -> tuple[str, str] | None:
        if not (why := ask(Explain(options.largest(own), None))):
            return None
        words = (self.maker.per_input.get(name, "") for name in ("cpus", "memory", "gpus"))
        return f"{item.place(' '.join(words))}: its job", why

    def refuse_unmet_needs(self, ask: Ask) -> None:
        """Now or, from a pipe, as each input is read."""
        if (self.maker.has_needs or self.has_own_needs) and (unmet := self.unmet_need(ask)):
            raise ValueError(" ".join(unmet))
        self._ask = ask

    def link_groups(self, ask: Ask) -> None:
        """With `--after-each`, a pipe is read to its end here."""
        maker = self.maker
        maker.options = groups.with_sizes(ask, maker.options)
        if maker.options.after_each:
            if self.plan.total is None:
                items = list(self.plan.items)
                self.plan = self.plan._replace(items=iter(items), total=len(items))
            groups.check_pairs(ask, maker.options, self.plan.total or 0, maker.is_keyed)

    def as_range(self, uploader: Uploader) -> Submit | None:
        """One submit for all the jobs, if they are many and differ only in a number."""
        plan, maker = self.plan, self.maker
        if not (plan.numbers and plan.template and plan.total and maker.is_plain):
            return None
        first, digits = plan.numbers
        is_alike = not (maker.per_input.keys() & flags.AMOUNTS or maker.options.after_each)
        if not is_alike or plan.total < MIN_RANGE or first + plan.total > 2**62:
            return None
        numbers = Numbers(first, plan.total, digits, _numeral(), _numeral())
        item = plan.template.fill(int(numbers.position_mark), ("0" + numbers.value_mark,))
        submit = maker.make(item, uploader)[0]
        name = maker.options.name or item.name  # whole, as cutting it short could cut a mark
        if "name" in maker.per_input:
            name = " ".join(item.expand(maker.per_input["name"])).replace("\0", "{%}")
        return structs.replace(submit, name=printable(name), params=b"", numbers=numbers)
