"""After an outage, retry what failed in the last hour: `python retry_failed.py STORE_URL`."""

import sys
from datetime import UTC, datetime, timedelta

import trio

from a2a_actors import TaskState, open_admin


async def retry_failed(store: str) -> None:
    async with open_admin(store) as admin:
        since = datetime.now(UTC) - timedelta(hours=1)
        for row in (await admin.tasks(state=TaskState.FAILED, since=since, limit=1000)).tasks:
            if "ConnectionError" in (await admin.show(row.id)).traceback:
                print(row.id, "is retried as", (await admin.retry(row.id)).id)


if __name__ == "__main__":
    trio.run(retry_failed, sys.argv[1])
