"""The rule of fair shares, and the order in which waiters are served."""

import random

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from a2a_actors.portal.shares import Claim, Shares


def take_all(shares, holder):
    while shares.take_nowait(holder, 1):
        pass
    return shares.held_by(holder)


@pytest.mark.parametrize(
    ("capacity", "taken"), [(10_000, [9412, 554, 32, 2, 0]), (256, [241, 15, 0]), (16, [15, 1]), (8, [8, 0])]
)
def test_each_holder_leaves_room_for_the_next(capacity, taken):
    shares = Shares(capacity)
    assert [take_all(shares, str(holder)) for holder in range(len(taken))] == taken


def test_nothing_is_too_large_and_an_overdraft_costs_only_its_holder():
    shares = Shares(1000)
    assert shares.take_nowait("greedy", 5000)
    assert shares.is_overdrawn("greedy")
    assert not shares.take_nowait("greedy", 1)
    assert take_all(shares, "other") > 50


def test_a_claim_that_does_not_fit_holds_nothing():
    shares = Shares(100)
    first, second = Claim(shares, "a"), Claim(shares, "a")
    assert first.try_set(60)
    assert second.try_set(10)
    assert not second.try_set(40)
    assert shares.total == 60
    assert second.try_set(40, "b")
    assert (shares.held_by("a"), shares.held_by("b")) == (60, 40)


async def test_waiting_holders_take_turns(nursery, autojump_clock):
    shares, served = Shares(1), []

    async def use(holder):
        await shares.take(holder, 1)
        served.append(holder)
        await trio.sleep(1)
        shares.add(holder, -1)

    for holder in "aaaabb":
        nursery.start_soon(use, holder)
        await wait_all_tasks_blocked()
    await trio.sleep(10)
    assert "".join(served) == "aababa"


async def test_cancels_lose_no_room_and_strand_no_waiter(autojump_clock):
    chance, shares = random.Random(1), Shares(100)

    async def use():
        claim = Claim(shares, chance.choice("abc"))
        with trio.move_on_after(chance.choice((0, 1, 5, 10_000))):
            await claim.wait_for(chance.randrange(1, 120))
            await trio.sleep(1)
        claim.set(0)

    async with trio.open_nursery() as nursery:
        for _ in range(500):
            nursery.start_soon(use)
    assert trio.current_time() < 1000
    assert (shares.total, take_all(shares, "a")) == (0, 95)
