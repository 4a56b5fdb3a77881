"""The optional libraries. Asking whether they are there imports none of them."""

import sys
from importlib.util import find_spec
from types import MappingProxyType

from .protocol.errors import ConfigError

# The modules that each extra brings, a package before its parts.
_MODULES = MappingProxyType(
    {
        "grpc": ("grpc", "google", "google.protobuf", *(() if sys.platform == "win32" else ("uvloop",))),
        "jwt": ("jwt", "cryptography", "rfc8785"),
        "langgraph": ("langgraph", "langgraph.graph"),
        "mcp": ("mcp", "mcp_types"),
        "otel": ("opentelemetry", "opentelemetry.trace"),
        "prometheus": ("prometheus_client",),
        "pydantic-ai": ("pydantic_ai",),
        "reload": ("watchfiles",),
        "sdk": ("a2a",),
    }
)


def require_extra(extra: str, feature: str) -> None:
    if not all(map(find_spec, _MODULES[extra])):
        raise missing_extra(extra, feature)


def missing_extra(extra: str, feature: str) -> ConfigError:
    """The project is not on a package index, where its name could be anyone's."""
    return ConfigError(f'{feature} needs the {extra} extra. In the checkout: pip install ".[{extra}]"')
