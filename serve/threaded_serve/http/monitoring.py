"""Prometheus metrics. No label holds anything that a client wrote."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, SummaryMetricFamily
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_PREFIX = "threaded_engine_"
_STATES = ("unloaded", "loading", "ready", "sleeping", "failed")
_GAUGES = ("running", "waiting", "prefix_cache_bytes", "weight_bytes")


class Monitor(Collector):
    def __init__(self) -> None:
        self._engine_metrics: dict[str, Any] = {}
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self.replies = Counter(
            _PREFIX + "http_requests",
            "Replies by route and status.",
            ["route", "status"],
            registry=self._registry,
        )

    def render(self, engine_metrics: dict[str, Any]) -> bytes:
        self._engine_metrics = engine_metrics
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        states = GaugeMetricFamily(_PREFIX + "state", "1 for the engine's state.", labels=["state"])
        for state in _STATES:
            states.add_metric([state], self._engine_metrics.get("state") == state)
        yield states
        for key, value in self._engine_metrics.items():
            words = key.replace("_", " ").capitalize() + "."
            if isinstance(value, int):
                yield (GaugeMetricFamily if key in _GAUGES else CounterMetricFamily)(
                    _PREFIX + key, words, value
                )
            elif isinstance(value, dict):
                name = f"{_PREFIX}{key}_seconds"
                summary = SummaryMetricFamily(name, words, value["count"], value["mean"] * value["count"])
                summary.add_sample(name, {"quantile": "0.5"}, value["p50"])
                summary.add_sample(name, {"quantile": "0.99"}, value["p99"])
                yield summary


class CountReplies:
    def __init__(self, app: ASGIApp, monitor: Monitor, paths: frozenset[str]) -> None:
        self._app, self._monitor, self._paths = app, monitor, paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start":
                route = scope["path"] if scope["path"] in self._paths else "other"
                self._monitor.replies.labels(route, message["status"]).inc()
            await send(message)

        await self._app(scope, receive, counting)
