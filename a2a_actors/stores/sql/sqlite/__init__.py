"""Opens a store in a SQLite file: checks its path, keeps it private, and brings its tables up to date."""

import os
import sqlite3
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from pathlib import Path

import trio

from ....limits import HandlerLimits
from ....protocol.errors import ConfigError
from ..connection import Query, Row, Write
from ..schema import upgrade
from ..store import SqlStore, run_store
from .connection import SqliteLink

APPLICATION_ID = int.from_bytes(b"A2Aa")

_OLDEST_SQLITE = (3, 33)
_OWNER_ONLY = 0o600
_OPENING_TIMEOUT = 60  # another process may be migrating
_IDENTITY = Query(
    "application_id, user_version, (SELECT count(*) FROM sqlite_master)",
    "pragma_application_id, pragma_user_version",
)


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
    with closing(SqliteLink(path)) as link:
        link.deadline = time.monotonic() + _OPENING_TIMEOUT
        is_behind = bool(_upgrade(where, link.read([_IDENTITY])[0][0]))
        for suffix in ("", "-wal", "-shm"):  # SQLite gives the last two the mode of the first
            with suppress(FileNotFoundError, PermissionError):
                os.chmod(f"{path}{suffix}", _OWNER_ONLY)
        if link.execute("PRAGMA journal_mode = WAL") != [("wal",)]:
            raise ConfigError(f"{where} cannot be put in WAL mode. Keep it on a local disk.")
        if is_behind:
            [[identity]] = link.begin((), [_IDENTITY])  # another process may have come first
            link.deadline = float("inf")
            link.commit(
                [*_upgrade(where, identity), Write(f"PRAGMA application_id = {APPLICATION_ID}", [()])]
            )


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
    async with run_store(partial(SqliteLink, path), limits, retention) as store:
        yield store
