"""Adds the current format's two stores to formats/, at its release: python -m tests.stores.write_format"""

import re
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

import trio

from a2a_actors import AuthenticationInfo, HandlerLimits, TaskPushNotificationConfig, open_runtime
from a2a_actors.stores.sql.schema import MIGRATIONS
from tests.postgres_cluster import PostgresCluster, find_programs
from tests.stores.helpers import Webhooks, eventually
from tests.stores.trips import agent

# So that the leases have passed on any machine's clock.
END_LEASES = """UPDATE a2a_tasks SET due_at = 0 WHERE due_at > 0;
UPDATE a2a_tasks SET push_due_at = 0 WHERE push_due_at > 0;
"""


async def copy_from_live_runtime(url, copy):
    async def has_output():
        return (await runtime.get(running.id)).artifacts

    limits = HandlerLimits(shutdown_grace=0)
    config = TaskPushNotificationConfig(
        id="hook",
        url="https://hooks.invalid/trips",
        token="token",
        authentication=AuthenticationInfo(scheme="Bearer", credentials="secret"),
    )
    async with open_runtime(agent, store=url, limits=limits, push_sender=Webhooks(status=500)) as host:
        runtime = host.acting_as("zoë", tenant="acme")
        await runtime.send("spell Oslo", context_id="finished", idempotency_key="once")
        parked = await runtime.send("book Zürich", context_id="parked")
        await runtime.create_push_config(parked.id, config)
        unheard = await runtime.send("book Bern", context_id="unheard")
        await runtime.create_push_config(unheard.id, config)
        await runtime.cancel(unheard.id)
        running = await runtime.send("spell Rome slowly", context_id="busy", wait=False)
        await eventually(has_output)
        await runtime.send("count", context_id="busy", wait=False)
        copy()


def copy_sqlite(live, target):
    with closing(sqlite3.connect(live)) as connection:
        connection.execute("VACUUM INTO ?", [str(target)])  # refuses a file that exists
    with closing(sqlite3.connect(target)) as copied:
        copied.executescript(END_LEASES + "PRAGMA page_size = 512; VACUUM")  # small pages, for a small file


def copy_postgres(url, target):
    command = [find_programs() / "pg_dump", "--inserts", "--no-owner", "--no-privileges", url]
    dump = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    # Only the tables and their rows are kept: no comments, session settings or commands for psql.
    statements = re.sub(r"(?m)^(--.*|SET .*|SELECT pg_catalog.*|\\.*)?\n", "", dump)
    with target.open("x") as file:
        file.write(statements + END_LEASES)


if __name__ == "__main__":
    stem = Path(__file__).parent / "formats" / str(len(MIGRATIONS))
    with tempfile.TemporaryDirectory() as folder:
        live = Path(folder) / "live.db"
        trio.run(
            copy_from_live_runtime,
            f"sqlite:///{live}",
            partial(copy_sqlite, live, stem.with_suffix(".sqlite3")),
        )
    with PostgresCluster(find_programs()) as cluster, cluster.new_database() as url:
        trio.run(copy_from_live_runtime, url, partial(copy_postgres, url, stem.with_suffix(".postgres.sql")))
