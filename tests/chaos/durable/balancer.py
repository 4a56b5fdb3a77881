"""One loopback address for a fleet. Each connection goes to any replica that is up, or is closed."""

import random
from contextlib import suppress
from urllib.parse import urlsplit

import trio


async def balance(replicas, caller):
    with suppress(OSError):
        if urls := [url for replica in replicas if (url := replica.url)]:
            server = await trio.open_tcp_stream("127.0.0.1", urlsplit(random.choice(urls)).port)
            async with server, trio.open_nursery() as nursery:
                nursery.start_soon(_copy, caller, server, nursery)
                nursery.start_soon(_copy, server, caller, nursery)


async def _copy(source, sink, nursery):
    with suppress(trio.BrokenResourceError):
        async for data in source:
            await sink.send_all(data)
    nursery.cancel_scope.cancel()
