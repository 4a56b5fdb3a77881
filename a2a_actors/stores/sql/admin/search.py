"""Finds the latest tasks that match an operator's filters.

A search is the union of a few walks. Each follows one index, and where that index is in order of time, it
stops after one page.
"""

from collections.abc import Iterator

from ...search import OVERDUE, Found, Search, Selection
from ..connection import Connection, Query, Row
from ..encoding import (
    EARLIEST,
    LATEST,
    from_hex,
    in_range,
    key_of,
    microseconds,
    text_from_hex,
    unpack_entries,
)
from ..liveness.holders import runtime_of
from ..reads import HEAD_COLUMNS, stored_task
from ..schema import STATES
from .matching import Condition, in_context, in_scope, scopes_of

_MOST_KEYS = 8
_FEW_TASKS = 5000  # It is quicker to sort so many than to look for them among all.
_LARGEST_STATUS = 16 * 1024

_LATE = f"clock() - {microseconds(OVERDUE)}"
_IS_OVERDUE = f"""CASE WHEN t.due_at < {_LATE}
    OR (SELECT p.due_at FROM a2a_posts p WHERE p.task = t.key) < {_LATE} THEN 1 ELSE 0 END"""
_REPLICA = f"(SELECT hex(r.name) FROM a2a_runtimes r WHERE r.id = {runtime_of('t.holder')})"
_LAST_STATUSES = f"""(SELECT CASE WHEN length(l.statuses) <= {_LARGEST_STATUS} THEN hex(l.statuses) END
    FROM a2a_log l WHERE l.task = t.key AND l.has_status = 1 ORDER BY l.last_event DESC LIMIT 1)"""


def _fenced(source: str) -> str:
    """The limit keeps both planners from pushing the filters in, which could make them pick another index."""
    return f"(SELECT t.key, t.scope, t.context, t.state, t.updated FROM {source} LIMIT {LATEST}) f"


_WITH_TURN = _fenced("a2a_tasks t WHERE t.ticket IS NOT NULL")
_STUCK = (
    _fenced(f"a2a_tasks t WHERE t.due_at < {_LATE}"),
    *(
        _fenced(f"(SELECT task FROM {rows} LIMIT {LATEST}) r CROSS JOIN a2a_tasks t WHERE t.key = r.task")
        for rows in ("a2a_records WHERE key = 'held'", f"a2a_posts WHERE due_at < {_LATE}")
    ),
)


def _walks(db: Connection, search: Search) -> Iterator[tuple[str, Condition]]:
    selection = search.selection
    states = [n for n, state in enumerate(STATES) if n and search.state in (None, state)]
    if search.only_stuck:
        states = [n for n in states if not STATES[n].is_finished]
    of_each_state = [Condition(f"state = {state}") for state in states]
    # The sum keeps an index on the state from looking useful.
    in_states = Condition(f"state + 0 IN ({', '.join(map(str, states)) or 0})")
    matches = in_context("context", selection) & in_states
    if search.task_id is not None:
        yield "a2a_tasks", Condition("key = ?", [key_of(search.task_id)]) & matches
    elif search.only_stuck:
        yield from ((source, matches) for source in _STUCK)
    elif (exact := _exact_keys(db, selection)) is not None:
        yield from (("a2a_tasks", key & each) for key in exact for each in of_each_state)
    elif selection.context_id is not None:
        yield "a2a_tasks", matches
    elif selection.tenant is not None and _has_few_tasks(db, selection):
        yield "a2a_tasks", in_scope(selection) & in_states
    else:
        yield _WITH_TURN, matches
        at_rest = Condition("phase >= 3") & in_scope(selection)
        yield from (("a2a_tasks", at_rest & each) for each in of_each_state)


def _exact_keys(db: Connection, selection: Selection) -> list[Condition] | None:
    """The contexts or scopes of the selection, if they are few enough to walk one by one."""
    if selection.context_id is not None:
        # Scopes are counted in the same table, but their keys have only two parts.
        sql, parameters = in_context("key", selection) & Condition("key LIKE ?", ["% % %"])
        source = f"(SELECT key FROM a2a_counts WHERE {sql} LIMIT {_MOST_KEYS + 1}) c"
        column, keys = "context", [key for [key] in db.read([Query("key", source, parameters)])[0]]
    elif selection.caller is not None:
        column, keys = "scope", scopes_of(db, selection.caller, selection.tenant)
    else:
        return None
    return [Condition(f"{column} = ?", [key]) for key in keys] if len(keys) <= _MOST_KEYS else None


def _has_few_tasks(db: Connection, selection: Selection) -> bool:
    sql, parameters = in_scope(selection)
    source = f"(SELECT 1 FROM a2a_tasks WHERE {sql} ORDER BY scope LIMIT 1 OFFSET {_FEW_TASKS}) t"
    return not db.read([Query("1", source, parameters)])[0]


def search_tasks(db: Connection, runtime: str, search: Search) -> list[Found]:
    since = EARLIEST if search.since is None else in_range(search.since)
    until, until_id = search.before or (LATEST, "")
    in_page = Condition(
        "updated BETWEEN ? AND ? AND (updated < ? OR key < ?)",
        [since, in_range(until), in_range(until), key_of(until_id)],
    )
    walks = [(source, condition & in_page) for source, condition in _walks(db, search)]
    if not walks:
        return []
    newest = f"ORDER BY updated DESC, key DESC LIMIT {search.limit:d}"
    pages = " UNION ".join(
        f"SELECT * FROM (SELECT key, updated FROM {source} WHERE {condition.sql} {newest}) w"
        for source, condition in walks
    )
    query = Query(
        f"{_REPLICA}, {_IS_OVERDUE}, {_LAST_STATUSES}, {HEAD_COLUMNS}, 0",
        f"(SELECT key FROM ({pages}) u {newest}) n CROSS JOIN a2a_tasks t WHERE t.key = n.key",
        [value for _, condition in walks for value in condition.parameters],
    )
    [rows] = db.read([query])
    found = [_found(row, db.now, runtime) for row in rows]
    return sorted(found, key=lambda each: (each.task.updated, key_of(each.task.task_id)), reverse=True)


def _found(row: Row, now: int, runtime: str) -> Found:
    replica, is_overdue, statuses, *head = row
    entries = unpack_entries([from_hex(statuses)] if statuses else (), (), 0)
    return Found(stored_task(head, entries[-1:], now, runtime), text_from_hex(replica), bool(is_overdue))
