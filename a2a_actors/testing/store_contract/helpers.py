"""Commits and checks from which the tests of the store contract are written."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

from msgspec import structs

from ...protocol.ids import Scope
from ...protocol.lifecycle import Phase
from ...protocol.log import ChunkEntry, Entry, StatusEntry
from ...protocol.types import TaskState
from ...stores.contract import Commit, PushQuota, Receipt, Store, StoredTask, TaskQuery, Verdict

ME, OTHER = "me", "other"
SCOPE = Scope("tenant", "caller")
LONG = 1000.0  # seconds: no test outlasts it
ROOMY = PushQuota(per_task=100, per_tenant=100)

_STATE_IN = (
    TaskState.UNSPECIFIED,
    TaskState.SUBMITTED,
    TaskState.WORKING,
    TaskState.INPUT_REQUIRED,
    TaskState.COMPLETED,
)


def expect(actual: object, expected: object) -> None:
    # pytest explains a failed `assert` only in modules that it has collected itself.
    if actual != expected:
        raise AssertionError(
            f"The store gave {actual!r:.2000}, and the contract asks for {expected!r:.2000}."
        )


def expect_about(due_in: float | None, seconds: float) -> None:
    """Leaves room for a slow machine, and for a lease that is not rewritten until it has aged."""
    if due_in is None or not seconds * 0.8 <= due_in <= seconds + 0.001:
        raise AssertionError(f"The store gave due_in={due_in}, and the contract asks for about {seconds}.")


def needs_sharing(store: Store) -> None:
    if not store.shared:
        import_module("pytest").skip("Only a shared store has to do this.")


def chunk(number: int) -> ChunkEntry:
    return ChunkEntry(b'"artifact"', b'"%d"' % number)


def create(task_id: str, phase: Phase = Phase.QUEUED, /, **changes: Any) -> Commit:
    """A new task with one status."""
    state, updated = changes.get("state", _STATE_IN[phase]), changes.get("updated", 1)
    due_in = LONG if phase <= Phase.RUNNING else None
    entries = (StatusEntry(state, updated),)
    commit = Commit(task_id, SCOPE, "context", 0, Phase.NEW, entries, phase, state, updated, due_in)
    return structs.replace(commit, **changes)


async def step(store: Store, task_id: str, phase: Phase, /, **changes: Any) -> Commit:
    """A commit that takes a stored task to `phase` with one more status."""
    task = await load(store, task_id)
    where = {
        "scope": task.scope,
        "context_id": task.context_id,
        "after": len(task.entries),
        "was": task.phase,
    }
    return create(task_id, phase, **{**where, "updated": task.updated + 1, **changes})


async def output(store: Store, task_id: str, entries: Sequence[Entry], /, **changes: Any) -> Commit:
    """A commit that adds chunks to a running task and changes nothing else."""
    updated = (await load(store, task_id)).updated
    return await step(store, task_id, Phase.RUNNING, entries=tuple(entries), updated=updated, **changes)


async def receipt(store: Store, commit: Commit, owner: str = ME) -> Receipt:
    [result] = await store.commit(owner, [commit])
    return result


async def verdicts(store: Store, *commits: Commit, owner: str = ME) -> list[Verdict]:
    return [result.verdict for result in await store.commit(owner, commits)]


async def apply(store: Store, *commits: Commit, owner: str = ME) -> None:
    expect(await verdicts(store, *commits, owner=owner), [Verdict.STORED] * len(commits))


async def move(store: Store, task_id: str, phase: Phase, owner: str = ME, /, **changes: Any) -> Verdict:
    return (await receipt(store, await step(store, task_id, phase, **changes), owner)).verdict


async def load(store: Store, task_id: str, after: int = 0) -> StoredTask:
    [task] = await store.load([(task_id, after)])
    if task is None:
        raise AssertionError(f"The store has no task {task_id!r:.100}.")
    return task


async def listed(store: Store, **filters: Any) -> tuple[list[str], int]:
    page = await store.list(TaskQuery(**{"scope": SCOPE, "limit": 100, **filters}))
    return [task.task_id for task in page.tasks], page.total


async def positions(store: Store, task_id: str) -> dict[str, int]:
    return {entry.id: entry.position for entry in await store.push_configs(task_id)}
