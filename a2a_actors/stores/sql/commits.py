"""A batch of commits: read what they depend on under locks, decide here, write the result.

The number of statements does not grow with the batch. A commit that only adds chunks writes one row of
the log and nothing else, until its lease has aged.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct

from ...protocol.lifecycle import Phase
from ..contract import Commit, Receipt, Record, Start, Verdict
from .connection import Link, Query, Row, Write
from .counts import Counts
from .encoding import (
    LogRow,
    each,
    from_hex,
    key_of,
    key_within,
    microseconds,
    pack_entries,
    pack_names,
    prefix_range,
    scope_key,
    tenant_key,
    to_blob,
)
from .push import Puts, is_held_by_another
from .reads import LAST_EVENT, POSTS, TASKS, rows_by_key
from .schema import STATES

_NEW, _QUEUED, _RUNNING, _RESTING, _FINISHED = map(int, Phase)
_STORED, _STARTED = Receipt(Verdict.STORED), Receipt(Verdict.STARTED)

# A lease is rewritten once this share of it has passed.
_LEASE_SLACK = 0.1

_HEAD = f"""t.key, t.scope, t.context, t.phase, t.state, t.updated, {LAST_EVENT}, hex(t.owner), t.due_at,
    t.ticket, t.push_configs, t.push_due_at, {POSTS}"""
_TURNS = "FROM a2a_tasks t WHERE t.context = w.key AND t.ticket IS NOT NULL"
_OUTSIDE_BATCH = "t.key NOT IN (SELECT key FROM json_each(?))"
_QUEUE = f"""w.key,
    (SELECT 1 {_TURNS} AND t.phase = {_RUNNING} AND {_OUTSIDE_BATCH} LIMIT 1),
    (SELECT t.ticket {_TURNS} AND t.phase = {_QUEUED} AND {_OUTSIDE_BATCH} ORDER BY t.ticket LIMIT 1),
    (SELECT max(t.ticket) {_TURNS} AND t.phase = {_QUEUED}),
    (SELECT max(t.ticket) {_TURNS} AND t.phase = {_RUNNING})"""
_BUSY_CONTEXTS = f"json_each(?) w WHERE EXISTS (SELECT 1 {_TURNS} AND t.phase IN ({_QUEUED}, {_RUNNING}))"
_SEND_KEYS = rows_by_key("a2a_send_keys")

_PUT_TASKS = """INSERT INTO a2a_tasks
    (key, scope, context, phase, state, updated, last_event, owner, due_at, ticket, id, names, note)
    VALUES {rows} ON CONFLICT (key) DO UPDATE SET phase = excluded.phase, state = excluded.state,
    updated = excluded.updated, last_event = excluded.last_event, owner = excluded.owner,
    due_at = excluded.due_at, ticket = excluded.ticket, note = coalesce(excluded.note, a2a_tasks.note)"""
_PUT_MEMORY = """INSERT INTO a2a_contexts (key, memory) VALUES {rows}
    ON CONFLICT (key) DO UPDATE SET memory = excluded.memory"""
_DROP_RECORDS = "DELETE FROM a2a_records WHERE task = ? AND key >= ? AND key < ?"
_ADD_RECORDS = "INSERT INTO a2a_records (task, key, value) VALUES {rows} ON CONFLICT (task, key) DO NOTHING"
_PUT_POSTS = """INSERT INTO a2a_posts VALUES {rows} ON CONFLICT (task)
    DO UPDATE SET posted = excluded.posted, seen = excluded.seen, due_at = excluded.due_at"""
_RENEW = "UPDATE a2a_tasks SET due_at = ? WHERE key IN (SELECT key FROM json_each(?)) AND owner = ?"
_WAKE_PUSH = "UPDATE a2a_tasks SET push_due_at = ? WHERE key IN (SELECT key FROM json_each(?))"


class _Head(Struct, gc=False):
    """A task's row, in the order of `_HEAD`."""

    key: str
    scope: str
    context: str
    phase: int = _NEW
    state: int | None = None
    updated: int = 0
    last_event: int = 0
    owner: str = ""
    due_at: int | None = None
    ticket: int | None = None
    push_configs: int = 0
    push_due_at: int | None = None
    posted: int = 0
    posts_seen: int = 0


class _Queue(Struct, gc=False):
    """A context's turns: those of the batch one by one, and the rest in summary."""

    heads: list[_Head]
    other_is_running: bool = False
    first_other_ticket: int | None = None
    last_ticket: int = 0

    def may_start(self, ticket: int) -> bool:
        if self.other_is_running or (self.first_other_ticket or ticket) < ticket:
            return False
        return not any(
            head.phase == _RUNNING or (head.phase == _QUEUED and (head.ticket or 0) < ticket)
            for head in self.heads
        )


class _Change(Struct, gc=False):
    commit: Commit
    head: _Head
    send_key: str | None
    log_row: LogRow | None


