"""The options of `a2a-actors serve` for seeing inside: metrics, traces and the inspector."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import click
from click import option

from ...extras import missing_extra, require_extra
from ...observability.prometheus import PrometheusMetrics
from ...protocol.errors import ConfigError
from ...server.console.inspector import INSPECTOR_PATH
from ...server.console.metrics import METRICS_PATH
from ..help import stacked

_FOLDER_VARIABLE = "A2A_ACTORS_METRICS_FOLDER"
_ENDPOINT_VARIABLES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


# They reach the command as keyword arguments, for `Seeing.take`.
seeing_options = stacked(
    option("--metrics", "has_metrics", is_flag=True, help="Serve /metrics for Prometheus."),
    option(
        "--metrics-port",
        type=click.IntRange(1, 65535),
        metavar="PORT",
        help="Serve them on this loopback port instead, without authentication.",
    ),
    option("--trace", "has_traces", is_flag=True, help="Send spans to $OTEL_EXPORTER_OTLP_ENDPOINT."),
    option("--inspect", "has_inspector", is_flag=True, help="Serve /inspect, on loopback only."),
)


class Arguments(NamedTuple):
    of_runtime: dict[str, Any]  # for `open_runtime`
    of_site: dict[str, Any]  # for `serve`


class Seeing(NamedTuple):
    has_metrics: bool
    metrics_port: int | None
    has_traces: bool
    has_inspector: bool

    @classmethod
    def take(cls, values: dict[str, Any]) -> "Seeing":
        """Remove these options from `values`."""
        return cls(*map(values.pop, cls._fields))

    @contextmanager
    def over_workers(self, count: int) -> Iterator[None]:
        """For the parent of `count` workers, while they run."""
        if count > 1 and self.has_inspector:
            raise ConfigError("--inspect shows the actors of one process. Leave out --workers.")
        with ExitStack() as stack:
            if count > 1 and (self.has_metrics or self.metrics_port):
                os.environ[_FOLDER_VARIABLE] = stack.enter_context(
                    TemporaryDirectory(prefix="a2a-actors-", ignore_cleanup_errors=True)
                )
            yield

    @contextmanager
    def opened(self, service_name: str, worker: int = 0) -> Iterator[Arguments]:
        """For a process that serves, once its agents are loaded and logging is set up."""
        arguments = Arguments({}, {"inspect": self.has_inspector})
        with ExitStack() as stack:
            if self.has_metrics or self.metrics_port:
                self._measure(stack, arguments, worker)
            if self.has_traces:
                arguments.of_runtime["tracing"] = True
                _export_spans(stack, service_name)
            yield arguments

    def announcements(self, url: str) -> Iterator[str]:
        if self.has_inspector:
            yield f"Inspect: {url}{INSPECTOR_PATH}"
        if self.has_metrics or self.metrics_port:
            origin = f"http://127.0.0.1:{self.metrics_port}" if self.metrics_port else url
            yield f"Metrics: {origin}{METRICS_PATH}"

    def _measure(self, stack: ExitStack, arguments: Arguments, worker: int) -> None:
        metrics = arguments.of_runtime["metrics"] = PrometheusMetrics()
        from prometheus_client import CollectorRegistry, start_http_server

        from ...observability.workers import WorkerPages

        registry, page = metrics.registry, metrics.page
        if folder := os.environ.pop(_FOLDER_VARIABLE, ""):
            pages = WorkerPages(registry, Path(folder), worker)
            stack.enter_context(pages.kept_fresh())
            registry, page = CollectorRegistry(), pages.page
            registry.register(pages)
        if not self.metrics_port:
            arguments.of_site["metrics_page"] = page
        elif worker == 0:
            try:
                server, _ = start_http_server(self.metrics_port, "127.0.0.1", registry)
            except OSError as error:
                raise ConfigError(
                    f"Cannot listen on 127.0.0.1:{self.metrics_port}: {error.strerror}."
                ) from None
            stack.callback(server.server_close)
            stack.callback(server.shutdown)


def _export_spans(stack: ExitStack, service_name: str) -> None:
    """Unless the agent's module, or `opentelemetry-instrument`, has set a provider up."""
    require_extra("otel", "--trace")
    from opentelemetry import trace

    if not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        return
    if not any(map(os.environ.get, _ENDPOINT_VARIABLES)):
        raise ConfigError(
            f"--trace needs somewhere to send spans. Set {_ENDPOINT_VARIABLES[0]} to a collector's OTLP/HTTP "
            "address, or set a TracerProvider in the agent's module."
        )
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        raise missing_extra("otel", "--trace") from None
    if "service.name" not in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", ""):
        os.environ.setdefault("OTEL_SERVICE_NAME", service_name)
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)
    stack.callback(provider.shutdown)
