"""Bounds the time and the memory of gRPC requests that are still arriving. It runs on their asyncio loop.

gRPC hands over only whole messages and does not tell how much of one has come. So a request that is slow to
arrive is taken to be as large as a request may be. Most arrive at once, and never need a timer.
"""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar, final

from ...portal import Portal
from ...protocol.errors import LimitExceeded
from ..load import Load, no_room

T = TypeVar("T")

# A read is slow after two sweeps. Counting sweeps and not time keeps a stalled loop from making all slow.
_SWEEP_INTERVAL = 0.5


@final
class UploadLimiter:
    def __init__(self, portal: Portal, load: Load) -> None:
        self._portal, self._supervisor, self._limits = portal, load.supervisor, load.limits
        self._most_slow = max(self._limits.max_total_upload_size // self._limits.max_request_size, 1)
        self._fresh: set[asyncio.Timeout] = set()
        self._swept_once: set[asyncio.Timeout] = set()
        self._slow: set[asyncio.Timeout] = set()
        self._is_sweep_due = False

    async def bounded(self, read: Awaitable[T]) -> T:
        """Raises A2AError."""
        self._fresh.add(reading := asyncio.timeout(None))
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
            raise no_room(self._limits.max_total_upload_size) from None
        finally:
            self._fresh.discard(reading)
            self._swept_once.discard(reading)
            self._slow.discard(reading)

    def _sweep_later(self) -> None:
        self._is_sweep_due = True
        asyncio.get_running_loop().call_later(_SWEEP_INTERVAL, self._sweep)

    def _sweep(self) -> None:
        now = asyncio.get_running_loop().time()
        for reading in self._swept_once:
            if len(self._slow) < self._most_slow:
                self._slow.add(reading)
                reading.reschedule(now - _SWEEP_INTERVAL + self._limits.read_timeout)
            else:
                reading.reschedule(now)
        self._swept_once, self._fresh, self._is_sweep_due = self._fresh, set(), False
        if self._swept_once:
            self._sweep_later()
