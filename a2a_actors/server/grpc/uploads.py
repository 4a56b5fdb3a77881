"""Bounds the time and the memory of gRPC requests that are still arriving. It runs on their asyncio loop.

gRPC hands over only whole messages and does not tell how much of one has come. So a request that is slow to
arrive is taken to be as large as a request may be. Most arrive at once, and never need a timer.
"""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar, final

from ...actors.in_flight import no_room
from ...portal import Portal
from ...portal.shares import Shares
from ...protocol.errors import LimitExceeded
from ..load import Load

T = TypeVar("T")

# A read is slow after two sweeps. Counting sweeps and not time keeps a stalled loop from making all slow.
_SWEEP_INTERVAL = 0.5


@final
class UploadLimiter:
    def __init__(self, portal: Portal, load: Load) -> None:
        self._portal, self._supervisor, self._limits = portal, load.supervisor, load.limits
        self._places = Shares(max(self._limits.max_total_upload_size // self._limits.max_request_size, 1))
        self._fresh: dict[asyncio.Timeout, str] = {}  # with their holders
        self._swept_once: dict[asyncio.Timeout, str] = {}
        self._slow: set[asyncio.Timeout] = set()
        self._is_sweep_due = False

    async def bounded(self, read: Awaitable[T], holder: str) -> T:
        """Raises A2AError."""
        reading = asyncio.timeout(None)
        self._fresh[reading] = holder
        if not self._is_sweep_due:
            self._sweep_later()
        try:
            async with reading:
                return await read
        except TimeoutError:
            if reading in self._slow:
                timeout = self._limits.read_timeout
                raise LimitExceeded.of("The time to send the request", "read_timeout", timeout) from None
            self._portal.post(self._supervisor.count, "errors", "max_total_upload_size")
            raise no_room("max_total_upload_size", self._limits.max_total_upload_size) from None
        finally:
            self._fresh.pop(reading, None)
            self._swept_once.pop(reading, None)
            if reading in self._slow:
                self._slow.remove(reading)
                self._places.add(holder, -1)

    def _sweep_later(self) -> None:
        self._is_sweep_due = True
        asyncio.get_running_loop().call_later(_SWEEP_INTERVAL, self._sweep)

    def _sweep(self) -> None:
        now = asyncio.get_running_loop().time()
        for reading, holder in self._swept_once.items():
            if self._places.take_nowait(holder, 1):
                self._slow.add(reading)
                reading.reschedule(now - _SWEEP_INTERVAL + self._limits.read_timeout)
            else:
                reading.reschedule(now)
        self._swept_once, self._fresh, self._is_sweep_due = self._fresh, {}, False
        if self._swept_once:
            self._sweep_later()
