"""What the runtime and the client know of tracing while it may be off. No OpenTelemetry is imported here."""

from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeAlias

from ..extras import require_extra
from ..protocol.errors import ConfigError

if TYPE_CHECKING:
    from .otel import Tracer

# W3C trace context, as headers. It is stored in this form with queued turns and push configs.
TraceContext: TypeAlias = tuple[tuple[str, str], ...]
# True for the global TracerProvider, or a provider. Its type is Any, as the library may be absent.
Tracing: TypeAlias = bool | Any

# Set in a traced turn, so that the clients which it uses pass its trace on.
TURN_TRACER: ContextVar["Tracer | None"] = ContextVar("turn_tracer", default=None)


def tracer_for(tracing: Tracing, agent: str = "") -> "Tracer | None":
    if not tracing:
        return None
    require_extra("otel", "Tracing")
    if tracing is not True and not hasattr(tracing, "get_tracer"):
        raise ConfigError(f"tracing must be True or a TracerProvider, not {type(tracing).__name__}.")
    from .otel import Tracer

    return Tracer(None if tracing is True else tracing, agent, TURN_TRACER)
