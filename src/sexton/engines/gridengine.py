"""Pilots as Grid Engine batch jobs."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from sexton.engines import gridengine_request, gridengine_scripts, gridengine_text
from sexton.engines.batch import BatchEngine
from sexton.engines.errors import EngineError
from sexton.engines.gridengine_request import SlotRequest
from sexton.model.jobs import UNIT
from sexton.model.pilots import Allocation, AllocationStatus, PilotSpec

# With these, qsub does not leave one job that runs our script, and return.
_UNSUPPORTED = ("-t", "-sync", "-b", "-verify", "-help", "-clear")
_ENDED_ALREADY = re.compile(r"does not exist|do not exist|already in deletion")


class Gridengine(BatchEngine):
    scheduler = "Grid Engine"
    temporary_errors = (
        r"unable to (contact|send message to) qmaster|got (send|select|read) error"
        r"|jobs are allowed per|try again"
    )
    doubtful_errors = r"failed receiving gdi|timeout|timed out|connection reset|got read error"
    cluster_variables = (b"SGE_ROOT", b"SGE_CELL", b"SGE_QMASTER_PORT")

    def script(self, allocation: Allocation, set_up_lines: str, command: str) -> str:
        """Each node runs the lines itself, as `qrsh` would not pass on all that they set."""
        request = allocation.request
        most_cpus = (request.agent.cpus or 0) // UNIT if b"-pe" in request.arguments else 0
        return gridengine_scripts.for_batch_job(allocation, os.fsdecode(request.cwd), most_cpus)

    def submit_script(self, allocation: Allocation, script: str) -> str:
        request = allocation.request
        extra = list(map(os.fsdecode, request.arguments))
        for argument in filter(_UNSUPPORTED.__contains__, extra):
            raise EngineError(f"a pilot cannot be submitted with {argument}")
        # The script opens the log itself, as qsub gives meanings to the `$`, `:` and `,` of a path.
        defaults = ["-o", os.devnull, "-j", "y", "-wd", "/", *gridengine_request.limits(request)]
        ours = ["-N", allocation.name, "-S", "/bin/bash", "-C", "", "-b", "n", "-r", "n"]
        ours += ["-V", "-notify"]
        try:
            flags = self._choose(request, defaults, [*extra, *ours])
        except ValueError as error:
            raise EngineError(f"cannot read what Grid Engine printed: {error}") from None
        printed = self.run(request, "qsub", *flags, "-terse", stdin=script)
        if not (ids := re.findall(r"^\d+$", printed, re.MULTILINE)):
            raise EngineError(f"qsub printed no job id: {printed.strip()}")
        return str(ids[-1])

    def _choose(self, request: PilotSpec, before: list[str], after: list[str]) -> list[str]:
        """The first way to ask that the cluster could grant. It would queue any for ever."""
        run, unfit = partial(self.run, request), list[str]()
        ways = gridengine_request.slot_requests(run, request, unfit)
        if "-pe" in after:
            cpus = (request.agent.cpus or UNIT) // UNIT
            ways = iter([SlotRequest([], cpus)])
        for slots in ways:
            counted, measured = gridengine_request.amounts(run, request, slots)
            flags = [*before, *slots.flags, *counted]
            if not (why := self._why_never(request, [*flags, *after])):
                return [*flags, *measured, *after]
            if not slots.flags:
                raise EngineError(f"it can never be granted: {why}")
            unfit.append(f"{slots.flags[1]} is refused ({why})")
        raise EngineError(
            f"it can never be granted, as no parallel environment fits: {'; '.join(unfit)}. "
            "Ask for other nodes or cpus, or name one with pe"
        )

    def _why_never(self, request: PilotSpec, flags: list[str]) -> str:
        if "-w" in flags:  # the user has chosen how it is checked
            return ""
        try:
            self.run(request, "qsub", *flags, "-w", "v", stdin="true\n")
        except EngineError as error:
            text = str(error)
            if "no suitable queues" not in text:
                raise
            # The check ignores what hosts measure, such as mem_free, and calls that unknown.
            if "requests unknown resource" not in text:
                found = re.sub(r"Unable to run job: |verification: no suitable.*", "", text)
                return re.split(r" (?=Job \d)", found)[0].strip() or "no queue suits it"
        return ""

    def jobs(self, allocations: list[Allocation]) -> Iterator[tuple[str, AllocationStatus]]:
        request = allocations[0].request
        printed = self.run(request, "qstat", "-xml", "-s", "a", "-u", gridengine_text.user())
        try:
            listed = gridengine_text.xml(printed).iter("job_list")
        except ValueError as error:
            raise EngineError(f"cannot read what qstat printed: {error}") from None
        known = {each.engine_id: each for each in allocations}
        for each in listed:
            job, state = each.findtext("JB_job_number", ""), each.findtext("state", "")
            # A user may have renamed it.
            name = known[job].name if job in known else each.findtext("JB_name", "")
            text = f"Grid Engine says {state}"
            if "E" in state:
                why = self._error_of(request, job) if job in known else ""
                yield name, AllocationStatus(job, "hopeless", text + why)
            elif each.get("state") == "pending":
                text += " (held)" if "h" in state else " (queued)"
                yield name, AllocationStatus(job, "pending", text)
            elif set(state) & set("sST") and "d" not in state:
                yield name, AllocationStatus(job, "suspended", f"{text} (suspended)")
            else:
                ended = _count_ends(known[job]) if job in known else 0
                yield name, AllocationStatus(job, "running", text, ended=ended)

    def _error_of(self, request: PilotSpec, job: str) -> str:
        with suppress(EngineError):
            shown = self.run(request, "qstat", "-j", job)
            if found := re.search(r"^error reason.*?: +(?:.*?\]: )?(.*)", shown, re.MULTILINE):
                return f" ({found[1]})"
        return ""

    def cancel_jobs(self, allocations: list[Allocation]) -> None:
        ids = [each.engine_id or "" for each in allocations]
        try:
            self.run(allocations[0].request, "qdel", *ids)
        except EngineError as error:
            if not _ENDED_ALREADY.search(str(error)):
                raise

    def kill_jobs(self, allocations: list[Allocation]) -> None:
        """There is only one kind of `qdel`, so a file tells the nodes what its notice means."""
        for each in allocations:
            with suppress(OSError):
                Path(each.directory, gridengine_scripts.KILL_FILE).touch()
        self.cancel_jobs(allocations)


def _count_ends(allocation: Allocation) -> int:
    """The script adds a byte to this file for each agent that has ended."""
    with suppress(OSError):
        if allocation.request.nodes > 1:
            return os.path.getsize(f"{allocation.directory}/ended")
    return 0
