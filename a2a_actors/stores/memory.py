"""A store in this process's memory.

Finished tasks leave oldest first once they pass their limits; unfinished ones never do. A context outlives
its tasks, so that its memory does, until an eighth of the room for finished tasks is full of such contexts.
No method awaits, so each is atomic.
"""

from collections import OrderedDict, deque
from collections.abc import Collection, Sequence
from typing import TypeAlias, final

import trio
from msgspec import Struct, structs

from ..limits import HandlerLimits
from ..protocol.ids import Scope
from ..protocol.lifecycle import Phase
from ..protocol.log import Entry, size_of
from ..protocol.types import TaskState
from .contract import (
    Commit,
    Mark,
    PushEntry,
    PushLease,
    PushQuota,
    Receipt,
    Record,
    Start,
    StoredContext,
    StoredTask,
    TaskPage,
    TaskQuery,
    Verdict,
)
from .memory_index import Position, newest, place, remove

_ContextKey: TypeAlias = tuple[str, str, str]

# Roughly what each costs in memory beside its content.
_ENTRY_OVERHEAD = 100
_TASK_OVERHEAD = 1000
_CONTEXT_OVERHEAD = 400
_CONFIG_OVERHEAD = 200
_RECORD_OVERHEAD = 200
_STORED = Receipt(Verdict.STORED)
_STARTED = Receipt(Verdict.STARTED)


class _Context(Struct, gc=False):
    key: _ContextKey
    positions: list[Position]
    turns: dict[str, int] | None = None  # tickets of QUEUED and RUNNING tasks, lowest first
    running: int = 0
    memory: bytes = b""
    lost_tasks: bool = False


class _Webhooks(Struct, gc=False):
    configs: dict[str, PushEntry]
    revision: int = 0
    owner: str = ""
    due_at: float | None = None


class _Task(Struct, gc=False):
    id: str
    scope: Scope
    context: _Context
    entries: list[Entry]
    position: Position | None = None
    state: TaskState = TaskState.UNSPECIFIED
    phase: Phase = Phase.NEW
    owner: str = ""
    due_at: float | None = None
    note: bytes = b""
    size: int = 0
    keys: tuple[str, ...] = ()
    webhooks: _Webhooks | None = None
    records: dict[str, Record] | None = None
    posted: int = 0
    posts_seen: int = 0


