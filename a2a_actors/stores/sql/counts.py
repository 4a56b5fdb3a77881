"""Running counts, so that no listing or quota has to count rows.

No lock of `Link.begin` covers their rows. Every writer takes them in one order, tenants first and each kind
sorted, which rules out deadlock.
"""

from collections.abc import Iterator, Mapping

from .connection import Write
from .encoding import each
from .schema import COUNT_COLUMNS

_ADD = "INSERT INTO a2a_counts VALUES {rows} ON CONFLICT (key) DO UPDATE SET " + ", ".join(
    f"{column} = a2a_counts.{column} + excluded.{column}" for column in COUNT_COLUMNS
)
_ADD_CONFIGS = """INSERT INTO a2a_push_counts VALUES {rows}
    ON CONFLICT (key) DO UPDATE SET configs = a2a_push_counts.configs + excluded.configs"""
_DROP_IDLE_TENANTS = "DELETE FROM a2a_push_counts WHERE key IN (SELECT key FROM json_each(?)) AND configs = 0"


def count_configs(changes: Mapping[str, int]) -> Iterator[Write]:
    """Add to the number of live push configs of each tenant."""
    yield Write(_ADD_CONFIGS, sorted(row for row in changes.items() if row[1]))
    if shrunk := [tenant for tenant, change in changes.items() if change < 0]:
        yield Write(_DROP_IDLE_TENANTS, [[each(shrunk)]])


class Counts:
    """One write's changes to the number of tasks that each scope and each context has in each state."""

    def __init__(self) -> None:
        self.changes: dict[str, list[int]] = {}

    def move(self, scope: str, context: str, old_state: int | None, new_state: int | None) -> None:
        for key in (scope, context):
            change = self.changes.get(key) or self.changes.setdefault(key, [0] * len(COUNT_COLUMNS))
            if old_state is not None:
                change[old_state] -= 1
            if new_state is not None:
                change[new_state] += 1

    def write(self) -> Write:
        return Write(_ADD, [(key, *change) for key, change in sorted(self.changes.items())])
