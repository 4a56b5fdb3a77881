"""What the page reads and does, as JSON. Every view keeps to its viewer's scope."""

from collections.abc import Awaitable, Callable, Mapping
from datetime import UTC, datetime, timedelta
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

from msgspec import Raw, Struct, structs

from ...actors.inspection import actor_tree
from ...admin.task_admin import TaskAdmin
from ...protocol.errors import InvalidParams, PermissionDenied, TaskNotFound
from ...protocol.ids import Scope
from ...protocol.log import StatusEntry, TaskLog, encode_events, encode_message
from ...protocol.types import TaskState
from ...runtime.embedded import Runtime

Query: TypeAlias = Mapping[str, str]

_STATES = MappingProxyType({str(state): state for state in TaskState})
_MOST_DIGITS = 9


class Viewer(Struct, frozen=True):
    runtime: Runtime
    scope: Scope | None  # None for an operator, who sees every caller's tasks
    has_key: bool  # the viewer has shown the key that only the server's own user was given
    is_stranger: bool = False  # strangers share one scope, so a list would show them each other's tasks

    @property
    def admin(self) -> TaskAdmin:
        return TaskAdmin(self.runtime, self.scope)


async def _actors(viewer: Viewer, _: Query) -> object:
    return await actor_tree(viewer.runtime.service.system, None if viewer.is_stranger else viewer.scope)


async def _tasks(viewer: Viewer, query: Query) -> object:
    if viewer.is_stranger:
        raise PermissionDenied("Anonymous callers cannot list tasks. Sign in.")
    if "state" in query and query["state"] not in _STATES:
        raise InvalidParams(f"state must be one of {', '.join(_STATES)}.")
    within = _number(query, "within")
    page = await viewer.admin.tasks(
        caller=query.get("caller"),
        tenant=query.get("tenant"),
        context_id=query.get("context"),
        state=_STATES.get(query.get("state", "")),
        since=datetime.now(UTC) - timedelta(seconds=within) if within else None,
        stuck="stuck" in query,
        page_token=query.get("page", ""),
    )
    if viewer.has_key:
        return page
    return structs.replace(page, tasks=tuple(structs.replace(row, replica="") for row in page.tasks))


async def _events(viewer: Viewer, query: Query) -> object:
    """A task's events after the given number, each with the caller's message that came with it."""
    task_id = query.get("task", "")
    task = await viewer.runtime.service.system.store.load(task_id, _number(query, "after"))
    if task is None or viewer.scope not in (None, task.scope):
        raise TaskNotFound.of(task_id)
    log = TaskLog(task_id, task.context_id, task.entries)
    events: list[dict[str, Raw]] = []
    for entry, event in zip(log.entries, encode_events(log), strict=True):
        events.append({"event": Raw(event)})
        if type(entry) is StatusEntry and entry.received:
            events[-1]["received"] = Raw(encode_message(log, entry))
    owner = {"tenant": task.scope.tenant, "caller": task.scope.caller, "context": task.context_id}
    return {"owner": owner, "events": events}


async def _report(viewer: Viewer, query: Query) -> object:
    report = await viewer.admin.show(query.get("task", ""))
    # The page has the content from the events already.
    return structs.replace(report, task=structs.replace(report.task, artifacts=(), history=()))


async def _retry(viewer: Viewer, query: Query) -> object:
    return {"id": (await viewer.admin.retry(query.get("task", ""), from_step=query.get("from"))).id}


async def _cancel(viewer: Viewer, query: Query) -> object:
    return {"id": (await viewer.admin.cancel(query.get("task", ""))).id}


def _number(query: Query, name: str) -> int:
    text = query.get(name, "0")
    if not (text.isascii() and text.isdigit() and len(text) <= _MOST_DIGITS):
        raise InvalidParams(f"{name} must be a whole number of up to {_MOST_DIGITS} digits.")
    return int(text)


class View(NamedTuple):
    method: str
    run: Callable[[Viewer, Query], Awaitable[Any]]
    needs_key: bool = False  # it shows or does more than A2A lets a caller


VIEWS = MappingProxyType(
    {
        "actors": View("GET", _actors),
        "tasks": View("GET", _tasks),
        "events": View("GET", _events),
        "report": View("GET", _report, needs_key=True),
        "retry": View("POST", _retry, needs_key=True),
        "cancel": View("POST", _cancel, needs_key=True),
    }
)
