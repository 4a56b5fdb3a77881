"""How many tasks each scope and each context has in each state, so that a listing need not count them."""

from .link import Write
from .schema import COUNT_COLUMNS

_ADD = "INSERT INTO a2a_counts VALUES {rows} ON CONFLICT (key) DO UPDATE SET " + ", ".join(
    f"{column} = a2a_counts.{column} + excluded.{column}" for column in COUNT_COLUMNS
)


class Counts:
    """The changes of one write."""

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
        # No lock of `Link.begin` covers a scope's row. Taking the rows in one order rules out deadlock.
        return Write(_ADD, [(key, *change) for key, change in sorted(self.changes.items())])
