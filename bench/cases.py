"""What is measured, and against whom."""

from typing import NamedTuple

from peers import PPE, RELEASED


class Case(NamedTuple):
    title: str
    work: str  # a file here, and a function in it
    figure: str  # of those that it prints
    unit: str
    ours: str
    peers: list[str]

    @property
    def more_is_better(self):
        return self.unit in ("/s", "%")


def _busy(ms, kind):
    title = f"Slots busy, {ms} ms jobs, {kind}"
    return Case(title, "pools.busy", f"{ms} {kind}", "%", "sexton", [PPE])


def _cost(part, title):
    others = ["journalled", "one at a time", *[PPE] * (part != "between")]
    return Case(f"CPU per call: {title}", "pools.cost", part, "µs", "sexton", others)


def _nodes(what, work, many, few):
    return [
        Case(f"{what}: controller CPU per job", work, "cpu", "µs", many, [few]),
        Case(f"{what}: controller memory per node", work, "memory", "KiB", many, [few]),
        Case(f"{what}: cancelling everything", work, "cancel", "s", many, [few]),
        Case(f"{what}: all back after a restart", work, "reconnect", "s", many, [few]),
    ]


_CALLS = [PPE, "pebble", "Ray", "loky", "Dask"]
_MILLION, _QUEUE = "1,000,000", "services.long_queue"
_LARGE_CHAIN = "pipelines.large_chain"

