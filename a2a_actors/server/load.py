"""What a site has open, counted over all of its listeners and bindings. The counts change only on trio."""

from ..actors.supervisor import Supervisor
from ..protocol.errors import InternalError, RequestTooLarge, Unavailable
from .overload import LoadShedder

# How many connections or calls past `max_connections` may be open just to be told that the server is full.
MAX_REFUSALS = 256

_SMALL_REQUEST = 64 * 1024


class Load:
    """`supervisor` is that of the runtime that owns the site's connections and sets their limits."""

    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor, self.limits = supervisor, supervisor.limits
        self.shedder = LoadShedder(supervisor)
        self.connections = 0
        self.requests_in_flight = 0  # read, and not yet answered in full
        self.upload_bytes = 0  # of large requests that are still arriving

    def refusal_if_full(self) -> Unavailable | None:
        if self.connections < (most := self.limits.max_connections):
            return None
        return Unavailable(f"The server is at its limit max_connections={most}.")

    def report_crash(self, error: Exception) -> InternalError:
        """Log a fault in handling a request, and return what its caller may be told."""
        self.supervisor.report_crash("route", error)
        return InternalError("The server failed.")


class Upload:
    """One connection's share of `max_total_upload_size`. Call `hold(0)` in the end.

    Only bytes that have arrived are counted, so declaring a large length reserves nothing. A refusal frees
    what its upload held, which lets the others finish. A small request is never refused.
    """

    __slots__ = ("_held", "_load")

    def __init__(self, load: Load) -> None:
        self._load = load
        self._held = 0

    def hold(self, size: int) -> None:
        """Record that `size` bytes have arrived. Raises Unavailable if there is no room for them."""
        size = size if size > _SMALL_REQUEST else 0
        if size == self._held:
            return
        load = self._load
        others, most = load.upload_bytes - self._held, load.limits.max_total_upload_size
        self._held = 0 if others and others + size > most else size
        load.upload_bytes = others + self._held
        if self._held != size:
            load.supervisor.count("errors", "max_total_upload_size")
            raise no_room(most)


def check_body_size(size: int, max_request_size: int) -> None:
    if size > max_request_size:
        raise RequestTooLarge.of("The request's body", "max_request_size", max_request_size)


def no_room(max_total_upload_size: int) -> Unavailable:
    return Unavailable(f"The server is at its limit max_total_upload_size={max_total_upload_size}.")
