import time
from contextlib import AsyncExitStack, asynccontextmanager

import trio

from a2a_actors.limits import HandlerLimits
from a2a_actors.stores.urls import open_store


class Webhooks:
    """A push sender that keeps its requests."""

    def __init__(self, status=200):
        self.status = status
        self.requests = []

    async def send(self, request):
        self.requests.append(request)
        return self.status


def opened(url, retention=None, store_timeout=30):
    return open_store(url, HandlerLimits(store_timeout=store_timeout), retention)


@asynccontextmanager
async def replicas(url, count, **options):
    async with AsyncExitStack() as stack:
        yield [await stack.enter_async_context(opened(url, **options)) for _ in range(count)]


async def together(work, items):
    async with trio.open_nursery() as nursery:
        for item in items:
            nursery.start_soon(work, item)


async def eventually(check):
    with trio.fail_after(30):
        while not await check():
            await trio.sleep(0.02)


def microseconds_ago(seconds):
    return int((time.time() - seconds) * 1e6)
