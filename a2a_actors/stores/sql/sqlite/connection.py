"""The link to a SQLite file, in WAL mode with full syncs. Processes on one machine may share the file.

The sqlite3 module gives up the GIL for every row and column, and getting it back from a busy event loop
costs more than the query does. So a result is fetched as one JSON value, and rows are written many to a
statement.
"""

import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from msgspec import json

from ..connection import Query, Row, Write

_LONGEST_VALUE = 1_000_000_000  # SQLite's default
_LONGEST_JSON = 4_000_000  # past this, copying and escaping cost more than fetching rows does
_LARGE_WRITE = 256 * 1024
_LARGE_VALUE = 4096
# SQLite's own wait for a lock backs off to 100 ms, which starves a process among busier ones.
_BUSY_TIMEOUT = 0.003
_SETTINGS = (
    "PRAGMA synchronous = FULL",
    "PRAGMA fullfsync = ON",
    "PRAGMA temp_store = MEMORY",
    "PRAGMA journal_size_limit = 67108864",
)


class SqliteLink:
    def __init__(self, path: Path) -> None:
        self.now = 0
        self.deadline = 0.0
        self._path = path
        self._connection: sqlite3.Connection | None = None
        self._is_large = False

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(
            f"{self._path.as_uri()}?mode=rw",
            uri=True,
            timeout=_BUSY_TIMEOUT,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=400,
        )
        try:
            for setting in _SETTINGS:
                connection.execute(setting)
        except BaseException:
            connection.close()
            raise
        return connection

    def execute(self, sql: str, parameters: Row = (), longest_value: int = _LONGEST_VALUE) -> list[Row]:
        while True:
            try:
                self._connection = self._connection or self._connect()
                self._connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, longest_value)
                return self._connection.execute(sql, parameters).fetchall()
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() >= self.deadline:
                    raise
                time.sleep(0.001)  # some conflicts are reported without any wait

    def read(self, queries: Sequence[Query]) -> list[list[Row]]:
        self.now = time.time_ns() // 1000
        if not queries:
            return []
        # One statement sees one snapshot.
        tables = [f"(SELECT json_group_array(json_array({q.columns})) FROM {q.source})" for q in queries]
        sql = f"SELECT ?, {','.join(tables)}".replace("clock()", "?1")
        parameters = [self.now, *(value for query in queries for value in query.parameters)]
        try:
            [row] = self.execute(sql, parameters, _LONGEST_JSON)
        except sqlite3.DataError:
            return self._read_row_by_row(queries)
        return [*map(json.decode, row[1:])]

    def fetch(self, query: Query) -> list[Row]:
        return self.execute(query.sql.replace("clock()", str(self.now)), query.parameters)

    def _read_row_by_row(self, queries: Sequence[Query]) -> list[list[Row]]:
        self.execute("SAVEPOINT snapshot")
        results = [*map(self.fetch, queries)]
        self.execute("RELEASE snapshot")
        return results

    def begin(
        self, locks: Iterable[str], queries: Sequence[Query], blobs: Sequence[bytes] = ()
    ) -> list[list[Row]]:
        self.execute("BEGIN IMMEDIATE")  # excludes every other writer
        self._is_large = sum(map(len, blobs)) > _LARGE_WRITE
        return self.read(queries)

    def commit(self, writes: Iterable[Write], changed: Iterable[str] = ()) -> None:
        for write in _set_large_rows_apart(writes) if self._is_large else writes:
            for sql, parameters in write.statements():
                self.execute(sql, parameters)
        if time.monotonic() >= self.deadline:
            raise TimeoutError("The write took longer than store_timeout allows.")
        self.execute("COMMIT")

    def reset(self) -> None:
        while self._connection and self._connection.in_transaction:
            try:
                self._connection.rollback()
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_INTERRUPT:
                    raise

    def interrupt(self) -> None:
        if self._connection:
            self._connection.interrupt()

    def close(self) -> None:
        if self._connection:
            self._connection.close()


def _set_large_rows_apart(writes: Iterable[Write]) -> Iterator[Write]:
    """A cached statement holds on to its last values, so only the one for single rows gets large ones."""
    for sql, rows in writes:
        small: list[Row] = []
        for row in rows:
            if "{rows}" in sql and any(type(value) is bytes and len(value) > _LARGE_VALUE for value in row):
                yield from (Write(sql, small), Write(sql, [row]))  # records must keep their order
                small = []
            else:
                small.append(row)
        yield Write(sql, small)
