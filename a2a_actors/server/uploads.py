"""Bounds the memory of requests that are still arriving, over all connections.

Only bytes that have come are counted, so a declared length holds no room. A refusal frees what its upload
held, which lets others finish. A small request is never refused.
"""

from ..actors.supervisor import Supervisor
from ..protocol.errors import Unavailable

_SMALL = 64 * 1024


class Upload:
    """One connection's share. Call `hold(0)` in the end."""

    __slots__ = ("_held", "_supervisor")

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._held = 0

    def hold(self, size: int) -> None:
        """So much of a request has come. Raises Unavailable, and then holds nothing, if there is no room."""
        size = size if size > _SMALL else 0
        if size == self._held:
            return
        supervisor = self._supervisor
        others, most = supervisor.uploading - self._held, supervisor.limits.max_total_upload_size
        self._held = 0 if others and others + size > most else size
        supervisor.uploading = others + self._held
        if self._held != size:
            supervisor.count("errors", "max_total_upload_size")
            raise no_room(most)


def no_room(max_total_upload_size: int) -> Unavailable:
    return Unavailable(f"The server is at its limit max_total_upload_size={max_total_upload_size}.")
