"""Stands in for `serve`: the same runtime, mounted in Starlette under uvicorn on the loop beside trio."""

import asyncio
import socket
from contextlib import asynccontextmanager

import trio
import uvicorn
from starlette.applications import Starlette
from starlette.routing import Mount

from a2a_actors.portal import trio_portal
from a2a_actors.portal.asyncio_loop import shared_asyncio_portal
from a2a_actors.server.asgi.app import AsgiSite

PREFIX = "/in/portal"


@asynccontextmanager
async def hosting(app, **options):
    """On asyncio. Yields the URL."""
    config = uvicorn.Config(app, log_config=None, lifespan="off", **options)
    config.load()
    server = uvicorn.Server(config)
    server.lifespan = config.lifespan_class(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await server.startup([listener])
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:  # by hand, since uvicorn's own way sleeps for longer than most tests take
            server.servers[0].close()
            for connection in tuple(server.server_state.connections):
                connection.shutdown()
            if tasks := server.server_state.tasks:
                assert not (await asyncio.wait(tasks, timeout=20))[1]
            for connection in tuple(server.server_state.connections):
                connection.transport.abort()


async def serve_mounted(runtime, *, port, task_status, websocket=True, **options):
    site = AsgiSite({"": runtime}, trio_portal(), options, websocket=websocket)
    app = Starlette(routes=[Mount(PREFIX, site)])
    portal, is_up, urls = await shared_asyncio_portal(), trio.Event(), []

    async def host():
        async with portal.enter(lambda: hosting(app, proxy_headers=False)) as url:
            urls.append(url + PREFIX)
            is_up.set()
            await trio.sleep_forever()

    runtime.service.supervisor.spawn(host)  # to outlast the grace period, as the connections of `serve` do
    await is_up.wait()
    task_status.started(urls[0])
    await trio.sleep_forever()
