"""The caps on webhook calls under way, overall and for each host. Waiters are served in arrival order."""

from collections import Counter, deque
from typing import TypeAlias

from ...limits import HandlerLimits
from ..actor import Promise

_Key: TypeAlias = tuple[str, bool]  # a host, or "" for all of them; and whether only failing webhooks count


class PushSlots:
    """Webhooks that are already failing get half of each cap, so that they cannot crowd out the healthy."""

    def __init__(self, limits: HandlerLimits) -> None:
        self._limits = limits
        self._taken: Counter[_Key] = Counter()
        self._waiting: dict[_Key, deque[Promise[None]]] = {}

    async def acquire(self, host: str, *, is_failing: bool, held: list[_Key]) -> None:
        """Adds to `held` as it goes. Pass that to `release` in the end, also after a cancellation."""
        for key in ((host, True), ("", True), (host, False), ("", False))[0 if is_failing else 2 :]:
            cap = self._limits.max_push_connections_per_host if key[0] else self._limits.max_push_connections
            if self._taken[key] < (max(cap // 2, 1) if key[1] else cap):
                self._taken[key] += 1
            else:
                slot: Promise[None] = Promise()
                self._waiting.setdefault(key, deque()).append(slot)
                await slot.wait()
            held.append(key)

    def release(self, held: list[_Key]) -> None:
        for key in reversed(held):
            if not self._hand_over(key):
                self._taken[key] -= 1
                if not self._taken[key]:
                    del self._taken[key]

    def _hand_over(self, key: _Key) -> bool:
        waiting = self._waiting.get(key)
        while waiting:
            slot = waiting.popleft()
            if not slot.abandoned:
                slot.give(None)
                return True
        self._waiting.pop(key, None)
        return False
