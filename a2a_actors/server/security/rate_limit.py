"""A rate limit for each caller. It keeps one number a caller, and none for one who has been quiet."""

from collections.abc import Hashable
from math import ceil, inf

from ...protocol.errors import ConfigError, RateLimited

_FEW_CALLERS = 1024


class RateLimit:
    """`rate` calls a second, and `burst` at once after a pause."""

    def __init__(self, rate: float, burst: int | None) -> None:
        if not 0 < rate < inf or (burst is not None and burst < 1):
            raise ConfigError("rate_limit must be above 0, and rate_burst 1 or more.")
        self._rate = rate
        self._interval = 1 / rate
        self._allowance = ((burst or ceil(rate)) - 1) / rate + self._interval / 1000  # a margin for rounding
        self._paid_off_at: dict[Hashable, float] = {}
        self._sweep_at = _FEW_CALLERS

    def spend(self, caller: Hashable, now: float) -> None:
        due = max(self._paid_off_at.get(caller, now), now)
        if due - now > self._allowance:
            error = RateLimited(f"This caller is past the limit rate_limit={self._rate:g} calls a second.")
            error.retry_after = due - now - self._allowance
            error.metadata["retryAfter"] = f"{error.retry_after:.3f}"  # for bindings without headers
            raise error
        self._paid_off_at[caller] = due + self._interval
        if len(self._paid_off_at) > self._sweep_at:
            self._paid_off_at = {key: time for key, time in self._paid_off_at.items() if time > now}
            self._sweep_at = 2 * len(self._paid_off_at) + _FEW_CALLERS
