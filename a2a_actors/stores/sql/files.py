"""Large files on a SQL database: a row for each file, for each of its holds and for each of its blocks.

Releasing a hold only makes it due at 0, so a task with any amount of files is deleted in one short write. A
file whose holds are all released is gone at that instant, and `purge` then deletes it a little at a time.
To erase files, run `RELEASE_TASKS` or `RELEASE_FILES`, and then `purge` until it returns False.
"""

import errno
from collections.abc import Sequence
from typing import final

from msgspec import msgpack

from ...protocol.files import BLOCK_SIZE
from ...protocol.ids import Scope
from .. import rules
from ..contract import Hold, StoredFile, Verdict
from .connection import Connection, Query, Row, Write
from .encoding import from_hex, key_of, microseconds, scope_key, text_from_hex, to_blob
from .pool import Pool
from .reads import IN_KEYS

_BLOCKS_PER_PURGE = 4

_STANDS = "coalesce(due_at, 1) > 0"
_RELEASE = f"UPDATE a2a_file_holds SET due_at = 0, uploader = NULL WHERE {_STANDS}"
RELEASE_TASKS = f"{_RELEASE} AND task {IN_KEYS}"
RELEASE_FILES = f"{_RELEASE} AND file {IN_KEYS}"
_RELEASE_ONE = f"{_RELEASE} AND file = ? AND task = ?"

_HELD = f"a2a_files f WHERE EXISTS (SELECT 1 FROM a2a_file_holds WHERE file = f.id AND {_STANDS})"
_BLOCKS = "coalesce((SELECT max(number) + 1 FROM a2a_file_blocks b WHERE b.file = {}), {})"
_NEW_FILE = "INSERT INTO a2a_files VALUES (?, ?, ?, 0, NULL, ?) ON CONFLICT (id) DO NOTHING"
_PUT_HOLD = """INSERT INTO a2a_file_holds VALUES (?, ?, ?, ?, ?) ON CONFLICT (file, task)
    DO UPDATE SET due_at = excluded.due_at, uploader = excluded.uploader"""
_ADD_BLOCK = """INSERT INTO a2a_file_blocks SELECT id, ?, ? FROM a2a_files WHERE id = ?
    ON CONFLICT (file, number) DO NOTHING"""
_DROP_BLOCKS = "DELETE FROM a2a_file_blocks WHERE file = ? AND number >= ?"
_DUE = """(SELECT file, task_id FROM a2a_file_holds WHERE due_at > 0 AND due_at <= clock()
    ORDER BY due_at LIMIT ?) h"""
_WAITING = f"""(SELECT CAST(coalesce(sum({_BLOCKS.format("h.file", 1)}), 0) AS BIGINT) AS blocks
    FROM a2a_file_holds h WHERE uploader = ?) w"""
_NAMES = msgpack.Decoder(tuple[bytes, bytes, bytes, bytes])


@final
class SqlFiles:
    def __init__(self, writer: Pool[Connection], readers: Pool[Connection]) -> None:
        self._writer = writer
        self._readers = readers

    async def create(self, file: StoredFile, hold: Hold) -> None:
        await self._writer.run(_create, file, hold)

    async def append(self, file_id: str, number: int, block: bytes) -> Verdict:
        try:
            return await self._writer.run(_append, file_id, number, block)
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            return Verdict.FULL

    async def finish(self, file_id: str, size: int, digest: str) -> bool:
        return await self._writer.run(_finish, file_id, size, digest)

    async def get(self, file_id: str) -> StoredFile | None:
        return await self._readers.run(get_file, file_id)

    async def find(self, digest: str) -> str | None:
        rows = await self._readers.run(_rows, Query("id", f"{_HELD} AND digest = ?", [digest]))
        return rows[0][0] if rows else None

    async def block(self, file_id: str, number: int) -> bytes | None:
        return await self._readers.run(read_block, file_id, number)

    async def hold(self, hold: Hold) -> bool:
        return await self._writer.run(_hold, hold)

    async def release(self, file_id: str, task_id: str, *, only_if_due: bool = False) -> None:
        await self._writer.run(_release, file_id, key_of(task_id), only_if_due)

    async def due(self, limit: int) -> Sequence[tuple[str, str]]:
        rows = await self._readers.run(_rows, Query("file, hex(task_id)", _DUE, [limit]))
        return [(file_id, text_from_hex(task_id)) for file_id, task_id in rows]

    async def waiting_blocks(self, uploader: str) -> int:
        [[blocks]] = await self._readers.run(_rows, Query("blocks", _WAITING, [uploader]))
        return int(blocks)

    async def purge(self) -> bool:
        # A store with nothing to delete leaves its writer alone.
        return bool(await self._readers.run(_next_released)) and await self._writer.run(purge)


