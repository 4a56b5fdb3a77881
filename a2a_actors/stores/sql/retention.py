"""Deletes what is older than the retention, a little at a time so that commits go on in between.

Candidates are found without a lock, so a store with nothing to delete writes nothing. They are read again
under locks, because any number of replicas may sweep at once.
"""

from itertools import accumulate

from .connection import Link, Query, Write
from .counts import Counts
from .encoding import each, microseconds
from .reads import TASKS, rows_by_key
from .schema import COUNT_COLUMNS

_ROWS_PER_SWEEP = 100
_EVENTS_PER_SWEEP = 20_000

_IN_KEYS = "IN (SELECT key FROM json_each(?))"
_IS_DONE = "phase = 4 AND push_due_at IS NULL"
_OLD_TASKS = f"""(SELECT key, context, last_event FROM a2a_tasks
    WHERE {_IS_DONE} AND updated < clock() - ? ORDER BY updated LIMIT ?) t"""
_OLD_CONTEXTS = "(SELECT key FROM a2a_contexts WHERE swept_at < clock() - ? ORDER BY swept_at LIMIT ?) c"
_MARK_CONTEXTS = """INSERT INTO a2a_contexts (key, lost_tasks, swept_at) VALUES {rows}
    ON CONFLICT (key) DO UPDATE SET lost_tasks = 1, swept_at = excluded.swept_at"""
_DROP_EMPTY_COUNTS = f"DELETE FROM a2a_counts WHERE key {_IN_KEYS} AND {'+'.join(COUNT_COLUMNS)} = 0"


def sweep(link: Link, retention: float) -> bool:
    """Delete some tasks and contexts, and say whether there were any."""
    age = microseconds(retention)
    return _sweep_tasks(link, age) | _sweep_contexts(link, age)


def _sweep_tasks(link: Link, age: int) -> bool:
    [old] = link.read([Query("key, context, last_event", _OLD_TASKS, [age, _ROWS_PER_SWEEP])])
    if not old:
        return False
    events_before = accumulate((row[2] for row in old), initial=0)
    old = [row for row, events in zip(old, events_before, strict=False) if events < _EVENTS_PER_SWEEP]
    locks = (name for key, context, _ in old for name in (key, context))
    columns = "t.key, t.scope, t.context, t.state"
    [tasks] = link.begin(locks, [Query(columns, f"{TASKS} AND {_IS_DONE}", [each(row[0] for row in old)])])
    counts = Counts()
    for _, scope, context, state in tasks:
        counts.move(scope, context, state, None)
    keys = [[each(row[0] for row in tasks)]]
    link.commit(
        [
            Write(f"DELETE FROM a2a_tasks WHERE key {_IN_KEYS}", keys),
            Write(f"DELETE FROM a2a_log WHERE task {_IN_KEYS}", keys),
            Write(f"DELETE FROM a2a_send_keys WHERE task {_IN_KEYS}", keys),
            Write(f"DELETE FROM a2a_push_configs WHERE task {_IN_KEYS}", keys),
            Write(f"DELETE FROM a2a_records WHERE task {_IN_KEYS}", keys),
            Write(f"DELETE FROM a2a_posts WHERE task {_IN_KEYS}", keys),
            Write(_MARK_CONTEXTS, [(context, 1, link.now) for context in {row[2] for row in tasks}]),
            counts.write(),
            Write(_DROP_EMPTY_COUNTS, [[each(counts.changes)]]),
        ]
    )
    return True


def _sweep_contexts(link: Link, age: int) -> bool:
    """A context goes one retention after its last task did. One that has tasks is marked when they go."""
    [old] = link.read([Query("key", _OLD_CONTEXTS, [age, _ROWS_PER_SWEEP])])
    if not old:
        return False
    keys = [key for [key] in old]
    columns = "t.key, (SELECT 1 FROM a2a_counts c WHERE c.key = t.key)"
    still_old = f"{rows_by_key('a2a_contexts')} AND t.swept_at < clock() - ?"
    [contexts] = link.begin(keys, [Query(columns, still_old, [each(keys), age])])
    unused = each(key for key, has_tasks in contexts if not has_tasks)
    in_use = each(key for key, has_tasks in contexts if has_tasks)
    link.commit(
        [
            Write(f"DELETE FROM a2a_contexts WHERE key {_IN_KEYS}", [[unused]]),
            Write(f"UPDATE a2a_contexts SET swept_at = NULL WHERE key {_IN_KEYS}", [[in_use]]),
        ]
    )
    return True
