"""Adds the current format's file to formats/: python -m tests.stores.write_format"""

import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import trio

from a2a_actors import HandlerLimits, open_runtime
from a2a_actors.protocol.requests import AuthenticationInfo, TaskPushNotificationConfig
from a2a_actors.stores.sql.schema import MIGRATIONS
from tests.stores.helpers import Webhooks, eventually
from tests.stores.trips import agent


async def copy_from_live_runtime(live, copy):
    async def has_output():
        return (await runtime.get(running.id)).artifacts

    limits = HandlerLimits(shutdown_grace=0)
    config = TaskPushNotificationConfig(
        id="hook",
        url="https://hooks.invalid/trips",
        token="token",
        authentication=AuthenticationInfo(scheme="Bearer", credentials="secret"),
    )
    failing = Webhooks(status=500)
    async with open_runtime(agent, store=f"sqlite:///{live}", limits=limits, push_sender=failing) as host:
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
        with closing(sqlite3.connect(live)) as connection:
            connection.execute("VACUUM INTO ?", [str(copy)])  # refuses a file that exists


if __name__ == "__main__":
    target = Path(__file__).parent / "formats" / f"{len(MIGRATIONS)}.sqlite3"
    with tempfile.TemporaryDirectory() as folder:
        trio.run(copy_from_live_runtime, Path(folder) / "live.db", target)
    with closing(sqlite3.connect(target)) as copied:
        # The leases have passed on any machine's clock, and small pages keep the file small.
        copied.executescript(
            "UPDATE a2a_tasks SET due_at = 0 WHERE due_at > 0;"
            "UPDATE a2a_tasks SET push_due_at = 0 WHERE push_due_at > 0;"
            "PRAGMA page_size = 512; VACUUM"
        )