@final
class MemoryStore:
    """With `shared=True`, several runtimes in one process can use it as replicas use a database."""

    def __init__(self, limits: HandlerLimits | None = None, *, shared: bool = False) -> None:
        self.shared = shared
        self._limits = limits or HandlerLimits()
        self._tasks: dict[str, _Task] = {}
        self._contexts: dict[_ContextKey, _Context] = {}
        self._by_state: dict[Scope, dict[TaskState, list[Position]]] = {}
        self._keys: dict[tuple[Scope, str], tuple[str, bytes]] = {}
        self._live_configs: dict[str, int] = {}  # by tenant
        self._finished: deque[_Task] = deque()
        self._empty_contexts: OrderedDict[_ContextKey, None] = OrderedDict()
        self._finished_size = self._unfinished_size = self._empty_contexts_size = 0
        self._last_ticket = 0

    async def commit(self, owner: str, commits: Sequence[Commit]) -> Sequence[Receipt]:
        now = trio.current_time()
        return [self._commit(owner, commit, now) for commit in commits]

    def _commit(self, owner: str, commit: Commit, now: float) -> Receipt:
        task = self._tasks.get(commit.task_id)
        if refusal := self._refusal(task, owner, commit, now):
            return Receipt(refusal)
        if task is None:
            task = self._tasks[commit.task_id] = self._new_task(commit)
        if commit.push is not None:
            self._put_config(task, commit.push[0])
        added = sum(map(size_of, commit.entries)) + _ENTRY_OVERHEAD * len(commit.entries)
        task.entries += commit.entries
        if commit.note is not None:
            added += len(commit.note) - len(task.note)
            task.note = commit.note
        if commit.memory is not None:
            added += max(0, len(commit.memory) - len(task.context.memory))
            task.context.memory = commit.memory
        if commit.send_key is not None:
            self._keys[task.scope, commit.send_key.key] = task.id, commit.send_key.digest
            task.keys += (commit.send_key.key,)
        if commit.records or commit.drop_records:
            added += _change_records(task, commit.drop_records, commit.records)
        if commit.posted:
            task.posts_seen = commit.posted
        task.size += added
        self._unfinished_size += added
        if task.position is None or task.position[0] != commit.updated or task.state is not commit.state:
            self._reindex(task, commit)
        if task.webhooks and task.webhooks.configs and task.webhooks.due_at is None and commit.entries:
            task.webhooks.due_at = now
        task.due_at = None if commit.due_in is None else now + commit.due_in
        return self._enter_phase(task, owner, commit)

    def _refusal(self, task: _Task | None, owner: str, commit: Commit, now: float) -> Verdict | None:
        if task is None:
            if commit.was is not Phase.NEW:
                return Verdict.CONFLICT
            if self._unfinished_size >= self._limits.max_memory_unfinished_size:
                return Verdict.FULL
        elif task.phase is Phase.FINISHED or (
            commit.after is not None
            and (
                commit.after != len(task.entries)
                or commit.was is not task.phase
                or _held_by_another(task, owner, now)
            )
        ):
            return Verdict.CONFLICT
        if commit.posted is not None and commit.posted != (task.posted if task else 0):
            return Verdict.CONFLICT
        if commit.send_key is not None and (commit.scope, commit.send_key.key) in self._keys:
            return Verdict.KEY_TAKEN
        return None if commit.push is None else self._past_quota(task, commit.scope, *commit.push)

    def _new_task(self, commit: Commit) -> _Task:
        key = commit.scope.tenant, commit.scope.caller, commit.context_id
        context = self._contexts.get(key)
        if context is None:
            context = self._contexts[key] = _Context(key, [])
        elif not context.positions:
            del self._empty_contexts[key]
            self._empty_contexts_size -= _footprint(context)
        self._unfinished_size += _TASK_OVERHEAD
        return _Task(commit.task_id, commit.scope, context, [], size=_TASK_OVERHEAD)

    def _reindex(self, task: _Task, commit: Commit) -> None:
        by_state = self._by_state.setdefault(task.scope, {})
        if task.position is not None:
            remove(by_state[task.state], task.position)
            remove(task.context.positions, task.position)
        task.position = position = commit.updated, task.id
        task.state = commit.state
        place(by_state.setdefault(commit.state, []), position)
        place(task.context.positions, position)

    def _enter_phase(self, task: _Task, owner: str, commit: Commit) -> Receipt:
        context = task.context
        context.running -= task.phase is Phase.RUNNING
        phase = task.phase = commit.phase
        task.owner = owner if phase <= Phase.RUNNING else ""
        if phase is Phase.RUNNING:
            context.running += 1
            return _STORED
        if phase is Phase.QUEUED:
            turns = context.turns = context.turns or {}
            self._last_ticket += 1
            ticket = turns.setdefault(task.id, self._last_ticket)
            is_next = not context.running and next(iter(turns)) == task.id
            if not (commit.start is Start.AT_ONCE or (commit.start is Start.IN_ORDER and is_next)):
                return Receipt(Verdict.STORED, ticket)
            task.phase = Phase.RUNNING
            context.running += 1
            return _STARTED
        if context.turns:
            context.turns.pop(task.id, None)
            context.turns = context.turns or None
        if phase is Phase.FINISHED:
            self._retire(task)
        return _STORED

    def _retire(self, task: _Task) -> None:
        self._unfinished_size -= task.size
        self._finished_size += task.size
        self._finished.append(task)
        self._make_room()

    def _make_room(self) -> None:
        finished, limits = self._finished, self._limits
        while len(finished) > limits.max_memory_finished_tasks or (
            self._finished_size > limits.max_memory_finished_size and len(finished) > 1
        ):
            self._evict(finished.popleft())

    def _evict(self, task: _Task) -> None:
        assert task.position is not None
        del self._tasks[task.id]
        self._finished_size -= task.size
        by_state = self._by_state[task.scope]
        remove(by_state[task.state], task.position)
        if not any(by_state.values()):
            del self._by_state[task.scope]
        for key in task.keys:
            del self._keys[task.scope, key]
        if task.webhooks and _is_live(task):
            self._count_configs(task, -len(task.webhooks.configs))
        context = task.context
        context.lost_tasks = True
        remove(context.positions, task.position)
        if not context.positions:
            self._empty_contexts[context.key] = None
            self._empty_contexts_size += _footprint(context)
            while self._empty_contexts_size > self._limits.max_memory_finished_size // 8:
                oldest, _ = self._empty_contexts.popitem(last=False)
                self._empty_contexts_size -= _footprint(self._contexts.pop(oldest))

    async def load(self, wanted: Sequence[tuple[str, int]]) -> Sequence[StoredTask | None]:
        tasks = self._tasks
        return [_view(tasks[task_id], after) if task_id in tasks else None for task_id, after in wanted]

    async def list(self, query: TaskQuery) -> TaskPage:
        if query.context_id:
            context = self._contexts.get((query.scope.tenant, query.scope.caller, query.context_id))
            positions = context.positions if context else []
            if query.state is not None:
                positions = [p for p in positions if self._tasks[p[1]].state is query.state]
            lists = [positions]
        else:
            by_state = self._by_state.get(query.scope, {})
            lists = [positions for state, positions in by_state.items() if query.state in (None, state)]
        page, total = newest(lists, query.updated_since, query.before, query.limit)
        return TaskPage([_view(self._tasks[task_id], 0) for _, task_id in page], total)

    async def context(self, scope: Scope, context_id: str) -> StoredContext:
        context = self._contexts.get((scope.tenant, scope.caller, context_id))
        return StoredContext(context.memory, context.lost_tasks) if context else StoredContext()

    async def find_key(self, scope: Scope, key: str) -> tuple[str, bytes] | None:
        return self._keys.get((scope, key))

    async def records(self, task_id: str, prefix: str) -> Sequence[Record]:
        task = self._tasks.get(task_id)
        records = task.records.values() if task and task.records else ()
        return [record for record in records if record.key.startswith(prefix)]

    async def post(self, task_id: str, record: Record) -> Verdict:
        task = self._tasks.get(task_id)
        if task is None or task.phase is Phase.FINISHED:
            return Verdict.CONFLICT
        if task.records and record.key in task.records:
            return Verdict.KEY_TAKEN
        added = _change_records(task, (), (record,))
        task.size += added
        self._unfinished_size += added
        task.posted += 1
        return Verdict.STORED

    async def marks(self, task_ids: Sequence[str]) -> Sequence[Mark | None]:
        tasks = map(self._tasks.get, task_ids)
        return [
            Mark(len(task.entries), _push_revision(task), task.posted) if task else None for task in tasks
        ]

    async def renew(self, owner: str, task_ids: Sequence[str], lease: float) -> None:
        for task in map(self._tasks.get, task_ids):
            if task and task.owner == owner:
                task.due_at = trio.current_time() + lease

    async def due(self, limit: int) -> Sequence[str]:
        now = trio.current_time()
        overdue = sorted(
            (holder.due_at, task.id)
            for task in self._tasks.values()
            for holder in (task, task.webhooks)
            if holder and holder.due_at is not None and holder.due_at <= now
        )
        overdue += [
            (now, t.id) for t in self._tasks.values() if t.phase is Phase.RESTING and t.posted > t.posts_seen
        ]
        return tuple(dict.fromkeys(task_id for _, task_id in overdue))[:limit]

    async def wait_changed(self) -> Collection[str]:
        await trio.sleep_forever()

    async def put_push(self, task_id: str, entry: PushEntry, quota: PushQuota) -> Verdict:
        task = self._tasks.get(task_id)
        if task is None:
            return Verdict.CONFLICT
        if refusal := self._past_quota(task, task.scope, entry, quota):
            return refusal
        self._put_config(task, entry)
        self._make_room()
        return Verdict.STORED

    def _past_quota(
        self, task: _Task | None, scope: Scope, entry: PushEntry, quota: PushQuota
    ) -> Verdict | None:
        configs = task.webhooks.configs if task and task.webhooks else {}
        if entry.id in configs:
            return None
        if len(configs) >= quota.per_task:
            return Verdict.TASK_PUSH_QUOTA
        is_full = self._live_configs.get(scope.tenant, 0) >= quota.per_tenant
        return Verdict.TENANT_PUSH_QUOTA if is_full and (task is None or _is_live(task)) else None

    def _put_config(self, task: _Task, entry: PushEntry) -> None:
        webhooks = task.webhooks = task.webhooks or _Webhooks({})
        if entry.id in webhooks.configs:
            self._account_for(task, webhooks.configs[entry.id], -1)
        self._account_for(task, entry, 1)
        webhooks.configs[entry.id] = structs.replace(entry, position=len(task.entries))
        webhooks.revision += 1

    async def delete_push(self, task_id: str, config_id: str) -> None:
        task = self._tasks.get(task_id)
        if task and task.webhooks and (entry := task.webhooks.configs.pop(config_id, None)):
            self._account_for(task, entry, -1)
            task.webhooks.revision += 1

    def _account_for(self, task: _Task, entry: PushEntry, sign: int) -> None:
        added = sign * (_CONFIG_OVERHEAD + len(entry.id) + len(entry.config))
        task.size += added
        if task.phase is Phase.FINISHED:
            self._finished_size += added
        else:
            self._unfinished_size += added
        if _is_live(task):
            self._count_configs(task, sign)

    def _count_configs(self, task: _Task, change: int) -> None:
        if total := self._live_configs.pop(task.scope.tenant, 0) + change:
            self._live_configs[task.scope.tenant] = total

    async def push_configs(self, task_id: str) -> Sequence[PushEntry]:
        task = self._tasks.get(task_id)
        configs = task.webhooks.configs if task and task.webhooks else {}
        return [configs[config_id] for config_id in sorted(configs)]

    async def lease_push(self, owner: str, leases: Sequence[PushLease]) -> Sequence[bool]:
        return [self._lease_push(owner, lease, trio.current_time()) for lease in leases]

    def _lease_push(self, owner: str, lease: PushLease, now: float) -> bool:
        task = self._tasks.get(lease.task_id)
        if task is None:
            return False
        webhooks = task.webhooks = task.webhooks or _Webhooks({})
        if _held_by_another(webhooks, owner, now):
            return False
        configs = webhooks.configs
        for config_id, position in lease.positions:
            if config_id in configs and configs[config_id].position < position:
                configs[config_id] = structs.replace(configs[config_id], position=position)
        rests = lease.release and all(config.position >= len(task.entries) for config in configs.values())
        webhooks.owner = "" if lease.release else owner
        was_live = _is_live(task)
        webhooks.due_at = None if rests else now + lease.due_in
        self._count_configs(task, len(configs) * (_is_live(task) - was_live))
        return True


