"""Counts, reads and erases all that a store holds of a caller, a tenant or a context.

A task goes in one transaction with its context's memory, under the locks that a commit takes. A later commit
finds no task and is refused whole, so it brings nothing back.
"""

import time
from collections.abc import AsyncIterator, Callable
from itertools import accumulate
from typing import TypeVar, TypeVarTuple, final

import trio

from ....protocol.errors import Unavailable
from ....protocol.ids import Scope
from ...search import Selection
from ..connection import Connection, Query, Write
from ..encoding import each, text_from_hex, unpack_names
from ..files import RELEASE_FILES, purge
from ..log_reads import log_size
from ..pool import Pool
from ..reads import IN_KEYS
from ..retention import delete_tasks
from ..transaction import Transaction
from .matching import Condition, in_context, indexed

T = TypeVar("T")
Args = TypeVarTuple("Args")

_ROWS_PER_BATCH = 100
_BYTES_PER_BATCH = 2 * 1024 * 1024
# How many tasks may arrive during an erasure before it gives up on catching them.
_MOST_LATECOMERS = 1000
# SQLite has no queue for its write lock, so others need a gap in which to take it.
_SHORTEST_PAUSE = 0.005

_TASK_SIZE = f"""coalesce({log_size(with_chunks=True)}, 0)
    + coalesce((SELECT sum(length(r.value)) FROM a2a_records r WHERE r.task = n.key), 0)"""
_DELETE_CONTEXTS = f"DELETE FROM a2a_contexts WHERE key {IN_KEYS}"
_COUNT_ERASURE = """INSERT INTO a2a_erasures VALUES (1, 1)
    ON CONFLICT (only_row) DO UPDATE SET batches = a2a_erasures.batches + 1"""


@final
class UserData:
    def __init__(self, writer: Pool[Connection], readers: Pool[Connection]) -> None:
        self._writer = writer
        self._readers = readers

    async def count_tasks(self, selection: Selection) -> dict[Scope, int]:
        return await self._readers.run(_count_tasks, selection)

    async def task_ids(self, selection: Selection) -> list[str]:
        """All at one instant, so that a task that changes meanwhile is neither missed nor met twice."""
        return await self._readers.run(_task_ids, selection)

    async def memories(self, selection: Selection) -> AsyncIterator[tuple[Scope, str, bytes]]:
        """The scope, id and memory of each context that has any, also of those whose tasks have gone."""
        async for keys in self._contexts(selection):
            for key in keys:
                if found := await self._readers.run(_memory, key):
                    yield found

    async def file_ids(self, selection: Selection) -> list[str]:
        return await self._readers.run(_file_ids, selection)

    async def erase(self, selection: Selection) -> int:
        """Returns the number of tasks."""
        # Contexts go first, or a task that came later could read the memory of one whose tasks had gone.
        async for keys in self._contexts(selection):
            await self._write_gently(_delete_contexts, keys)
        most, erased = sum((await self.count_tasks(selection)).values()) + _MOST_LATECOMERS, 0
        tasks = await self._readers.run(indexed, selection)
        while batch := await self._readers.run(_next_batch, tasks):
            if erased > most:
                raise Unavailable(
                    f"{erased:,} tasks were erased, but new ones keep coming. Revoke the caller's "
                    "credentials, and erase again."
                )
            erased += await self._write_gently(_delete_batch, batch)
        # Retention may have taken a task meanwhile, and marked its context.
        async for keys in self._contexts(selection):
            await self._write_gently(_delete_contexts, keys)
        # A context's files went with its tasks. A caller also has uploads that no task holds yet.
        if selection.context_id is None:
            file_ids = await self.file_ids(selection)
            for start in range(0, len(file_ids), _ROWS_PER_BATCH):
                await self._write_gently(_release_files, file_ids[start : start + _ROWS_PER_BATCH])
        while await self._write_gently(_purge_files):
            pass
        return erased

    async def wipe(self, *, vacuum: bool | None) -> bool:
        return await self._writer.run(lambda db: db.wipe(vacuum=vacuum))

    async def _contexts(self, selection: Selection) -> AsyncIterator[list[str]]:
        keys = [""]
        while keys := await self._readers.run(_next_contexts, selection, keys[-1]):
            yield keys

    async def _write_gently(self, write: Callable[[Connection, *Args], T], *args: *Args) -> T:
        """Leaves the store to others for at least as long as the write took."""
        started = trio.current_time()
        result = await self._writer.run(write, *args)
        await self._writer.run(lambda db: db.checkpoint())
        await trio.sleep(max(trio.current_time() - started, _SHORTEST_PAUSE))
        return result


