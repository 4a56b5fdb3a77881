"""Adds the current format's file to formats/: python -m tests.stores.write_format"""

import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import trio

from a2a_actors import HandlerLimits, open_runtime
from a2a_actors.stores.contract import PushEntry, PushQuota
from a2a_actors.stores.sql.schema import MIGRATIONS
from tests.stores.helpers import eventually, opened
from tests.stores.trips import agent


async def copy_from_live_runtime(live, copy):
    async def has_output():
        return (await runtime.get(running.id)).artifacts

    limits = HandlerLimits(shutdown_grace=0)
    async with opened(f"sqlite:///{live}") as store, open_runtime(agent, store=store, limits=limits) as host:
        runtime = host.acting_as("zoë", tenant="acme")
        finished = await runtime.send("spell Oslo", context_id="finished", idempotency_key="once")
        config = b'{"id":"hook","taskId":"%b","url":"https://hooks.invalid/trips"}' % finished.id.encode()
        await store.put_push(finished.id, PushEntry("hook", config), PushQuota(1, 1))
        await runtime.send("book Zürich", context_id="parked")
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
            "UPDATE a2a_tasks SET due_at = 0 WHERE due_at > 0; PRAGMA page_size = 512; VACUUM"
        )
