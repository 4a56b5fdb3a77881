"""Serves the probe agent as an ASGI app mounted in Starlette, with uvicorn set up as it is for a2a-sdk."""

import gc

import click
import uvicorn
from starlette.applications import Starlette
from starlette.routing import Mount

from a2a_actors import AsgiApp
from bench.clients.http import HOST
from bench.probe import agent


@click.command(help=__doc__)
@click.option("--port", type=int, required=True)
@click.option("--store", default="memory")
def main(port: int, store: str) -> None:
    mounted = AsgiApp(agent, store=store)
    app = Starlette(routes=[Mount("/", mounted)], lifespan=mounted.lifespan)
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
    quiet = {"access_log": False, "proxy_headers": False, "server_header": False}
    uvicorn.run(app, host=HOST, port=port, loop="uvloop", http="httptools", log_level="warning", **quiet)  # type: ignore[arg-type]


if __name__ == "__main__":
    main()