def _count_tasks(db: Connection, selection: Selection) -> dict[Scope, int]:
    sql, parameters = indexed(db, selection)
    names = "(SELECT hex(t.names) FROM a2a_tasks t WHERE t.scope = g.scope LIMIT 1)"
    # The expression keeps a planner from walking all scopes in order to spare itself a sort.
    groups = f"(SELECT scope || '' AS scope, count(*) AS tasks FROM a2a_tasks WHERE {sql} GROUP BY 1) g"
    [rows] = db.read([Query(f"{names}, tasks", groups, parameters)])
    return {unpack_names(names)[0]: tasks for names, tasks in rows}


def _task_ids(db: Connection, selection: Selection) -> list[str]:
    sql, parameters = indexed(db, selection)
    [rows] = db.read([Query("hex(id)", f"a2a_tasks WHERE {sql}", parameters)])
    return sorted(text_from_hex(task_id) for [task_id] in rows)


def _memory(db: Connection, key: str) -> tuple[Scope, str, bytes] | None:
    """A key spells out the usual names. For any other it has a digest, and only a task has the name."""
    names = "(SELECT hex(t.names) FROM a2a_tasks t WHERE t.context = c.key LIMIT 1)"
    rows = db.fetch(Query(f"{names}, memory", "a2a_contexts c WHERE key = ? AND length(memory) > 0", [key]))
    if not rows:
        return None
    [[names, memory]], (context_id, tenant, caller) = rows, key.split(" ")
    return (*unpack_names(names), memory) if names else (Scope(tenant, caller), context_id, memory)


def _file_ids(db: Connection, selection: Selection) -> list[str]:
    sql, parameters = indexed(db, selection, "a2a_files")
    if selection.context_id is None:
        query = Query("id", f"a2a_files WHERE {sql}", parameters)
    else:
        query = Query(
            "file", f"a2a_tasks t CROSS JOIN a2a_file_holds h WHERE {sql} AND task = key", parameters
        )
    return sorted({file_id for [file_id] in db.read([query])[0]})


def _release_files(db: Connection, file_ids: list[str]) -> None:
    db.begin(file_ids, ())
    db.commit([Write(RELEASE_FILES, [[each(file_ids)]])])


def _purge_files(db: Connection) -> bool:
    """Each step is a short transaction. Several share a pause, because most files are small."""
    until = time.monotonic() + _SHORTEST_PAUSE
    while purge(db):
        if time.monotonic() > until:
            return True
    return False


def _next_contexts(db: Connection, selection: Selection, after: str) -> list[str]:
    sql, parameters = in_context("key", selection) & Condition("key > ?", [after])
    source = f"(SELECT key FROM a2a_contexts WHERE {sql} ORDER BY key LIMIT {_ROWS_PER_BATCH}) c"
    [rows] = db.read([Query("key", source, parameters)])
    return sorted(key for [key] in rows)


def _delete_contexts(db: Connection, keys: list[str]) -> None:
    db.begin(keys, ())
    db.commit([Write(_DELETE_CONTEXTS, [[each(keys)]])])


def _next_batch(db: Connection, tasks: Condition) -> list[tuple[str, str, str]]:
    """The key, the context's key and the id of some tasks. The index gives those with a turn early."""
    source = f"(SELECT key, context, id FROM a2a_tasks WHERE {tasks.sql} LIMIT {_ROWS_PER_BATCH}) n"
    [rows] = db.read([Query(f"key, context, hex(id), {_TASK_SIZE}", source, tasks.parameters)])
    sizes_before = accumulate((row[3] for row in rows), initial=0)
    return [
        (key, context, text_from_hex(task_id))
        for (key, context, task_id, _), size in zip(rows, sizes_before, strict=False)
        if size < _BYTES_PER_BATCH
    ]


def _delete_batch(db: Connection, batch: list[tuple[str, str, str]]) -> int:
    keys, contexts, task_ids = zip(*batch, strict=True)
    transaction = Transaction(db, keys, {}, contexts)
    tasks = [task for task in transaction.tasks.values() if task.state is not None]
    delete_tasks(transaction, tasks)
    transaction.writes[_DELETE_CONTEXTS].append([each(contexts)])
    transaction.writes[_COUNT_ERASURE].append(())
    transaction.changed += task_ids
    transaction.commit()
    return len(tasks)