def _prepare(commit: Commit) -> _Change:
    """All that can be done before any lock is held."""
    scope = scope_key(commit.scope)
    return _Change(
        commit,
        _Head(key_of(commit.task_id), scope, key_within(scope, commit.context_id)),
        key_within(scope, commit.send_key.key) if commit.send_key else None,
        pack_entries(commit.after, commit.entries) if commit.entries and commit.after is not None else None,
    )


def _blobs(changes: Sequence[_Change]) -> list[bytes]:
    blobs: list[bytes | None] = []
    for change in changes:
        commit, row = change.commit, change.log_row
        blobs += commit.note, commit.memory, commit.push[0].config if commit.push else None
        blobs += (record.value for record in commit.records)
        if row:
            blobs += row.statuses, row.chunks
    return [*filter(None, blobs)]


def _locks(changes: Sequence[_Change]) -> Iterator[str]:
    for change in changes:
        commit = change.commit
        yield change.head.key
        if not (commit.was is commit.phase is Phase.RUNNING and commit.memory is None):
            yield change.head.context
        if change.send_key:
            yield change.send_key
        if commit.push:
            yield tenant_key(change.head.scope)


def _queries(changes: Sequence[_Change]) -> dict[str, Query]:
    tasks = each([change.head.key for change in changes])
    queries = {"heads": Query(_HEAD, TASKS, [tasks])}
    if contexts := [change.head.context for change in changes if change.commit.phase is Phase.QUEUED]:
        queries["queues"] = Query(_QUEUE, _BUSY_CONTEXTS, [tasks, tasks, each(contexts)])
    if send_keys := [change.send_key for change in changes if change.send_key]:
        queries["send_keys"] = Query("t.key", _SEND_KEYS, [each(send_keys)])
    if puts := [(c.head.key, tenant_key(c.head.scope), c.commit.push[0]) for c in changes if c.commit.push]:
        queries["configs"], queries["totals"] = Puts.queries(puts)
    return queries


