"""The connection to PostgreSQL.

Each round trip is one message of the simple protocol. The server counts a session as idle until the whole
message has come, so a replica that freezes at any point of a write loses its locks within `_IDLE_IN_WRITE`.
Writers lock the names of what they change, all at once and in one order, so they never deadlock.
Quoting a large value in SQL is slow, so it is first sent in binary to a temporary table, before any lock is
held. `fetch` is binary too.

Behind a pooler, the next transaction on a session may be another program's. There, every setting is local to
its transaction, and there are no temporary tables or prepared statements.
"""

import errno
import math
import os
import re
import socket
import time
from binascii import b2a_base64
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, TypeVar
from zlib import crc32

import psycopg
from psycopg.adapt import Transformer

from ..connection import PATIENCE, Query, Row, Write
from ..encoding import to_blob

T = TypeVar("T")

CHANNEL = "a2a_changes"

_LONGEST_PAYLOAD = 7900  # of a notification; PostgreSQL's limit is 8,000 bytes
_IDLE_IN_WRITE = 2  # seconds
_SLOWEST_UPLOAD = 20_000_000  # bytes a second; a large write may stay idle for that much longer
_LARGE_VALUE = 1024 * 1024
_MOST_PREPARED = 200

# An advisory lock is named by two numbers. Every writer takes _ALL_NAMES in shared mode. A writer with too
# many names for the server's lock table takes it in exclusive mode instead of them.
_NAMES = int.from_bytes(b"A2An")
_ALL_NAMES = f"{int.from_bytes(b'A2Aa')}, 0"
_MOST_LOCKS = 256

_CLOCK = "CAST(extract(epoch FROM {}) * 1000000 AS BIGINT)"
_NOW = f"SELECT {_CLOCK.format('clock_timestamp()')}"
_DIALECT = (
    (r"\?", "%s"),
    (r"clock\(\)", _CLOCK.format("statement_timestamp()")),
    (r"json_each\(", "json_each_text("),
    (r"instr\(", "strpos("),
    (r"group_concat\(", "string_agg("),
    (r"hex\(([\w.]+)\)", r"encode(\1, 'hex')"),
    (r"\bBLOB\b", "bytea"),
    (r"\bTEXT\b", 'text COLLATE "C"'),
    (r"position INTEGER PRIMARY KEY", "position BIGINT GENERATED ALWAYS AS IDENTITY"),
    # A table that is published for logical replication needs a primary key.
    (r"UNIQUE \(task, key\)", "PRIMARY KEY (task, key)"),
    (r" WITHOUT ROWID", ""),
)
# Every query is written to walk an index. Other plans are switched off, because the planner would pick
# them when its statistics lag behind a table that grows fast.
_PLANS_OFF = (
    "jit",
    *(f"enable_{plan}" for plan in ("seqscan", "bitmapscan", "hashjoin", "mergejoin", "sort")),
)
_SERVER = """SELECT pg_backend_pid(), current_setting('synchronous_commit') <> 'off',
    EXISTS (SELECT 1 FROM pg_settings WHERE name = 'default_toast_compression' AND 'lz4' = ANY(enumvals))"""
_MAY_STAGE = "SELECT has_database_privilege(current_database(), 'TEMPORARY')"
_NEW_STAGE = "CREATE TEMPORARY TABLE a2a_staged (number INTEGER PRIMARY KEY, value BLOB)"
_STAGE = "INSERT INTO pg_temp.a2a_staged VALUES (%s, %b)"
_STAGED = b"(SELECT value FROM pg_temp.a2a_staged WHERE number = %d)"
_DROP_STAGE = "DROP TABLE pg_temp.a2a_staged"


@lru_cache(maxsize=512)
def _translate(sql: str) -> bytes:
    for pattern, replacement in _DIALECT:
        sql = re.sub(pattern, replacement, sql)
    return sql.encode()


def milliseconds(seconds: float) -> int:
    return math.ceil(min(seconds * 1000, 2**31 - 1))


def _settings(timeout: float, syncs: bool, has_lz4: bool) -> dict[str, object]:
    return {
        "statement_timeout": milliseconds(timeout * PATIENCE),
        "lock_timeout": milliseconds(timeout * PATIENCE),
        "idle_in_transaction_session_timeout": milliseconds(_IDLE_IN_WRITE),
        "tcp_user_timeout": milliseconds(timeout),
        "tcp_keepalives_idle": 30,
        "plan_cache_mode": "force_generic_plan",
        **dict.fromkeys(_PLANS_OFF, "off"),
        **({} if syncs else {"synchronous_commit": "on"}),
        # The default method, pglz, takes seconds for a large chunk.
        **({"default_toast_compression": "lz4"} if has_lz4 else {}),
    }


