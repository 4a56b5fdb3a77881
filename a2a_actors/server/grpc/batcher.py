"""Lets calls that queue up on the asyncio loop cross to trio together.

grpc.aio takes in one call every few rounds of its loop. If each crossed by itself, the two threads would
trade the GIL many times for each call, which doubles its cost. No timer is involved: a batch leaves as soon
as the loop has run a few rounds without a new call.
"""

import asyncio
from typing import final

_QUIET_ROUNDS = 16
_LARGEST_BATCH = 32


@final
class CallBatcher:
    def __init__(self) -> None:
        self._rounds_left = 0
        self._waiting: list[asyncio.Future[None]] = []

    async def join(self) -> None:
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._count_round, loop)
        self._rounds_left = _QUIET_ROUNDS
        self._waiting.append(released := loop.create_future())
        await released

    def _count_round(self, loop: asyncio.AbstractEventLoop) -> None:
        self._rounds_left -= 1
        if self._rounds_left > 0 and len(self._waiting) < _LARGEST_BATCH:
            loop.call_soon(self._count_round, loop)
            return
        waiting, self._waiting = self._waiting, []
        for released in waiting:
            if not released.done():
                released.set_result(None)
