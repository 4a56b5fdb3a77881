"""The memory store's tasks in the order of listing, so that a page costs no more than its length."""

import heapq
from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import islice
from typing import TypeAlias

Position: TypeAlias = tuple[int, str]  # (updated, task id)


def place(positions: list[Position], position: Position) -> None:
    if not positions or positions[-1] < position:
        positions.append(position)
    else:
        insort(positions, position)


def remove(positions: list[Position], position: Position) -> None:
    # Mostly it is the oldest, being evicted, or the newest, being updated.
    if positions[-1] is position:
        positions.pop()
    else:
        del positions[0 if positions[0] is position else bisect_left(positions, position)]


def newest(
    lists: list[list[Position]], since: int | None, before: Position | None, limit: int
) -> tuple[list[Position], int]:
    """One page out of several sorted lists, and how many positions are recent enough in all."""
    runs: list[Iterator[Position]] = []
    total = 0
    for positions in lists:
        low = 0 if since is None else bisect_left(positions, (since, ""))
        high = len(positions) if before is None else bisect_left(positions, before)
        total += len(positions) - low
        runs.append(map(positions.__getitem__, range(high - 1, low - 1, -1)))
    return list(islice(heapq.merge(*runs, reverse=True), limit)), total
