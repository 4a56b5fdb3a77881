"""Lets calls that queue up on an asyncio loop cross to trio together.

grpc.aio takes in one call every few rounds of its loop. If each crossed by itself, the two threads would
trade the interpreter many times for each call, which doubles its cost. No clock is waited for: a convoy
leaves as soon as the loop has run a few rounds without a new call.
"""

import asyncio
from typing import final

_QUIET_ROUNDS = 16
_LONGEST = 32


@final
class Convoy:
    """Each call runs in a `with` block of it."""

    def __init__(self) -> None:
        self._under_way = 0
        self._rounds_left = 0
        self._waiting: list[asyncio.Future[None]] = []

    def __enter__(self) -> None:
        self._under_way += 1

    def __exit__(self, *_: object) -> None:
        self._under_way -= 1

    async def join(self) -> None:
        if self._under_way > 1:
            loop = asyncio.get_running_loop()
            if not self._waiting:
                loop.call_soon(self._count_round, loop)
            self._rounds_left = _QUIET_ROUNDS
            self._waiting.append(departure := loop.create_future())
            await departure

    def _count_round(self, loop: asyncio.AbstractEventLoop) -> None:
        self._rounds_left -= 1
        if self._rounds_left > 0 and len(self._waiting) < _LONGEST:
            loop.call_soon(self._count_round, loop)
            return
        waiting, self._waiting = self._waiting, []
        for departure in waiting:
            if not departure.done():
                departure.set_result(None)