class _Batch:
    def __init__(self, owner: str, now: int, changes: Sequence[_Change], known: dict[str, list[Row]]) -> None:
        self._owner = to_blob(owner)
        self._now = now
        self._taken_keys = {key for [key] in known.get("send_keys", ())}
        self._puts = Puts(known["configs"], known["totals"]) if "configs" in known else None
        self._queues = {
            context: _Queue([], bool(running), first, max(last_queued or 0, last_running or 0))
            for context, running, first, last_queued, last_running in known.get("queues", ())
        }
        stored = {row[0]: _Head(*row) for row in known["heads"]}
        for change in changes:
            head = change.head = stored.get(change.head.key, change.head)
            if "queues" in known:
                self._queues.setdefault(head.context, _Queue([])).heads.append(head)
        self._counts = Counts()
        self._tasks: list[Row] = []
        self._log: list[Row] = []
        self._send_keys: list[Row] = []
        self._memory: dict[str, bytes] = {}
        self._renewals: dict[int, list[str]] = {}
        self._push_due: list[str] = []
        self._dropped: list[Row] = []
        self._records: list[Row] = []
        self._posts: list[Row] = []
        self.changed: list[str] = []

    def apply(self, change: _Change) -> Receipt:
        commit, head = change.commit, change.head
        if refusal := self._refusal(change):
            return Receipt(refusal)
        if head.phase != _NEW:  # nobody is watching a task that did not exist
            self.changed.append(commit.task_id)
            if head.phase <= _RUNNING < commit.phase:
                self.changed.append(commit.context_id)
        if commit.entries:
            self._log.append((head.key, *(change.log_row or pack_entries(head.last_event, commit.entries))))
            head.last_event += len(commit.entries)
            if head.push_due_at is None and (head.push_configs or commit.push):
                self._push_due.append(head.key)
        self._dropped += ((head.key, *prefix_range(prefix)) for prefix in commit.drop_records)
        self._records += ((head.key, record.key, record.value) for record in commit.records)
        if head.posted > head.posts_seen and (commit.posted or head.phase != commit.phase):
            seen = commit.posted or head.posts_seen
            is_due = commit.phase is Phase.RESTING and seen < head.posted
            self._posts.append((head.key, head.posted, seen, self._now if is_due else None))
        if commit.memory is not None:
            self._memory[head.context] = commit.memory
        if commit.send_key and change.send_key:
            self._taken_keys.add(change.send_key)
            self._send_keys.append((change.send_key, head.key, commit.send_key.digest))
        return _STORED if self._runs_on(change) else self._move(commit, head)

    def _refusal(self, change: _Change) -> Verdict | None:
        commit, head = change.commit, change.head
        if head.phase == _NEW:
            if commit.was is not Phase.NEW:
                return Verdict.CONFLICT
            if commit.after:
                change.log_row = None  # a new task's log starts at 1, whatever `after` says
        elif head.phase == _FINISHED or (
            commit.after is not None
            and (
                commit.after != head.last_event
                or commit.was != head.phase
                or is_held_by_another(from_hex(head.owner), head.due_at, self._owner, self._now)
            )
        ):
            return Verdict.CONFLICT
        if commit.posted not in (None, head.posted):
            return Verdict.CONFLICT
        if change.send_key in self._taken_keys:
            return Verdict.KEY_TAKEN
        if commit.push and self._puts:
            tenant = tenant_key(head.scope)
            return self._puts.put(head.key, tenant, head.push_configs, head.last_event, *commit.push)
        return None

    def _runs_on(self, change: _Change) -> bool:
        """Whether the task's row holds all that it should, but for a lease, which is renewed if need be."""
        commit, head = change.commit, change.head
        if not (
            head.phase == commit.phase == _RUNNING
            and (not commit.entries or (change.log_row and not change.log_row.has_status))
            and (commit.note is None and commit.updated == head.updated)
            and (head.state is not None and commit.state is STATES[head.state])
            and (commit.due_in is not None and head.due_at is not None)
            and from_hex(head.owner) == self._owner
        ):
            return False
        lease = microseconds(commit.due_in)
        if not 0 <= self._now + lease - head.due_at <= lease * _LEASE_SLACK:
            self._renewals.setdefault(self._now + lease, []).append(head.key)
        return True

    def _move(self, commit: Commit, head: _Head) -> Receipt:
        is_new = head.phase == _NEW
        head.phase = int(commit.phase)
        receipt = _STORED
        if head.phase == _QUEUED:
            receipt = self._enqueue(commit, head)
        else:
            head.ticket = head.ticket or self._now if head.phase == _RUNNING else None
        state = STATES.index(commit.state)
        if state != head.state:
            self._counts.move(head.scope, head.context, head.state, state)
        row: tuple[Any, ...] = (
            head.key,
            head.scope,
            head.context,
            head.phase,
            state,
            commit.updated,
            head.last_event,
            self._owner if head.phase <= _RUNNING else b"",
            None if commit.due_in is None else self._now + microseconds(commit.due_in),
            head.ticket,
            to_blob(commit.task_id) if is_new else b"",
            pack_names(commit.scope, commit.context_id) if is_new else b"",
            commit.note,
        )
        self._tasks.append(row)
        return receipt

    def _enqueue(self, commit: Commit, head: _Head) -> Receipt:
        queue = self._queues[head.context]
        if head.ticket is None:
            head.ticket = queue.last_ticket = max(self._now, queue.last_ticket + 1)
        if commit.start is Start.AT_ONCE or (commit.start is Start.IN_ORDER and queue.may_start(head.ticket)):
            head.phase = _RUNNING
            return _STARTED
        return Receipt(Verdict.STORED, head.ticket)

    def writes(self) -> Iterator[Write]:
        if self._log:
            yield Write("INSERT INTO a2a_log VALUES {rows}", self._log)
        if self._tasks:
            yield Write(_PUT_TASKS, self._tasks)
        if self._renewals:
            yield Write(_RENEW, [(due, each(keys), self._owner) for due, keys in self._renewals.items()])
        yield Write(_DROP_RECORDS, self._dropped)
        yield Write(_ADD_RECORDS, self._records)
        yield Write(_PUT_POSTS, self._posts)
        if self._memory:
            yield Write(_PUT_MEMORY, [*self._memory.items()])
        if self._send_keys:
            yield Write("INSERT INTO a2a_send_keys VALUES {rows}", self._send_keys)
        if self._puts:
            yield from self._puts.writes()
        if self._push_due:
            yield Write(_WAKE_PUSH, [(self._now, each(self._push_due))])
        if self._counts.changes:
            yield self._counts.write()  # last, since other replicas wait for these rows


def commit(link: Link, owner: str, commits: Sequence[Commit]) -> list[Receipt]:
    changes = [*map(_prepare, commits)]
    queries = _queries(changes)
    results = link.begin(_locks(changes), [*queries.values()], _blobs(changes))
    batch = _Batch(owner, link.now, changes, dict(zip(queries, results, strict=True)))
    receipts = [*map(batch.apply, changes)]
    link.commit(batch.writes(), batch.changed)
    return receipts


def post(link: Link, task_id: str, record: Record) -> Verdict:
    task = key_of(task_id)
    queries = [
        Query(f"t.phase, {POSTS}", TASKS, [each([task])]),
        Query("1", "a2a_records WHERE task = ? AND key = ?", [task, record.key]),
    ]
    heads, is_taken = link.begin([task], queries, [record.value])
    if not heads or heads[0][0] == _FINISHED or is_taken:
        link.commit(())
        return Verdict.KEY_TAKEN if heads and heads[0][0] != _FINISHED else Verdict.CONFLICT
    [[phase, posted, seen]] = heads
    posts = task, posted + 1, seen, link.now if phase == _RESTING else None
    link.commit(
        [Write(_ADD_RECORDS, [(task, record.key, record.value)]), Write(_PUT_POSTS, [posts])], [task_id]
    )
    return Verdict.STORED


def renew(link: Link, owner: str, task_ids: Sequence[str], lease: float) -> None:
    keys = [*map(key_of, task_ids)]
    link.begin(keys, ())
    link.commit([Write(_RENEW, [(link.now + microseconds(lease), each(keys), to_blob(owner))])])