def _notifications(sender: str, changed: Iterable[str]) -> Iterator[str]:
    """Payloads of the form `sender id id ...`, with each id in base64."""
    payload = sender
    for name in changed:
        word = " " + b2a_base64(to_blob(name), newline=False).decode()
        if len(sender) + len(word) > _LONGEST_PAYLOAD:
            continue
        if len(payload) + len(word) > _LONGEST_PAYLOAD:
            yield payload
            payload = sender
        payload += word
    if payload != sender:
        yield payload


class PostgresConnection:
    def __init__(self, parameters: dict[str, Any], timeout: float, sender: str) -> None:
        self.now = 0
        self.deadline = 0.0
        self.session: psycopg.Connection[Row] | None = None
        self.is_pooled = False  # known once it has connected
        self._local_settings: list[tuple[str, Row]] = []
        self._prepared: dict[str, str] = {}  # for each statement of a write, the one that executes it
        self._is_writing = False
        self._parameters = parameters
        self._timeout = timeout
        self._sender = sender
        self._staged: list[bytes] = []  # the large values of the write under way
        # A duplicate of the session's socket. libpq may close its own at any time, and `interrupt` could
        # then shut down an unrelated socket that got the same descriptor.
        self._socket = socket.socket()

    def _connect(self) -> psycopg.Connection[Row]:
        session = self.session = psycopg.connect(**self._parameters, autocommit=True, prepare_threshold=None)
        os.dup2(session.fileno(), self._socket.fileno(), inheritable=False)
        [(process, syncs, has_lz4)] = session.execute(_SERVER)
        # A pooler makes up the process id that it tells its client.
        self.is_pooled = process != session.info.backend_pid
        command = "SET LOCAL" if self.is_pooled else "SET"
        settings = _settings(self._timeout, syncs, has_lz4)
        sql = ";".join(f"{command} {name} = {value}" for name, value in settings.items())
        self._local_settings = [(sql, ())] if self.is_pooled else []
        self._prepared = {}
        if not self.is_pooled:
            session.execute(sql)
        return session

    def ensure_connected(self) -> psycopg.Connection[Row]:
        return self.session or self._connect()

    def _exchange(self, statements: Iterable[tuple[str, Row]]) -> list[list[Row]]:
        """The results of those statements that have any."""
        with self.ensure_connected().cursor() as cursor:
            # psycopg's own quoting, without its search for placeholders, which costs more than all the rest.
            quote: Callable[[Any], bytes] = Transformer(cursor).as_literal
            if self._staged:
                quote = partial(self._staged_or, quote)
            cursor.execute(
                b";".join([_translate(sql) % (*map(quote, values),) for sql, values in statements])
            )
            results = []
            while True:
                if cursor.pgresult and cursor.pgresult.nfields:
                    results.append(cursor.fetchall())
                if not cursor.nextset():
                    return results

    def _as_prepared(self, statements: Iterable[tuple[str, Row]]) -> Iterator[tuple[str, Row]]:
        """Planning the statements of a small write costs the server more than running them."""
        for sql, values in statements:
            may_prepare = values and not (self.is_pooled or self._staged or sql.startswith(("SET", "NOTIFY")))
            if may_prepare and sql not in self._prepared and len(self._prepared) < _MOST_PREPARED:
                name, (first, *rest) = f"a2a_{len(self._prepared)}", sql.split("?")
                numbered = "".join(f"${number}{text}" for number, text in enumerate(rest, 1))
                self._prepared[sql] = f"EXECUTE {name}({','.join('?' * len(values))})"
                yield f"PREPARE {name} AS {first}{numbered}", ()
            yield self._prepared.get(sql, sql) if may_prepare else sql, values

    def _staged_or(self, quote: Callable[[Any], bytes], value: Any) -> bytes:
        for number, staged in enumerate(self._staged):
            if value is staged:
                return _STAGED % number
        return quote(value)

    def _stage(self, values: list[bytes]) -> None:
        self.start([(_NEW_STAGE, ())])
        assert self.session is not None
        for row in enumerate(values):
            self.session.execute(_STAGE, row)
        self._staged = values

    def _reconnecting(self, exchange: Callable[[], T]) -> T:
        """For an exchange that is harmless to repeat: it is repeated if an idle connection turns out dead."""
        # Never within a write, which would go on without its locks.
        kept = None if self._is_writing else self.session
        try:
            return exchange()
        except psycopg.Error:
            if not (kept and kept.broken) or time.monotonic() >= self.deadline:
                raise
        self.reset()
        return exchange()

    def start(self, statements: Sequence[tuple[str, Row]], *, prepare: bool = False) -> list[list[Row]]:
        """The first exchange of a call. It must be harmless to repeat."""

        def exchange() -> list[list[Row]]:
            self.ensure_connected()
            # The statements of one message share a transaction, which a later BEGIN takes over.
            whole = statements if self._is_writing else [*self._local_settings, *statements]
            return self._exchange(self._as_prepared(whole) if prepare else whole)

        return self._reconnecting(exchange)

    def fetch(self, query: Query) -> list[Row]:
        return self._in_binary(query.sql, query.parameters)

    def write_blocks(self, sql: str, parameters: Row, size: int) -> None:
        try:
            self._in_binary(sql, parameters)
        except psycopg.errors.DiskFull as error:
            raise OSError(errno.ENOSPC, "The database's disk is full.") from error

    def _in_binary(self, sql: str, parameters: Row) -> list[Row]:
        def exchange() -> list[Row]:
            with self.ensure_connected().cursor(binary=True) as cursor:
                if self.is_pooled:
                    self._exchange([("BEGIN", ()), *self._local_settings])
                cursor.execute(_translate(sql), parameters)
                rows = cursor.fetchall() if cursor.pgresult and cursor.pgresult.nfields else []
                if self.is_pooled:
                    self._exchange([("COMMIT", ())])
                return rows

        return self._reconnecting(exchange)

    def _select(
        self, before: list[tuple[str, Row]], queries: Sequence[Query], *after: str, prepare: bool = False
    ) -> list[list[Row]]:
        selects = [(query.sql, query.parameters) for query in queries]
        statements = [*before, *selects, *((sql, ()) for sql in (_NOW, *after))]
        *results, [[self.now]] = self.start(statements, prepare=prepare)
        return results[len(results) - len(queries) :]

    def read(self, queries: Sequence[Query]) -> list[list[Row]]:
        if len(queries) == 1:
            return self._select([], queries)
        return self._select([("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY", ())], queries, "COMMIT")

    def begin(
        self, locks: Iterable[str], queries: Sequence[Query], blobs: Sequence[bytes] = ()
    ) -> list[list[Row]]:
        large = [blob for blob in blobs if len(blob) >= _LARGE_VALUE]
        if large and self.start([(_MAY_STAGE, ())]) == [[(True,)]] and not self.is_pooled:
            self._stage(large)
        size = sum(map(len, blobs)) - sum(map(len, self._staged))
        # At this level each query sees what was committed while the locks were awaited.
        before: list[tuple[str, Row]] = [("BEGIN ISOLATION LEVEL READ COMMITTED", ())]
        if size > _SLOWEST_UPLOAD / 10:
            idle = milliseconds(_IDLE_IN_WRITE + size / _SLOWEST_UPLOAD)
            before.append(("SET LOCAL idle_in_transaction_session_timeout = ?", [idle]))
        numbers = sorted({crc32(name.encode()) >> 1 for name in locks})
        if self.deadline == math.inf:
            before.append(("SET LOCAL statement_timeout = 0; SET LOCAL lock_timeout = 0", ()))
        if 0 < len(numbers) <= _MOST_LOCKS:
            names = f"SELECT count(pg_advisory_xact_lock({_NAMES}, n)) FROM unnest(CAST(? AS int[])) n"
            before.append((f"SELECT pg_advisory_xact_lock_shared({_ALL_NAMES})", ()))
            before.append((names, [f"{{{','.join(map(str, numbers))}}}"]))
        else:
            before.append((f"SELECT pg_advisory_xact_lock({_ALL_NAMES})", ()))
        results = self._select(before, queries, prepare=True)
        self._is_writing = True
        return results

    def commit(self, writes: Iterable[Write], changed: Iterable[str] = ()) -> None:
        statements = [statement for write in writes for statement in write.statements()]
        statements += ((f"NOTIFY {CHANNEL}, ?", [text]) for text in _notifications(self._sender, changed))
        if self._staged:
            statements.append((_DROP_STAGE, ()))
        if time.monotonic() >= self.deadline:
            raise TimeoutError("The write took longer than store_timeout allows.")
        self._exchange(self._as_prepared([*statements, ("COMMIT", ())]))
        self._staged, self._is_writing = [], False

    def write(self, write: Write) -> None:
        self.start([*write.statements()])

    def reset(self) -> None:
        self._staged, self._is_writing = [], False
        if self.session:
            self.session.close()
            self.session = None
            self.interrupt()  # Our duplicate would otherwise keep the socket open.

    def checkpoint(self) -> None:
        """The server sees to that."""

    def wipe(self, *, vacuum: bool | None) -> bool:
        """The server's log, its archive and its standbys are out of a client's reach."""
        return False

    def interrupt(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.reset()
        self._socket.close()
