"""The limit `max_connections`, which every transport counts against."""

from ..actors.supervisor import Supervisor
from ..protocol.errors import Unavailable

# How many connections or calls past the limit may be open just to be told so.
REFUSALS = 256


def refusal_if_full(supervisor: Supervisor) -> Unavailable | None:
    if supervisor.connections < (most := supervisor.limits.max_connections):
        return None
    return Unavailable(f"The server is at its limit max_connections={most}.")
