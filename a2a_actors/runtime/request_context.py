"""What a binding knows about a request beside its parameters."""

from msgspec import Struct

from ..observability.tracing import TraceContext


class RequestContext(Struct, frozen=True):
    caller: str = ""  # empty if anonymous
    extensions: tuple[str, ...] = ()
    idempotency_key: str = ""
    last_event_id: str = ""
    version: str = "1.0"
    tenant: str | None = None  # unless None, the only one that the caller may use
    is_stranger: bool = False  # anonymous, and sharing its scope with anonymous callers whom it does not know
    trace: TraceContext = ()  # as the caller gave it, unchecked
