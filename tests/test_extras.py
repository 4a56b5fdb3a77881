"""A missing optional library is named, with a command that installs it from the checkout."""

import sys

import pytest

from a2a_actors import (
    ConfigError,
    JwtAuthenticator,
    PrometheusMetrics,
    agent_from_executor,
    agent_from_langgraph,
    agent_from_pydantic_ai,
)
from a2a_actors.client.transports.registry import TRANSPORTS
from a2a_actors.observability.tracing import tracer_for


@pytest.mark.parametrize(
    ("module", "extra", "use"),
    [
        ("grpc", "grpc", TRANSPORTS["grpc"].load),
        ("uvloop", "grpc", TRANSPORTS["grpc"].load),
        ("jwt", "jwt", lambda: JwtAuthenticator("https://127.0.0.1/keys", issuer="i", audience="a")),
        ("opentelemetry", "otel", lambda: tracer_for(True)),
        ("prometheus_client", "prometheus", PrometheusMetrics),
        ("langgraph", "langgraph", lambda: agent_from_langgraph(object())),
        ("pydantic_ai", "pydantic-ai", lambda: agent_from_pydantic_ai(object())),
        ("a2a", "sdk", lambda: agent_from_executor(object())),
    ],
)
def test_a_missing_extra_is_named(monkeypatch, module, extra, use):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ConfigError) as raised:
        use()
    assert str(raised.value).endswith(f'needs the {extra} extra. In the checkout: pip install ".[{extra}]"')
