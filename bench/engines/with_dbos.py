"""DBOS in threads. On SQLite it is given WAL mode, in which it is faster than by default."""

import sqlite3
from contextlib import closing

from dbos import DBOS

from bench.engines.trial import AT_ONCE, run_in_threads, store_url


@DBOS.step()
def add_one(number: int) -> int:
    return number + 1


@DBOS.workflow()
def count(steps: int) -> int:
    number = 0
    for _ in range(steps):
        number = add_one(number)
    return number


if __name__ == "__main__":
    url = store_url()
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as file:
            file.execute("PRAGMA journal_mode = WAL")
    DBOS(
        config={
            "name": "count",
            "system_database_url": url,
            "sys_db_pool_size": AT_ONCE + 4,
            "enable_otlp": False,
            "log_level": "ERROR",
        }
    )
    DBOS.launch()
    run_in_threads(count)
    DBOS.destroy()
