"""Splits a batch of commits that has failed, so that only the commit that is to blame fails.

The failed batch may have landed all the same. Sending a commit again is safe, since the store's fence refuses
it then, but that refusal proves nothing about the first try.
"""

from collections.abc import Sequence
from contextlib import suppress

from ...stores.contract import Commit, Receipt, Store, Verdict
from .overtaking import size_of_commit

# A lone commit that fails is suspected only from this size. A smaller one is taken for an outage.
_SUSPECT_SIZE = 256 * 1024
_CANARIES = 2


async def isolate(
    store: Store, owner: str, commits: Sequence[Commit], lease: float
) -> list[Receipt | bool] | None:
    """For each commit its receipt, or else whether it is to blame. None if the store takes nothing at all."""
    outcomes: list[Receipt | bool] = [False] * len(commits)

    async def try_together(indexes: list[int]) -> bool:
        with suppress(Exception):
            receipts = await store.commit(owner, [commits[index] for index in indexes])
            for index, receipt in zip(indexes, receipts, strict=True):
                outcomes[index] = receipt if receipt.verdict <= Verdict.STARTED else False
            return True
        return False

    async def bisect(indexes: list[int]) -> None:
        if not indexes or await try_together(indexes):
            return
        if len(indexes) == 1:
            outcomes[indexes[0]] = size_of_commit(commits[indexes[0]]) >= _SUSPECT_SIZE
        else:
            await bisect(indexes[: len(indexes) // 2])
            await bisect(indexes[len(indexes) // 2 :])

    # The smallest go first, alone, to tell a store that is down from one that refuses a single commit.
    by_size = sorted(range(len(commits)), key=lambda index: size_of_commit(commits[index]))
    for tried, index in enumerate(by_size[:_CANARIES] if len(commits) > 1 else (), 1):
        if await try_together([index]):
            await bisect(by_size[tried:])
            return outcomes
    if store.shared and size_of_commit(commits[by_size[0]]) >= _SUSPECT_SIZE:
        with suppress(Exception):
            await store.renew(owner, [commits[by_size[0]].task_id], lease)  # the smallest write that there is
            await bisect(by_size)
            return outcomes
    return None
