"""How ids, times and log entries are encoded in columns.

An id may hold any character and be longer than an index allows, so rows are found by a key: short ASCII
without spaces. Keys joined by spaces are therefore as unambiguous as their parts.
"""

import re
from binascii import a2b_hex
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from hashlib import sha256
from itertools import chain, islice

from msgspec import Struct, json, msgpack

from ...protocol.ids import Scope
from ...protocol.log import ChunkEntry, Entry, StatusEntry

EARLIEST, LATEST = -(2**63) + 1, 2**63 - 1

_PLAIN = re.compile(r"[A-Za-z0-9_.:@-]{0,64}")
_SEPARATOR = b"\xff"  # never part of UTF-8
_FOR_EVER = 1e11  # seconds; keeps any duration within 64 bits of microseconds
_STATUSES = msgpack.Decoder(list[tuple[int, StatusEntry]])
_CHUNKS = msgpack.Decoder(tuple[int, list[ChunkEntry]])


@lru_cache(maxsize=4096)  # A turn's ids come again with each of its commits.
def key_of(name: str) -> str:
    return name if _PLAIN.fullmatch(name) else "#" + sha256(to_blob(name)).hexdigest()[:40]


@lru_cache(maxsize=256)
def scope_key(scope: Scope) -> str:
    return f"{key_of(scope.tenant)} {key_of(scope.caller)}"


def tenant_key(scope: str) -> str:
    return scope.partition(" ")[0]


def key_within(parent: str, name: str) -> str:
    """The key of a context or idempotency key in a scope, or of a push config in a task."""
    return f"{key_of(name)} {parent}"


def prefix_range(prefix: str) -> tuple[str, str]:
    """The bounds, lower inclusive, of the printable ASCII keys that start with `prefix`."""
    return prefix, prefix + "\x7f"


def each(keys: Iterable[str]) -> str:
    """The parameter of `json_each(?)` that yields these keys."""
    return each_with(dict.fromkeys(keys, 0))


def each_with(values: Mapping[str, int]) -> str:
    return json.encode(values).decode()


def to_blob(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def from_hex(column: str | None) -> bytes:
    return a2b_hex(column or "")


def text_from_hex(column: str | None) -> str:
    return from_hex(column).decode(errors="surrogatepass")


def pack_names(scope: Scope, context_id: str) -> bytes:
    return _pack_scope(scope) + to_blob(context_id)


@lru_cache(maxsize=256)
def _pack_scope(scope: Scope) -> bytes:
    return to_blob(scope.tenant) + _SEPARATOR + to_blob(scope.caller) + _SEPARATOR


def forget_names() -> None:
    for cached in (key_of, scope_key, _pack_scope):
        cached.cache_clear()


def unpack_names(column: str) -> tuple[Scope, str]:
    tenant, caller, context_id = (
        name.decode(errors="surrogatepass") for name in from_hex(column).split(_SEPARATOR)
    )
    return Scope(tenant, caller), context_id


def in_range(number: int) -> int:
    return max(EARLIEST, min(number, LATEST))


def microseconds(seconds: float) -> int:
    return round((seconds if seconds < _FOR_EVER else _FOR_EVER) * 1e6)


class LogRow(Struct, gc=False):
    """One commit's entries. Statuses lie apart, so that a listing can leave the chunks unread."""

    has_status: int
    last_event: int
    statuses: bytes | None  # [[event number, status], ...]
    chunks: bytes | None  # [number of the row's first event, [chunk, ...]]


def pack_entries(after: int, entries: Sequence[Entry]) -> LogRow:
    if len(entries) == 1:  # by far the most common
        if type(entries[0]) is ChunkEntry:
            return LogRow(0, after + 1, None, msgpack.encode((after + 1, entries)))
        return LogRow(1, after + 1, msgpack.encode(((after + 1, entries[0]),)), None)
    chunks = [entry for entry in entries if type(entry) is ChunkEntry]
    statuses = None
    if len(chunks) < len(entries):
        numbered = enumerate(entries, after + 1)
        statuses = msgpack.encode([pair for pair in numbered if type(pair[1]) is StatusEntry])
    return LogRow(
        1 if statuses else 0,
        after + len(entries),
        statuses,
        msgpack.encode((after + 1, chunks)) if chunks else None,
    )


def unpack_entries(statuses: Iterable[bytes], chunks: Iterable[bytes], after: int) -> tuple[Entry, ...]:
    """The entries past `after` of consecutive log rows, whose values come in any order."""
    numbered = sorted(pair for row in statuses for pair in _STATUSES.decode(row))
    runs = sorted(map(_CHUNKS.decode, chunks))
    if not runs:
        return tuple(status for number, status in numbered if number > after)
    first = min(runs[0][0], numbered[0][0]) if numbered else runs[0][0]
    between = chain.from_iterable(run for _, run in runs)
    entries: list[Entry] = []
    for number, status in numbered:
        entries += islice(between, number - first - len(entries))
        entries.append(status)
    entries += between
    return tuple(entries[after + 1 - first :])