def _change_records(task: _Task, dropped: tuple[str, ...], added: Sequence[Record]) -> int:
    """Returns by how much the task has grown."""
    records = task.records = task.records or {}
    growth = 0
    for key in [key for key in records if key.startswith(dropped)] if dropped else ():
        growth -= _RECORD_OVERHEAD + len(key) + len(records.pop(key).value)
    for record in added:
        if record.key not in records:
            records[record.key] = record
            growth += _RECORD_OVERHEAD + len(record.key) + len(record.value)
    return growth


def _is_live(task: _Task) -> bool:
    """Whether its configs count for its tenant."""
    return task.phase is not Phase.FINISHED or (
        task.webhooks is not None and task.webhooks.due_at is not None
    )


def _held_by_another(holder: _Task | _Webhooks, owner: str, now: float) -> bool:
    return holder.owner not in ("", owner) and holder.due_at is not None and holder.due_at > now


def _footprint(context: _Context) -> int:
    return _CONTEXT_OVERHEAD + len(context.memory) + sum(map(len, context.key))


def _push_revision(task: _Task) -> int:
    return task.webhooks.revision if task.webhooks else 0


def _view(task: _Task, after: int) -> StoredTask:
    assert task.position is not None
    return StoredTask(
        task.id,
        task.scope,
        task.context.key[2],
        task.phase,
        task.state,
        task.position[0],
        task.owner,
        None if task.due_at is None else task.due_at - trio.current_time(),
        task.note,
        _push_revision(task),
        tuple(task.entries[after:]),
        task.posted,
        task.posts_seen,
    )
