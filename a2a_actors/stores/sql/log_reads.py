"""Reads tasks' logs along with their rows.

Small values of the log come in hex, joined into one column, so that most reads are one round trip. Hex costs
several copies at twice the size, so a large value leaves only a placeholder there, and a second query fetches
it in binary. The read is still consistent, because a row of the log never changes.
"""

from binascii import a2b_hex
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...protocol.log import Entry
from .connection import Connection, Query, Row
from .encoding import each_with, unpack_entries

_LARGE_VALUE = 16 * 1024
_PLACEHOLDER = "'@' || CAST(l.last_event AS VARCHAR) || ' ' || l.task"


class _Column(NamedTuple):
    value: str
    in_rows: str

    def joined(self, after: str) -> str:
        encoded = f"""CASE WHEN length({self.value}) >= {_LARGE_VALUE} THEN {_PLACEHOLDER}
            ELSE hex({self.value}) END"""
        return f"""(SELECT group_concat({encoded}, ',') FROM a2a_log l
            WHERE l.task = t.key AND {self.in_rows} AND l.last_event > {after})"""

    def fetch_large(self, db: Connection, columns: Iterable[str | None]) -> dict[str, bytes]:
        texts = [text for column in columns if column and "@" in column for text in column.split(",")]
        if not texts:
            return {}
        placeholders = (text[1:].split() for text in texts if text.startswith("@"))
        places = ((task, int(last_event)) for last_event, task in placeholders)
        earliest = dict(sorted(places, reverse=True))
        source = f"""json_each(?) w CROSS JOIN a2a_log l WHERE l.task = w.key AND {self.in_rows}
            AND l.last_event >= CAST(w.value AS BIGINT) AND length({self.value}) >= {_LARGE_VALUE}"""
        rows = db.fetch(Query(f"{_PLACEHOLDER}, {self.value}", source, [each_with(earliest)]))
        return {row[0]: row[1] for row in rows}


_STATUSES = _Column("l.statuses", "l.has_status = 1")
_CHUNKS = _Column("l.chunks", "l.has_status IN (0, 1)")


def log_columns(after: str, with_chunks: bool) -> str:
    """The last two columns of a query that `Logs` can read: the log of the task `t`, past event `after`."""
    return f"{_STATUSES.joined(after)}, {_CHUNKS.joined(after) if with_chunks else 'NULL'}"


def log_size(with_chunks: bool) -> str:
    """The size of the log of the task `n`. Neither database reads a blob to tell its length."""
    size = "coalesce(length(l.statuses), 0)" + (" + coalesce(length(l.chunks), 0)" if with_chunks else "")
    in_rows = (_CHUNKS if with_chunks else _STATUSES).in_rows
    return f"(SELECT sum({size}) FROM a2a_log l WHERE l.task = n.key AND {in_rows})"


def log_size_past(after: str) -> str:
    """Likewise for the task `t`, past event `after`."""
    return f"""(SELECT sum(coalesce(length(s.statuses), 0) + coalesce(length(s.chunks), 0)) FROM a2a_log s
        WHERE s.task = t.key AND s.has_status IN (0, 1) AND s.last_event > {after})"""


class LogDeleted(Exception):
    """Retention took a task between the two queries. Read again."""


class Logs:
    """The logs of rows that end in `log_columns`."""

    def __init__(self, db: Connection, rows: Sequence[Row]) -> None:
        self._statuses = _STATUSES.fetch_large(db, [row[-2] for row in rows])
        self._chunks = _CHUNKS.fetch_large(db, [row[-1] for row in rows])

    def entries(self, row: Row, after: int) -> tuple[Entry, ...]:
        return unpack_entries(_values(row[-2], self._statuses), _values(row[-1], self._chunks), after)


def _values(column: str | None, large: dict[str, bytes]) -> list[bytes]:
    try:
        texts = filter(None, (column or "").split(","))
        return [large.pop(text) if text[0] == "@" else a2b_hex(text) for text in texts]
    except KeyError:
        raise LogDeleted from None
