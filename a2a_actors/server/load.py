"""What a site has open, counted over all of its listeners and bindings. The counts change only on trio."""

import sys

from ..actors.in_flight import SMALL, no_room
from ..actors.supervisor import Supervisor, logger
from ..portal.shares import Claim, Shares
from ..protocol.errors import InternalError, RequestTooLarge, Unavailable
from ..protocol.files import PATH as FILES_PATH
from .overload import LoadShedder

# How many connections or calls past `max_connections` may be open just to be told that the server is full.
MAX_REFUSALS = 256

_SMALL_REQUEST = 64 * 1024
# Descriptors that connections leave to refusals, the store, webhooks and behaviours: a quarter, up to this.
_MOST_SPARE_DESCRIPTORS = 1024


class Load:
    """`supervisor` is that of the runtime that owns the site's connections and sets their limits."""

    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor, self.limits = supervisor, supervisor.limits
        self.shedder = LoadShedder(supervisor)
        self.connections = 0  # with those that are only being refused
        self.requests_in_flight = 0  # read, and not yet answered in full
        self.slots = Shares(self.limits.max_connections)
        self.max_refusals = MAX_REFUSALS
        self.uploads = Shares(self.limits.max_total_upload_size)  # large requests that are still arriving
        self._has_warned = False

    def fit_descriptors(self) -> None:
        """For a site that owns its sockets, before it accepts any."""
        if sys.platform != "win32":
            import resource

            most = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            if most != resource.RLIM_INFINITY:
                spare = min(most // 4, _MOST_SPARE_DESCRIPTORS)
                self.slots = Shares(min(self.limits.max_connections, most - spare))
                self.max_refusals = min(MAX_REFUSALS, spare // 4)

    def full(self) -> Unavailable:
        """The error for a connection that got no slot."""
        if self.slots.capacity < self.limits.max_connections:
            return self.out_of_descriptors()
        return no_room("max_connections", self.limits.max_connections)

    def out_of_descriptors(self) -> Unavailable:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Connections are being refused for want of file descriptors. "
                "Raise the process's limit, with `ulimit -n` or systemd's LimitNOFILE."
            )
        return Unavailable("The server has no file descriptor to spare for this connection.")

    def report_crash(self, error: Exception) -> InternalError:
        """Log a fault in handling a request, and return what its caller may be told."""
        self.supervisor.report_crash("route", error)
        return InternalError("The server failed.")


class Upload:
    """What one connection holds of `max_total_upload_size` and of the bytes in flight.

    Call `hold(0)` in the end. Only bytes that have arrived are counted, so declaring a large length reserves
    nothing. A refusal frees what its upload held, which lets the others finish.
    """

    __slots__ = ("_claims", "_load", "holder")

    def __init__(self, load: Load, holder: str) -> None:
        self._load = load
        self.holder = holder
        self._claims: tuple[Claim, Claim] | None = None

    def hold(self, size: int) -> None:
        """Record that `size` bytes have arrived. Raises Unavailable if there is no room for them."""
        if size <= SMALL:
            if self._claims is not None:
                for claim in self._claims:
                    claim.set(0)
                self._claims = None
            return
        load, budget = self._load, self._load.supervisor.bytes_in_flight
        self._claims = self._claims or (Claim(load.uploads, self.holder), Claim(budget.incoming, self.holder))
        upload, in_flight = self._claims
        if size > _SMALL_REQUEST and not upload.try_set(size, self.holder):
            load.supervisor.count("errors", "max_total_upload_size")
            refusal = no_room("max_total_upload_size", load.limits.max_total_upload_size)
        elif not in_flight.try_set(size, self.holder):
            refusal = budget.refusal()
        else:
            return
        self.hold(0)
        raise refusal


def check_body_size(size: int, max_request_size: int) -> None:
    if size > max_request_size:
        error = RequestTooLarge.of("The request's body", "max_request_size", max_request_size)
        error.args = (f"{error} POST a large file to {FILES_PATH} first, and send the part you get.",)
        raise error
