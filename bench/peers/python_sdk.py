"""Serves the probe agent with a2a-sdk on uvicorn, uvloop and httptools.

Whatever a workload does not ask for (push, REST, gRPC, protocol 0.3) is off, so that it costs nothing.
"""

import contextlib
import gc
import sqlite3
from typing import Any

import click
import httpx2
import uvicorn
import uvloop
from a2a.server import cluster, routes, tasks
from a2a.server.request_handlers import DefaultRequestHandler, GrpcHandler
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, AgentSkill, a2a_pb2_grpc
from grpc import aio
from sqlalchemy import event, make_url
from sqlalchemy.ext.asyncio import create_async_engine
from starlette.applications import Starlette

from bench.peers.python_sdk_agent import ProbeExecutor

HOST = "127.0.0.1"


async def open_stores(url: str, *, push: bool) -> dict[str, Any]:
    """The request handler's arguments that say where its state is kept."""
    stores: dict[str, Any]
    if url == "memory":
        stores = {"task_store": tasks.InMemoryTaskStore()}
        if push:
            stores["push_config_store"] = tasks.InMemoryPushNotificationConfigStore()
        return stores
    address = make_url(url)
    if address.drivername == "sqlite":
        # SQLite has one writer: waiting in the pool is cheaper than retrying its lock.
        engine = create_async_engine(address.set(drivername="sqlite+aiosqlite"), pool_size=1, max_overflow=0)
        event.listen(engine.sync_engine, "connect", _match_our_durability)
        stores = {"task_store": tasks.DatabaseTaskStore(engine)}
    else:
        engine = create_async_engine(address.set(drivername="postgresql+asyncpg"), pool_size=20)
        stores = {
            "task_store": cluster.VersionedDatabaseTaskStore(engine),
            "event_stream": cluster.DatabaseTaskEventStream(engine),
        }
    if push:
        stores["push_config_store"] = tasks.DatabasePushNotificationConfigStore(engine)
    for store in stores.values():
        await store.initialize()
    return stores


def _match_our_durability(connection: sqlite3.Connection, _record: object) -> None:
    with contextlib.closing(connection.cursor()) as cursor:
        cursor.execute("PRAGMA journal_mode=WAL")
        cursor.execute("PRAGMA synchronous=FULL")


def make_card(urls: dict[str, str], *, push: bool) -> AgentCard:
    return AgentCard(
        name="Probe",
        description="Does what each message commands",
        version="1",
        supported_interfaces=[
            AgentInterface(url=url, protocol_binding=binding, protocol_version="1.0")
            for binding, url in urls.items()
        ],
        capabilities=AgentCapabilities(streaming=True, push_notifications=push),
        default_input_modes=["*/*"],
        default_output_modes=["text/plain"],
        skills=[AgentSkill(id="probe", name="Probe", description="Runs a command", tags=["benchmark"])],
    )


async def serve(*, port: int, store: str, push: bool, rest: bool, grpc_port: int | None, v03: bool) -> None:
    urls = {"JSONRPC": f"http://{HOST}:{port}/"}
    if rest:
        urls["HTTP+JSON"] = f"http://{HOST}:{port}"
    if grpc_port:
        urls["GRPC"] = f"{HOST}:{grpc_port}"
    card = make_card(urls, push=push)

    async with contextlib.AsyncExitStack() as stack:
        parts = await open_stores(store, push=push)
        if push:
            # httpx2's pool is many times cheaper than httpx's at 100 connections.
            client = httpx2.AsyncClient(limits=httpx2.Limits(max_keepalive_connections=100), trust_env=False)
            await stack.enter_async_context(client)
            parts["push_sender"] = tasks.BasePushNotificationSender(client, parts["push_config_store"])
        handler = DefaultRequestHandler(ProbeExecutor(), agent_card=card, **parts)

        if grpc_port:
            grpc_server = aio.server()
            a2a_pb2_grpc.add_A2AServiceServicer_to_server(GrpcHandler(handler), grpc_server)  # type: ignore[no-untyped-call]
            grpc_server.add_insecure_port(urls["GRPC"])
            await grpc_server.start()
            stack.push_async_callback(grpc_server.stop, None)

        app = Starlette(
            routes=[
                *routes.create_jsonrpc_routes(handler, "/", enable_v0_3_compat=v03),
                *routes.create_agent_card_routes(card),
                *(routes.create_rest_routes(handler) if rest else ()),
            ]
        )
        config = uvicorn.Config(
            app,
            host=HOST,
            port=port,
            http="httptools",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=75,
        )
        await uvicorn.Server(config).serve()


@click.command(help=__doc__)
@click.option("--port", type=int, required=True)
@click.option("--store", default="memory", help="memory, sqlite:///PATH or postgresql://... (cluster mode).")
@click.option("--push", is_flag=True, help="Deliver push notifications.")
@click.option("--rest", is_flag=True, help="Serve HTTP+JSON too.")
@click.option("--grpc-port", type=int, help="Serve gRPC too, on this port.")
@click.option("--v03", is_flag=True, help="Accept JSON-RPC of protocol 0.3 too.")
def main(**options: Any) -> None:
    # Our command line calms the collector, so the peer gets that too.
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
    uvloop.run(serve(**options))


if __name__ == "__main__":
    main()
