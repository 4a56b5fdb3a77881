"""Sets a serving process up for `--metrics` and `--trace`. `stack` undoes each step at exit."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from ...extras import missing_extra, require_extra
from ...observability.prometheus import PrometheusMetrics
from ...protocol.errors import ConfigError

_FOLDER_VARIABLE = "A2A_ACTORS_METRICS_FOLDER"
_ENDPOINT_VARIABLES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


def share_metrics(stack: ExitStack) -> None:
    """In the parent of several workers, make the folder through which they pool their metrics."""
    folder = TemporaryDirectory(prefix="a2a-actors-", ignore_cleanup_errors=True)
    os.environ[_FOLDER_VARIABLE] = stack.enter_context(folder)


def publish_metrics(
    stack: ExitStack, metrics: PrometheusMetrics, port: int | None, worker: int
) -> Callable[[], bytes] | None:
    """Serve them on `port`, or without one return the page for the site to serve."""
    from prometheus_client import CollectorRegistry, start_http_server

    from ...observability.workers import WorkerPages

    registry, page = metrics.registry, metrics.page
    if folder := os.environ.pop(_FOLDER_VARIABLE, ""):
        pages = WorkerPages(registry, Path(folder), worker)
        stack.enter_context(pages.kept_fresh())
        registry, page = CollectorRegistry(), pages.page
        registry.register(pages)
    if port and worker == 0:
        try:
            server, _ = start_http_server(port, "127.0.0.1", registry)
        except OSError as error:
            raise ConfigError(f"Cannot listen on 127.0.0.1:{port}: {error.strerror}.") from None
        stack.callback(server.server_close)
        stack.callback(server.shutdown)
    return None if port else page


def export_spans(stack: ExitStack, service_name: str) -> None:
    """Set a provider up, unless the agent's module or `opentelemetry-instrument` has."""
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
