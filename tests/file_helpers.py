"""What the tests of large files share."""

import random
import sqlite3
from contextlib import closing

from a2a_actors.limits import MiB
from tests.postgres_cluster import execute

# Three blocks and a bit. With `SMALL_REQUESTS` it does not fit in a request.
LARGE = random.Random(1).randbytes(3 * MiB + 5)
SMALL_REQUESTS = {"max_request_size": 2 * MiB}
TABLES = ("a2a_files", "a2a_file_holds", "a2a_file_blocks")


async def give_large(turn):
    async with turn.file("large.bin") as out:
        await out.write(LARGE)


def written(path, content=LARGE):
    path.write_bytes(content)
    return path


async def content_of(agent, part, folder):
    return (await agent.download(part, folder / "downloaded")).read_bytes()


def files_in(store):
    """Those of a memory store, finished or not."""
    return len(store.files._files)


def rows_in(url):
    sql = f"SELECT {', '.join(f'(SELECT count(*) FROM {table})' for table in TABLES)}"
    if url.startswith("postgres"):
        return execute(url, sql)[0]
    with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as db:
        return db.execute(sql).fetchone()
