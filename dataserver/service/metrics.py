"""A daemon's status in Prometheus's text format. It names no path and no record."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from dataserver_client.common.text import printable

_COUNTS = ("batches", "records", "bad", "wait")  # the other totals are stages


class _StatusCollector(Collector):
    def __init__(self, status: Mapping[str, Any]) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status
        totals, workers, memory = Counter(status["totals"]), status["workers"], status["memory"]
        datasets, caches, stages = status["datasets"], status["caches"], status["stages"]
        yield _metric(
            "start_time_seconds", "When the daemon started", time.time() - status["uptime_s"]
        )
        yield _metric("batches_total", "Batches made", totals["batches"])
        yield _metric("records_total", "Records served", totals["records"])
        yield _metric("bad_records_total", "Records that could not be made", totals["bad"])
        yield _metric("trainer_wait_seconds_total", "Time that trainers waited", totals["wait"])
        yield _metric("workers", "Worker processes", len(workers["pids"]))
        yield _metric("workers_limit", "Limit on worker processes", workers["limit"])
        yield _metric(
            "workers_replaced_total", "Workers that died and were replaced", workers["replaced"]
        )
        yield _metric(
            "memory_budget_bytes", "Memory budget for batches and caches", memory["budget"]
        )
        used = {use: size for use, size in memory.items() if use != "budget"}
        yield _labelled("memory_bytes", "Memory in use", "use", used)
        busy_s = {stage: seconds for stage, seconds in totals.items() if stage not in _COUNTS}
        yield _labelled(
            "stage_busy_seconds_total", "Time that each stage was busy", "stage", busy_s
        )
        active = status["idle_s"] < 5
        slowest = {stage: active and stage == status["bottleneck"] for stage in stages}
        yield _labelled("bottleneck", "1 for the stage that trainers wait for", "stage", slowest)
        ready = {name: row["state"] == "ready" for name, row in datasets.items()}
        yield _labelled("dataset_ready", "1 if the dataset can be served", "dataset", ready)
        lengths = {name: row["records"] for name, row in datasets.items() if "records" in row}
        yield _labelled("dataset_records", "Records in the dataset", "dataset", lengths)
        clients = Counter(dict.fromkeys(datasets, 0))
        clients.update(row["dataset"] for row in status["clients"] if row["dataset"] in datasets)
        yield _labelled("clients", "Open loaders", "dataset", clients)
        sizes = {name: row["bytes"] for name, row in caches.items()}
        yield _labelled("cache_bytes", "Size of the cache", "cache", sizes)
        hits = {name: row["hits"] for name, row in caches.items()}
        yield _labelled("cache_hits_total", "Lookups that the cache answered", "cache", hits)
        read = sum(source["bytes_read"] for source in status["sources"])
        yield _metric("read_bytes_total", "Bytes read from the open datasets", read)


def _metric(name: str, meaning: str, value: float) -> Metric:
    return _labelled(name, meaning, None, {"": value})


def _labelled(name: str, meaning: str, label: str | None, values: Mapping[str, float]) -> Metric:
    kind = "counter" if name.endswith("_total") else "gauge"
    metric = Metric(f"dataserver_{name.removesuffix('_total')}", meaning, kind)
    for key, value in values.items():
        metric.add_sample(f"dataserver_{name}", {label: printable(key)} if label else {}, value)
    return metric


def exposition(status: Mapping[str, Any]) -> bytes:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_StatusCollector(status))
    return generate_latest(registry)
