"""Which tasks a listing has, as SQL that reads little more of the index than the page covers.

The indexes are ordered by state before time, so each state is asked for apart. Given `state IN (...)`,
PostgreSQL walks the whole scope until it has statistics.
"""

from ..contract import TaskQuery
from .connection import Query, Row
from .encoding import EARLIEST, LATEST, each, in_range, key_within, scope_key, to_blob
from .schema import COUNT_COLUMNS, STATES


class Selection:
    def __init__(self, query: TaskQuery) -> None:
        self._query = query
        scope = scope_key(query.scope)
        self._column, self._key = (
            ("context", key_within(scope, query.context_id)) if query.context_id else ("scope", scope)
        )
        self._states = [number for number, state in enumerate(STATES) if query.state in (None, state)]
        self._since = EARLIEST if query.updated_since is None else in_range(query.updated_since)

    def _of_each_state(self, columns: str, rest: str, *parameters: object) -> tuple[str, Row]:
        source = f"a2a_tasks WHERE {self._column} = ?"
        selects = (f"SELECT {columns} FROM {source} AND state = {state} {rest}" for state in self._states)
        return " UNION ALL ".join(selects), [self._key, *parameters] * len(self._states)

    def page(self) -> tuple[str, Row]:
        """A statement that gives the key, time and id of each task of the page, and its parameters."""
        limit, since = self._query.limit, self._since
        until, until_id = self._query.before or (LATEST, "")
        until = in_range(until)
        # The page reaches no further back than any one state would fill it. The index alone tells how far
        # that is, so the old rows of a rare state are not read only to be left out.
        filled_at = f"""SELECT updated FROM a2a_tasks WHERE {self._column} = ?
            AND state = CAST(w.key AS INTEGER) AND updated >= ? AND updated < ?
            ORDER BY updated DESC LIMIT 1 OFFSET ?"""
        oldest = f"SELECT coalesce(max(({filled_at})), ?) AS updated FROM json_each(?) w"
        of_oldest = self._key, since, until, max(limit - 1, 0), since, each(map(str, self._states))
        within = "AND updated BETWEEN (SELECT updated FROM oldest) AND ? AND (updated < ? OR id < ?)"
        rows, of_rows = self._of_each_state("key, updated, id", within, until, until, to_blob(until_id))
        sql = f"WITH oldest AS ({oldest}) SELECT * FROM ({rows}) c ORDER BY updated DESC, id DESC LIMIT ?"
        return sql, [*of_oldest, *of_rows, limit]

    def total(self) -> Query:
        """Its rows add up to the number of matches."""
        if self._query.updated_since is None:
            columns = "+".join(COUNT_COLUMNS[state] for state in self._states)
            return Query(columns, "a2a_counts WHERE key = ?", [self._key])
        counts, parameters = self._of_each_state("count(*) AS total", "AND updated >= ?", self._since)
        return Query("total", f"({counts}) c", parameters)
