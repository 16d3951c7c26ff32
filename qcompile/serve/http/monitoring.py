"""The figures at `/metrics`. A label's values are the server's own, so that no client can add to them."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from qcompile.serve.request import Load

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.requests = self._counter("requests", "HTTP requests that have ended.", "route", "status")
        self.prompt_tokens = self._counter("prompt_tokens", "Tokens of prompts, cached or not.", "model")
        self.cached_tokens = self._counter("cached_tokens", "Tokens of prompts that were not run again.", "model")
        self.completion_tokens = self._counter("completion_tokens", "Tokens generated.", "model")
        self.first_token = Histogram(
            "qcompile_time_to_first_token_seconds",
            "From the end of a request's body to its first token.",
            ["model"],
            registry=self.registry,
            buckets=_SECONDS,
        )

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"qcompile_{name}", meaning, labels, registry=self.registry)

    def watch(self, load: Callable[[], Load]) -> None:
        """Read the scheduler's state at each scrape."""
        self.registry.register(_LoadCollector(load))


class _LoadCollector(Collector):
    def __init__(self, load: Callable[[], Load]) -> None:
        self._load = load

    def collect(self) -> Iterator[Metric]:
        load = self._load()
        yield GaugeMetricFamily("qcompile_running", "Answers in the batch.", load.running)
        yield GaugeMetricFamily("qcompile_waiting", "Answers in the queue.", load.waiting)
        yield GaugeMetricFamily("qcompile_cache_bytes", "Memory that caches hold.", load.cache_bytes)
        yield GaugeMetricFamily("qcompile_cache_limit_bytes", "Memory that caches may hold.", load.cache_limit)
        yield CounterMetricFamily("qcompile_preemptions", "Answers that gave up their caches.", load.preemptions)
        yield CounterMetricFamily("qcompile_drafted_tokens", "Guessed tokens that were run.", load.drafted_tokens)
        yield CounterMetricFamily("qcompile_accepted_tokens", "Guessed tokens that were right.", load.accepted_tokens)