# fmt: off
GROUPS = {
    "pools": [
        Case("No-op calls, each by submit", "pools.calls", "rate", "/s", "sexton", _CALLS),
        Case("The same, journalled", "pools.calls", "rate", "/s", "journalled", [PPE]),
        Case("The same: journal for each call", "pools.stored", "size", "B", "journalled", []),
        Case("map of tiny items", "pools.mapped", "rate", "/s", "sexton", ["joblib", PPE]),
        Case("The same, journalled", "pools.mapped", "rate", "/s", "journalled", ["joblib"]),
        Case('The same, with chunksize="auto"', "pools.chunked", "rate", "/s", "sexton",
             ["multiprocessing"]),
        Case("map of a task of 3 ms", "pools.real_task", "rate", "/s", "sexton",
             ["joblib", "multiprocessing", PPE]),
        Case("Submitting 20,000 calls, each after the last", "pools.chain", "rate", "/s", "chained",
             ["plain"]),
        Case("One call at a time", "pools.calls", "latency", "ms", "sexton", [PPE, "pebble"]),
        Case("/bin/true, start included", "pools.commands", "rate", "/s", "sexton",
             ["xargs", "GNU parallel"]),
        Case("A 100 MB array there and back", "pools.array", "time", "s", "sexton", ["Ray", PPE]),
        Case("Import, start, first result, shutdown", "pools.start", "time", "s", "sexton",
             ["loky", PPE]),
        Case("Idle memory, all processes", "pools.start", "memory", "MiB", "sexton", ["loky", PPE]),
        Case("From kill() to a job and its child dead", "pools.kill", "time", "ms", "sexton",
             ["Ray"]),
        Case("A fresh worker for each call, with numpy", "pools.fresh", "rate", "/s", "sexton",
             [PPE]),
        Case("sexton list", "services.listing", "time", "ms", "sexton", ["python -c pass"]),
        Case("CPU of an idle service", "services.listing", "idle", "% of a core", "sexton", []),
        _busy(1, "even"), _busy(1, "heavy"),
        _busy(10, "even"), _busy(10, "heavy"),
    ],
    "namespaces": [
        Case("No-op calls, each by submit", "pools.calls", "rate", "/s", "namespace", ["sexton"]),
        Case("One call at a time", "pools.calls", "latency", "ms", "namespace", ["sexton"]),
        Case("A fresh worker for each call, with numpy", "pools.fresh", "rate", "/s", "namespace",
             ["sexton"]),
    ],
    "release": [
        Case("No-op calls, each by submit", "pools.calls", "rate", "/s", "sexton", [RELEASED]),
        Case("map of tiny items", "pools.mapped", "rate", "/s", "sexton", [RELEASED]),
        Case("One call at a time", "pools.calls", "latency", "ms", "sexton", [RELEASED]),
        Case("Import, start, first result, shutdown", "pools.start", "time", "s", "sexton",
             [RELEASED]),
        Case("Idle memory, all processes", "pools.start", "memory", "MiB", "sexton", [RELEASED]),
        Case("Ends one by one, 2,000 a second: controller CPU per job", "nodes.ends", "cpu", "µs",
             "sexton", [RELEASED]),
        Case("Ends one by one, as many as it can take", "nodes.ends", "rate", "/s", "sexton",
             [RELEASED]),
    ],
    "groups": [
        Case("submit --range", "groups.queued", "submit", "ms", _MILLION, ["1"]),
        Case("The same: growth of the controller", "groups.queued", "growth", "MiB", _MILLION, []),
        Case("A group's counts", "groups.ended", "counts", "µs", _MILLION, ["1,000"]),
        Case("list --csv: peak of the client", "groups.ended", "client", "MiB", _MILLION,
             ["1,000"]),
        Case("The same: growth of the controller", "groups.ended", "growth", "MiB", _MILLION, []),
    ],
    "pages": [
        Case("A group's table: its first rows", "pages.table", "first", "ms", _MILLION, ["10,000"]),
        Case("The same: all of it read", "pages.table", "whole", "s", _MILLION, ["10,000"]),
        Case("The same: a search", "pages.table", "search", "ms", _MILLION, ["10,000"]),
        Case("The same: a sort", "pages.table", "sort", "ms", _MILLION, ["10,000"]),
        Case("A call during the reading", "pages.table", "call", "ms", _MILLION, ["10,000"]),
        Case("The same: the slowest", "pages.table", "slowest", "ms", _MILLION, ["10,000"]),
        Case("The end of a log", "pages.log", "end", "ms", "100 MB", ["100 kB"]),
    ],
    "pipelines": [
        Case("Actor calls in bulk", "pipelines.actors", "rate", "/s", "sexton", ["Ray"]),
        Case("Actor calls, one at a time", "pipelines.actors", "latency", "ms", "sexton", ["Ray"]),
        Case("A chain of ten on a 100 MB array", _LARGE_CHAIN, "time", "s", "sexton", ["Ray"]),
        Case("The same: growth of the client", _LARGE_CHAIN, "growth", "MiB", "sexton", []),
        Case("The same: values left in the store", _LARGE_CHAIN, "left", "files", "sexton", []),
        Case("A chain of 10,000 small jobs", "pipelines.small_chain", "rate", "/s", "sexton",
             ["Ray"]),
        Case("No-op calls on warm GPU workers", "pipelines.warm_calls", "rate", "/s", "warm",
             ["plain"]),
    ],
    "mpi": [
        Case("200 short MPI jobs on two nodes, start included", "mpi.jobs", "rate", "/s", "sexton",
             ["sbatch"]),
        Case("One such job, from its submit to its result", "mpi.launch", "time", "s", "sexton",
             ["mpirun alone"]),
    ],
    "remote": [
        Case("No-op calls of a remote client on loopback", "services.clients", "rate", "/s",
             "remote", ["local"]),
        Case("The same, one call at a time", "services.clients", "latency", "ms", "remote",
             ["local"]),
        Case("The same: 100 MB there and back", "services.clients", "large", "s", "remote",
             ["local"]),
    ],
    "profile": [
        _cost("client", "the client"), _cost("between", "controller and agent"),
        _cost("workers", "the worker"),
    ],
    "pilots": [
        Case("Short commands on Slurm, start included", "services.on_slurm", "rate", "/s", "sexton",
             ["job array"]),
        Case("No-op calls on Ray", "services.on_ray", "rate", "/s", "sexton", ["Ray"]),
        Case("A shared 50 MB array, 1,000 jobs: pickled", "services.sharing", "pickled", "times",
             "sexton", []),
        Case("The same: sent to each node", "services.sharing", "crossings", "times", "sexton", []),
        Case("A 50 MB global, 1,000 submits: sent to each node", "services.large_global",
             "crossings", "times", "sexton", []),
        Case("The same: time for each submit", "services.large_global", "submit", "ms", "sexton",
             []),
    ],
    "scale": [
        Case("Lazy map: rate at the end", "pools.lazy", "rate", "/s", _MILLION, ["100,000"]),
        Case("Lazy map: growth of any process", "pools.lazy", "growth", "MiB", _MILLION,
             ["100,000"]),
        Case("Queued jobs: controller memory per job", _QUEUE, "memory", "B", _MILLION,
             ["100,000"]),
        Case("Queued jobs: sexton submit", _QUEUE, "submit", "ms", _MILLION, ["none"]),
        Case("Queued jobs: sexton status", _QUEUE, "status", "ms", _MILLION, ["none"]),
        Case("Finished jobs: restart", "services.history", "restart", "s", "100,000", ["100"]),
        Case("Finished jobs: longest wait of a call during an audit", "services.history", "audit",
             "ms", "100,000", ["100"]),
        Case("Finished jobs: the page's requests", "services.views", "load", "ms", "100,000",
             ["100"]),
        Case("Finished jobs: the report", "services.views", "report", "MB", "100,000", []),
        Case("Journalled calls", "services.watched", "rate", "/s", "page open", ["no page"]),
        Case("Placing jobs of 20 shapes, per job", "services.placing", "time", "µs", "100,000",
             ["10,000"]),
        *_nodes("Real agents", "nodes.agents", "200", "20"),
        *_nodes("Stand-ins of 16 slots", "nodes.stand_ins", "10,000", "1,000"),
    ],
}
# fmt: on
