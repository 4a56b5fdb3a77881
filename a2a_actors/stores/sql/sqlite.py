"""A store in a SQLite file, in WAL mode with full syncs. Processes on one machine may share the file.

The sqlite3 module gives up the GIL for every row and column, and getting it back from a busy event loop
costs more than the query does. So a result is fetched as one JSON value, and rows are written many to a
statement.
"""

import os
import sqlite3
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from pathlib import Path

import trio
from msgspec import json

from ...limits import HandlerLimits
from ...protocol.errors import ConfigError
from .connection import Query, Row, Write
from .schema import upgrade
from .store import SqlStore, run_store

APPLICATION_ID = int.from_bytes(b"A2Aa")

_OLDEST_SQLITE = (3, 33)
_OWNER_ONLY = 0o600
_OPENING_TIMEOUT = 60  # another process may be migrating
_IDENTITY = Query(
    "application_id, user_version, (SELECT count(*) FROM sqlite_master)",
    "pragma_application_id, pragma_user_version",
)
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


class SqliteConnection:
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
    """Write each large row by itself. Every cached statement keeps its last values alive, and there is one
    for each number of rows, so this limits how many large values stay in memory.
    """
    for sql, rows in writes:
        small: list[Row] = []
        for row in rows:
            if "{rows}" in sql and any(type(value) is bytes and len(value) > _LARGE_VALUE for value in row):
                yield from (Write(sql, small), Write(sql, [row]))  # records must keep their order
                small = []
            else:
                small.append(row)
        yield Write(sql, small)


def _path_of(location: str) -> Path:
    """`location` is what follows `sqlite:`."""
    name = location.removeprefix("///")
    if name == location or not name or name == ":memory:" or "?" in name or "\0" in name:
        raise ConfigError(
            "A SQLite store is sqlite:///relative/path.db or sqlite:////absolute/path.db, without options. "
            "For no file at all, use the store 'memory'."
        )
    path = Path(os.path.realpath(os.path.expanduser(name)))
    if not path.parent.is_dir():
        raise ConfigError(f"The store's folder {str(path.parent)!r} does not exist. Create it first.")
    if path.exists() and not path.is_file():
        raise ConfigError(f"The store {str(path)!r} is not a file. Name a file, such as tasks.db.")
    return path


def _upgrade(where: str, identity: Row) -> list[Write]:
    application_id, version, tables = identity
    if application_id != APPLICATION_ID and (application_id or version or tables):
        raise ConfigError(f"{where} is another program's database. Name a new file for the store.")
    return upgrade(version, where, "PRAGMA user_version = {}")


def _migrate(path: Path, where: str) -> None:
    with suppress(FileExistsError):
        # Never open a file that exists: closing it would drop the locks of this process's connections.
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, _OWNER_ONLY))
    with closing(SqliteConnection(path)) as db:
        db.deadline = time.monotonic() + _OPENING_TIMEOUT
        is_behind = bool(_upgrade(where, db.read([_IDENTITY])[0][0]))
        for suffix in ("", "-wal", "-shm"):  # SQLite gives the last two the mode of the first
            with suppress(FileNotFoundError, PermissionError):
                os.chmod(f"{path}{suffix}", _OWNER_ONLY)
        if db.execute("PRAGMA journal_mode = WAL") != [("wal",)]:
            raise ConfigError(f"{where} cannot be put in WAL mode. Keep it on a local disk.")
        if is_behind:
            [[identity]] = db.begin((), [_IDENTITY])  # another process may have come first
            db.deadline = float("inf")
            db.commit([*_upgrade(where, identity), Write(f"PRAGMA application_id = {APPLICATION_ID}", [()])])


def _prepare(location: str) -> Path:
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        raise ConfigError(f"The store needs SQLite 3.33 or later; this Python has {sqlite3.sqlite_version}.")
    try:
        path = _path_of(location)
        _migrate(path, repr(str(path)))
    except OSError as error:
        raise ConfigError(f"The store cannot be opened: {error}.") from error
    except sqlite3.Error as error:
        raise ConfigError(f"{str(path)!r} cannot be opened as a store: {error}.") from error
    return path


@asynccontextmanager
async def open_sqlite(
    location: str, limits: HandlerLimits, retention: float | None
) -> AsyncIterator[SqlStore]:
    path = await trio.to_thread.run_sync(_prepare, location, abandon_on_cancel=True)
    async with run_store(partial(SqliteConnection, path), limits, retention) as store:
        yield store
