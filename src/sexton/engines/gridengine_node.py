"""What a process learns from the Grid Engine job that it runs in. See `enclosing.py`.

The job's spool directory on the node has its limits on memory, but only `qstat` has those on time.
"""

import os
import re
import socket
import time
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from typing import TYPE_CHECKING

from sexton.engines import gridengine_text
from sexton.engines.queries import ask, number
from sexton.model.jobs import UNIT
from sexton.model.nodes import NodeSetup

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

ENGINE = "gridengine"
STARTERS: tuple[str, ...] = ("sge_shepherd",)
_OF_JOB = re.compile(
    rb"JOB_(ID|NAME|SCRIPT)|N(SLOTS|HOSTS|QUEUES)|PE|PE_HOSTFILE|QRSH_\w+|RESTARTED"
    rb"|SGE_(O_\w+|TASK_\w+|STD\w+_PATH|JOB_SPOOL_DIR|CWD_PATH|BINDING|HGR_\w+)"
)
_TIME_LIMITS = ("h_rt", "s_rt")


def job_id() -> str | None:
    """Other programs set JOB_ID too."""
    return os.environ.get("JOB_ID") or None if "SGE_JOB_SPOOL_DIR" in os.environ else None


def describes_job(variable: bytes) -> bool:
    return bool(_OF_JOB.fullmatch(variable))


def hosts() -> dict[str, int]:
    """With the slots on each. The first runs the job's script. Nothing if the job has ended."""
    if not os.path.isdir(os.environ["SGE_JOB_SPOOL_DIR"]):
        return {}
    slots = Counter[str]()
    with suppress(KeyError, OSError), open(os.environ["PE_HOSTFILE"]) as file:
        for host, count, *_ in filter(None, map(str.split, file)):
            slots[host] += int(count)  # a host has a line for each of its queues
    return dict(slots) or {socket.gethostname(): number("NSLOTS") or 1}


def _config() -> dict[str, str]:
    path = f"{os.environ['SGE_JOB_SPOOL_DIR']}/config"
    with suppress(OSError), open(path, errors="replace") as file:
        return dict(line.rstrip("\n").split("=", 1) for line in file if "=" in line)
    return {}


@cache
def _listed() -> "Element | None":
    query = ["-xml", "-r", "-s", "rs", "-u", gridengine_text.user()]
    task = os.environ.get("SGE_TASK_ID")
    with suppress(ValueError):
        for job in gridengine_text.xml(ask("qstat", *query, TZ="UTC")).iter("job_list"):
            if job.findtext("JB_job_number") == job_id() and job.findtext("tasks", task) == task:
                return job
    return None


def _requests() -> dict[str, str]:
    job = _listed()
    found = () if job is None else job.iter("hard_request")
    return {each.get("name", ""): each.text or "" for each in found}


def _memory(slots: int, slots_on_host: int) -> int | None:
    """The least of the job's requests and its queue's limits."""
    config, requests = _config(), _requests()
    asked = requests.keys() & set(gridengine_text.MEMORY)
    kinds = gridengine_text.resources(ask("qconf", "-sc")) if asked else {}
    amounts = []
    for name in gridengine_text.MEMORY:
        if size := gridengine_text.size(requests.get(name) or config.get(name, "")):
            # A limit counts for each slot, whether or not the site makes it consumable.
            is_per_slot = kinds.get(name, "NO") == "YES" or (
                name in config and config.get(f"{name}_is_consumable_job") != "1"
            )
            amounts.append(size * slots // (1 if is_per_slot else slots_on_host))
    return min(amounts, default=None)


def complete(setup: NodeSetup) -> None:
    """Our script names each agent's slots, as Grid Engine need not divide them as it was asked."""
    granted = _config().get("host_slots", "")
    on_host = int(granted) if granted.isdecimal() and int(granted) else number("NSLOTS") or 1
    slots = number("SEXTON_PILOT_CPUS")
    if slots and setup.cpus and setup.memory:
        setup.memory = setup.memory * slots * UNIT // setup.cpus
    setup.cpus = slots * UNIT if slots else setup.cpus or on_host * UNIT
    setup.memory = setup.memory or _memory(slots or on_host, max(on_host, slots or 0))
    if setup.gpus is None and not os.environ.keys() & {
        "CUDA_VISIBLE_DEVICES",
        "ROCR_VISIBLE_DEVICES",
    }:
        setup.gpus = 0  # the node's devices belong to other jobs


def left_s() -> float | None:
    """A soft limit counts too, as the job is killed soon after it."""
    if (job := _listed()) is None:
        return None
    limits = [text for name, text in _requests().items() if name in _TIME_LIMITS]
    with suppress(ValueError):
        query = ["-xml", "-F", ",".join(_TIME_LIMITS), "-q", job.findtext("queue_name", "")]
        limits += [e.text or "" for e in gridengine_text.xml(ask("qstat", *query)).iter("resource")]
    with suppress(ValueError):  # also if there is no limit
        began = datetime.fromisoformat(job.findtext("JAT_start_time", "")).replace(tzinfo=UTC)
        limit_s = min(filter(None, map(gridengine_text.seconds, limits)))
        return began.timestamp() + limit_s - time.time()
    return None


def kill_wait_s() -> float | None:
    """Its notice is SIGUSR2, unless the site has chosen SIGTERM."""
    config = _config()
    notify = config.get("notify", "")
    return int(notify) if "TERM" in config.get("notify_kill", "") and notify.isdecimal() else None
