"""Metrics for Prometheus, as a collector of prometheus-client.

A runtime's loop only adds to plain numbers, with no lock, and a scrape copies them from any thread. Gauges
are read on that loop, since another thread could see an actor half changed.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from itertools import accumulate
from typing import TYPE_CHECKING, final

import trio

from ..extras import require_extra
from ..protocol.errors import ConfigError
from .catalogue import COUNTED, TIMED, Family
from .metrics import Metrics, Statistics

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry, Metric

# Seconds, from the quickest turn up to the default `turn_timeout`.
_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0, 900.0, 3600.0)
_BOUNDS = (*map(str, _BUCKETS), "+Inf")
# A scrape does without the gauges of a loop that is blocked for longer.
_GAUGE_TIMEOUT = 1
_GAUGES = (
    ("turns", "Turns that run or wait for their context."),
    ("mailbox_depth", "Messages that wait in mailboxes."),
    ("connections", "Open connections."),
)


@final
class _Meter:
    """The numbers of one agent. Known counters start at zero, so that `rate` sees their first step."""

    def __init__(self) -> None:
        known = ((name, value) for name, family in COUNTED.items() for value in family.values)
        self.counts = defaultdict(int, dict.fromkeys(known, 0))
        # How many fell in each bucket, and then their sum.
        self.timings: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0.0] * (len(_BOUNDS) + 1))
        self.runtimes: dict[Callable[[], Statistics], trio.lowlevel.TrioToken] = {}

    def count(self, name: str, label: str) -> None:
        self.counts[name, label] += 1

    def observe(self, name: str, label: str, seconds: float) -> None:
        timing = self.timings[name, label]
        timing[bisect_left(_BUCKETS, seconds)] += 1
        timing[-1] += seconds


@final
class PrometheusMetrics:
    """Give it to `open_runtime(metrics=...)`. One serves any number of runtimes, each under its agent's name.

    It joins `registry`, by default prometheus-client's global one.
    """

    def __init__(self, registry: "CollectorRegistry | None" = None) -> None:
        require_extra("prometheus", "PrometheusMetrics")
        from prometheus_client import REGISTRY

        self._meters: dict[str, _Meter] = defaultdict(_Meter)
        self.registry = REGISTRY if registry is None else registry
        try:
            self.registry.register(self)
        except ValueError:
            raise ConfigError(
                "This registry has a PrometheusMetrics already. Give that one to every runtime."
            ) from None

    def count(self, name: str, label: str) -> None:
        self._meters[""].count(name, label)

    def observe(self, name: str, label: str, seconds: float) -> None:
        self._meters[""].observe(name, label, seconds)

    @contextmanager
    def watch(self, agent_name: str, statistics: Callable[[], Statistics]) -> Iterator[Metrics]:
        meter = self._meters[agent_name]
        meter.runtimes[statistics] = trio.lowlevel.current_trio_token()
        try:
            yield meter
        finally:
            del meter.runtimes[statistics]

    def page(self) -> bytes:
        """The whole registry in Prometheus's text format, for `serve(metrics_page=metrics.page)`."""
        from prometheus_client import generate_latest

        return generate_latest(self.registry)

    def describe(self) -> "list[Metric]":
        return self.collect()

    def collect(self) -> "list[Metric]":
        from prometheus_client import Metric

        metrics: dict[str, Metric] = {}

        def family(name: str, text: str, kind: str) -> Metric:
            if name not in metrics:
                metrics[name] = Metric(f"a2a_{name}", text, kind)
            return metrics[name]

        actors = family("actors", "Live actors.", "gauge")
        for agent, meter in list(self._meters.items()):
            own = {"agent": agent}
            for (name, value), total in meter.counts.copy().items():
                about = COUNTED.get(name) or Family(name, "label", ())
                counter = family(name, about.help, "counter")
                counter.add_sample(f"{counter.name}_total", {**own, about.label: value}, total)
            for (name, value), timing in meter.timings.copy().items():
                about = TIMED.get(name) or Family(name, "label", ())
                histogram = family(f"{name}_seconds", about.help, "histogram")
                _add_timing(histogram, {**own, about.label: value}, timing.copy())
            if readings := _read_statistics(meter.runtimes.copy()):
                live: Counter[str] = Counter()
                for reading in readings:
                    live.update(reading.actors)
                for kind, total in live.items():
                    actors.add_sample(actors.name, {**own, "kind": kind}, total)
                for name, text in _GAUGES:
                    gauge = family(name, text, "gauge")
                    gauge.add_sample(gauge.name, own, sum(getattr(each, name) for each in readings))
        return list(metrics.values())


def _add_timing(histogram: "Metric", labels: dict[str, str], timing: list[float]) -> None:
    *counts, seconds = timing
    for bound, total in zip(_BOUNDS, accumulate(counts), strict=True):
        histogram.add_sample(f"{histogram.name}_bucket", {**labels, "le": bound}, total)
    histogram.add_sample(f"{histogram.name}_count", labels, sum(counts))
    histogram.add_sample(f"{histogram.name}_sum", labels, seconds)


def _read_statistics(
    runtimes: Mapping[Callable[[], Statistics], trio.lowlevel.TrioToken],
) -> list[Statistics]:
    here = trio.lowlevel.current_trio_token() if trio.lowlevel.in_trio_run() else None
    readings = []
    for statistics, loop in runtimes.items():
        if loop is here:
            readings.append(statistics())
            continue
        reading: Future[Statistics] = Future()
        with suppress(TimeoutError, trio.RunFinishedError):
            loop.run_sync_soon(_read_into, reading, statistics)
            readings.append(reading.result(_GAUGE_TIMEOUT))
    return readings


def _read_into(reading: Future[Statistics], statistics: Callable[[], Statistics]) -> None:
    try:
        reading.set_result(statistics())
    except Exception as error:  # which would otherwise end the loop
        reading.set_exception(error)
