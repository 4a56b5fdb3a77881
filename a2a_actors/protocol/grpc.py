"""The names of the gRPC binding (A2A section 10). Importing this loads no library."""

from importlib.util import find_spec

from .errors import ConfigError

BINDING = "GRPC"
SERVICE = "lf.a2a.v1.A2AService"
STATUS_DETAILS = "grpc-status-details-bin"
# gRPC has no place for an event's number. So a stream's metadata has the first, and the others count up.
FIRST_EVENT_ID = "first-event-id"


def check_installed() -> None:
    if not (find_spec("grpc") and find_spec("google") and find_spec("google.protobuf")):
        raise ConfigError("gRPC needs an extra: pip install 'a2a-actors[grpc]'")
