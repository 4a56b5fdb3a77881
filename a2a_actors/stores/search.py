"""Searches across callers and tenants, for operators. The built-in stores offer them beside the contract."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from msgspec import Struct

from ..protocol.ids import Scope
from ..protocol.types import TaskState
from .contract import StoredTask

# Runtimes look for due tasks every second, so one that has been due for this long is being left alone.
OVERDUE = 5


class Selection(Struct, frozen=True, kw_only=True):
    """Whose data. None matches any, and the empty name is that of no tenant or of an anonymous caller."""

    tenant: str | None = None
    caller: str | None = None
    context_id: str | None = None

    def covers(self, scope: Scope, context_id: str) -> bool:
        return (
            self.tenant in (None, scope.tenant)
            and self.caller in (None, scope.caller)
            and self.context_id in (None, context_id)
        )


class Search(Struct, frozen=True, kw_only=True):
    limit: int
    selection: Selection = Selection()
    task_id: str | None = None
    state: TaskState | None = None
    since: int | None = None  # inclusive, on `updated`
    before: tuple[int, str] | None = None  # the (updated, task_id) at which the last page ended
    only_stuck: bool = False  # held or overdue


class Found(Struct, frozen=True):
    task: StoredTask  # of its entries, a store need give only the last status, and that only if it is small
    replica: str = ""  # the host and process that hold its turn, if the store knows of them
    is_overdue: bool = False  # its lease, its timeout or a post has been due for more than OVERDUE


@runtime_checkable
class Searchable(Protocol):
    async def search(self, search: Search) -> Sequence[Found]:
        """The latest `updated` first."""
