"""Servers on loopback, each as a context manager that gives its URL."""

import asyncio
import socket
from contextlib import asynccontextmanager

import uvicorn

from a2a_actors import HandlerLimits, open_asyncio_runtime


@asynccontextmanager
async def our_server(agent):
    limits = HandlerLimits(heartbeat_interval=0.2, shutdown_grace=0)
    async with open_asyncio_runtime(agent, limits=limits) as runtime, runtime.serving(port=0) as url:
        yield url


@asynccontextmanager
async def asgi_server(make_app):
    """`make_app` takes the URL, since a card must name it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server = uvicorn.Server(uvicorn.Config(make_app(url), timeout_graceful_shutdown=1))
        serving = asyncio.create_task(server.serve([listener]))
        while not (server.started or serving.done()):
            await asyncio.sleep(0.02)
        try:
            yield url
        finally:
            server.should_exit = True
            await serving
