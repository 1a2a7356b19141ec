"""The service's figures for Prometheus, read afresh for each scrape."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from sexton.model.pilots import PilotState
from sexton.protocol import client as cp
from sexton.store.state_dir import StateError
from sexton.web.source import PageSource

_NODE_STATES = ("up", "draining", "drained", "lost", "left")


def _gauge(name: str, description: str, labels: str, values: Mapping[Any, float]) -> Metric:
    gauge = GaugeMetricFamily(f"sexton_{name}", description, labels=labels.split())
    for key, value in values.items():
        gauge.add_metric(key if isinstance(key, tuple) else [key], value)
    return gauge


class Metrics(Collector):
    def __init__(self, source: PageSource) -> None:
        self._source = source

    def collect(self) -> Iterator[Metric]:
        answers = None
        with suppress(StateError):
            answers = [self._source.ask(q) for q in (cp.Status(), cp.ListNodes(), cp.ListPilots())]
        yield GaugeMetricFamily("sexton_up", "Whether the controller answers.", bool(answers))
        if not answers:
            return
        status, nodes, pilots = answers
        yield _gauge("jobs", "Jobs in each state.", "state", status["jobs"])
        states = dict.fromkeys(_NODE_STATES, 0) | status["nodes"]
        yield _gauge("nodes", "Nodes in each state.", "state", states)
        states = dict.fromkeys(get_args(PilotState), 0) | Counter(each["state"] for each in pilots)
        yield _gauge("pilots", "Pilots in each state.", "state", states)
        present = [node for node in nodes if node["state"] not in ("lost", "left")]
        total = {(node["name"], k): n for node in present for k, n in node["total"].items()}
        free = {(node["name"], k): n for node in present for k, n in node["free"].items()}
        used = {key: round(amount - free.get(key, 0), 4) for key, amount in total.items()}
        yield _gauge("resource_capacity", "What each node offers.", "node resource", total)
        yield _gauge("resource_used", "What is held of it.", "node resource", used)
        held = sum(each["state"] == "housekeeping" for node in nodes for each in node["holders"])
        yield GaugeMetricFamily("sexton_housekeeping", "Grants held for housekeeping.", held)
        is_failing = bool(status["controller"]["trouble"])
        yield GaugeMetricFamily("sexton_trouble", "Whether the journal takes no jobs.", is_failing)
        yield CounterMetricFamily("sexton_events", "Events recorded.", status["last_event"])