def _rows(db: Connection, query: Query) -> list[Row]:
    return db.read([query])[0]


def _if_held(file_id: str, columns: str = "1") -> Query:
    return Query(columns, f"{_HELD} AND id = ?", [file_id])


def _put_hold(db: Connection, hold: Hold) -> Write:
    due_at = None if hold.due_in is None else db.now + microseconds(hold.due_in)
    row = hold.file_id, key_of(hold.task_id), due_at, hold.uploader or None, to_blob(hold.task_id)
    return Write(_PUT_HOLD, [row])


def _create(db: Connection, file: StoredFile, hold: Hold) -> None:
    names = msgpack.encode(
        [*map(to_blob, (file.scope.tenant, file.scope.caller, file.name, file.media_type))]
    )
    db.begin([file.id], ())
    row = file.id, scope_key(file.scope), int(file.is_upload), names
    db.commit([Write(_NEW_FILE, [row]), _put_hold(db, hold)])


def _append(db: Connection, file_id: str, number: int, block: bytes) -> Verdict:
    if not _rows(db, _if_held(file_id)):
        return Verdict.CONFLICT
    db.write_blocks(_ADD_BLOCK, [number, block, file_id], len(block))
    return Verdict.STORED


def _finish(db: Connection, file_id: str, size: int, digest: str) -> bool:
    blocks = "(SELECT count(*) FROM a2a_file_blocks b WHERE b.file = f.id)"
    [rows] = db.begin([file_id], [_if_held(file_id, blocks)])
    may_finish = rules.may_finish_file(bool(rows), rows[0][0] if rows else 0, size)
    finish = Write("UPDATE a2a_files SET size = ?, digest = ? WHERE id = ?", [(size, digest, file_id)])
    db.commit([finish] if may_finish else ())
    return may_finish


def get_file(db: Connection, file_id: str) -> StoredFile | None:
    for names, is_upload, size, digest in _rows(db, _if_held(file_id, "hex(names), is_upload, size, digest")):
        if digest is not None:
            tenant, caller, name, media_type = (
                each.decode(errors="surrogatepass") for each in _NAMES.decode(from_hex(names))
            )
            return StoredFile(file_id, Scope(tenant, caller), name, media_type, bool(is_upload), size)
    return None


def read_block(db: Connection, file_id: str, number: int) -> bytes | None:
    rows = db.fetch(Query("data", "a2a_file_blocks WHERE file = ? AND number = ?", [file_id, number]))
    return rows[0][0] if rows else None


def _hold(db: Connection, hold: Hold) -> bool:
    task = key_of(hold.task_id)
    queries = [_if_held(hold.file_id), Query("1", "a2a_tasks WHERE key = ?", [task])]
    held, tasks = db.begin(filter(None, (hold.file_id, task)), queries)
    may_hold = rules.may_hold_file(hold, bool(held), bool(tasks))
    ended = Write(_RELEASE_ONE, [(hold.file_id, key_of(each)) for each in rules.holds_ended_by(hold)])
    db.commit([_put_hold(db, hold), ended] if may_hold else ())
    return may_hold


def _release(db: Connection, file_id: str, task: str, only_if_due: bool) -> None:
    db.begin(filter(None, (file_id, task)), ())
    if only_if_due:
        db.commit([Write(f"{_RELEASE_ONE} AND due_at <= ?", [(file_id, task, db.now)])])
    else:
        db.commit([Write(_RELEASE_ONE, [(file_id, task)])])


def _next_released(db: Connection) -> str:
    rows = _rows(db, Query("file", "(SELECT file FROM a2a_file_holds WHERE due_at = 0 LIMIT 1) h"))
    return rows[0][0] if rows else ""


def purge(db: Connection) -> bool:
    """Delete some of what has been released, and say whether there was any."""
    if not (file_id := _next_released(db)):
        return False
    count = Query(_BLOCKS.format("f.id", 0), "a2a_files f WHERE id = ?", [file_id])
    held, counts = db.begin([file_id], [_if_held(file_id), count])
    blocks = counts[0][0] if counts else 0
    drop_holds = Write("DELETE FROM a2a_file_holds WHERE file = ? AND due_at = 0", [[file_id]])
    if held:
        db.commit([drop_holds])
    elif blocks:
        db.commit(())
        kept = max(blocks - _BLOCKS_PER_PURGE, 0)
        db.write_blocks(_DROP_BLOCKS, [file_id, kept], (blocks - kept) * BLOCK_SIZE)
    else:
        db.commit([drop_holds, Write("DELETE FROM a2a_files WHERE id = ?", [[file_id]])])
    return True
