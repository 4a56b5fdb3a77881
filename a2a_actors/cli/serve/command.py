"""`a2a-actors serve`: its options, and which way they make it run."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import click
import trio
from click import option

from ...exception_groups import without_lone_groups
from ...protocol.errors import ConfigError
from ...runtime.lifespan import open_runtime
from ..help import SectionedCommand, section
from ..process import tune_process
from .banner import announce
from .limit_options import limit_options, read_limits
from .loader import load_targets
from .observability_options import Seeing, seeing_options
from .runner import serve_agents, supervise
from .site_options import site_options, take_site_options
from .workers import take_assignment


@click.command(cls=SectionedCommand, short_help="Serve an Agent, or several.")
@click.argument("targets", metavar="[/PREFIX=]FILE_OR_MODULE:NAME...", nargs=-1, required=True)
@option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@option(
    "--port",
    default=8000,
    show_default=True,
    type=click.IntRange(0, 65535),
    metavar="PORT",
    help="0 picks a free one.",
)
@option(
    "--store",
    envvar="A2A_ACTORS_STORE",
    show_envvar=True,
    help="memory, sqlite:///PATH or postgresql://..., where {agent} stands for the agent's name. "
    "Default: a SQLite file here, named after the agent.",
)
@option("--retention", type=float, metavar="SECONDS", help="Delete finished tasks at this age.")
@option(
    "--allow-webhook",
    "allow_webhooks",
    multiple=True,
    metavar="HOST_OR_CIDR",
    help="Admit webhooks here, though it is not public. Repeatable.",
)
@option(
    "--workers",
    default=1,
    type=click.IntRange(1),
    metavar="N",
    help="Processes on this port. Needs a SQL store.",
)
@option("--reload", is_flag=True, help="Restart when a Python file is saved. For development.")
@site_options
@section(
    "Seeing inside",
    option(
        "--log-level",
        default="warning",
        type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
        metavar="LEVEL",
        help="debug, info, warning or error. Default: warning.",
    ),
    seeing_options,
)
@section(
    "Limits (see docs/limits.md)",
    option(
        "--limits", "limits_file", type=click.Path(path_type=Path), help="A TOML file of the limits below."
    ),
    limit_options,
)
def serve(
    targets: tuple[str, ...],
    host: str,
    port: int,
    store: str | None,
    retention: float | None,
    allow_webhooks: tuple[str, ...],
    workers: int,
    reload: bool,
    log_level: str,
    limits_file: Path | None,
    **values: Any,
) -> None:
    """Serve an Agent, or several under path prefixes, until Ctrl-C or SIGTERM."""
    try:
        options = take_site_options(values) | {"host": host, "port": port}
        seeing = Seeing.take(values)
        limits = read_limits(limits_file, values)
        assignment = take_assignment()
        if assignment is None and (reload or workers > 1):
            with seeing.over_workers(workers), without_lone_groups():
                supervise(targets, store, options, workers, reload=reload)
            return
        options["grpc_shares_port"] = workers > 1
        agents = load_targets(targets, store or "sqlite:///{agent}.a2a.db")
        tune_process(log_level)
        opener = partial(open_runtime, limits=limits, retention=retention, allow_webhooks=allow_webhooks)
        on_ready = partial(announce, agents, options, seeing)
        with (
            seeing.opened(agents[0].agent.card.name, assignment.number if assignment else 0) as extra,
            suppress(KeyboardInterrupt),
            without_lone_groups(),
        ):
            opener = partial(opener, **extra.of_runtime)
            trio.run(serve_agents, agents, opener, options | extra.of_site, on_ready, assignment)
    except ConfigError as error:
        raise click.ClickException(str(error)) from None
