"""A selection as conditions on keys.

LIKE is no use here, because SQLite's ignores case and keys may hold its wildcard `_`.
"""

from typing import NamedTuple

from ...search import Selection
from ..connection import Connection, Query, Row
from ..encoding import each, key_of
from ..reads import IN_KEYS

# A scope's key starts with its tenant's, so this steps from tenant to tenant along the index. "!" is the
# character after the space.
_SCOPES_OF_CALLER = """(WITH RECURSIVE tenants (first_scope) AS (
        SELECT min(scope) FROM {table}
        UNION ALL SELECT (
            SELECT min(scope) FROM {table}
            WHERE scope > substr(first_scope, 1, instr(first_scope, ' ') - 1) || '!'
        ) FROM tenants WHERE first_scope IS NOT NULL
    )
    SELECT (
        SELECT scope FROM {table} WHERE scope = substr(first_scope, 1, instr(first_scope, ' ')) || ? LIMIT 1
    ) AS scope FROM tenants) s"""


class Condition(NamedTuple):
    sql: str = "1 = 1"
    parameters: Row = ()

    def __and__(self, other: "Condition") -> "Condition":
        return Condition(f"{self.sql} AND {other.sql}", [*self.parameters, *other.parameters])


def starts_with(column: str, name: str) -> Condition:
    return Condition(f"{column} >= ? AND {column} < ?", [f"{key_of(name)} ", f"{key_of(name)}!"])


def _ends_with(column: str, name: str) -> Condition:
    suffix = f" {key_of(name)}"
    return Condition(f"substr({column}, length({column}) - ?) = ?", [len(suffix) - 1, suffix])


def in_scope(selection: Selection) -> Condition:
    """On the column `scope`. Only a tenant narrows the walk of an index."""
    condition = Condition() if selection.tenant is None else starts_with("scope", selection.tenant)
    return condition if selection.caller is None else condition & _ends_with("scope", selection.caller)


def in_context(column: str, selection: Selection) -> Condition:
    """On a column of contexts' keys. Only a context narrows the walk of an index."""
    tenant, caller, context_id = selection.tenant, selection.caller, selection.context_id
    if tenant is not None and caller is not None and context_id is not None:
        return Condition(f"{column} = ?", [" ".join(map(key_of, (context_id, tenant, caller)))])
    condition = Condition() if context_id is None else starts_with(column, context_id)
    if tenant is not None:
        condition &= Condition(f"instr({column}, ?) > 0", [f" {key_of(tenant)} "])
    return condition if caller is None else condition & _ends_with(column, caller)


def scopes_of(db: Connection, caller: str, tenant: str | None, table: str = "a2a_tasks") -> list[str]:
    """The keys of the caller's scopes. Without a tenant, this costs two probes for each tenant."""
    if tenant is not None:
        return [f"{key_of(tenant)} {key_of(caller)}"]
    source = _SCOPES_OF_CALLER.format(table=table)
    [rows] = db.read([Query("scope", f"{source} WHERE scope IS NOT NULL", [key_of(caller)])])
    return [scope for [scope] in rows]


def indexed(db: Connection, selection: Selection, table: str = "a2a_tasks") -> Condition:
    """Finds the selection's rows through an index on `context` or `scope`, in no order."""
    if selection.context_id is not None:
        return in_context("context", selection)
    if selection.caller is None:
        return in_scope(selection)
    return Condition(f"scope {IN_KEYS}", [each(scopes_of(db, selection.caller, selection.tenant, table))])
