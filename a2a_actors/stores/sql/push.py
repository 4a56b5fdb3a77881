"""Push configs, their quotas and the lease on their delivery.

Configs are counted in their task's row and in their tenant's, so a quota costs the same to check however
many there are. The tenant's count leaves out tasks that are done. Only a writer that checks the count holds
the tenant's lock.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from ...protocol.lifecycle import Phase
from ..contract import PushEntry, PushLease, PushQuota, Verdict
from .connection import Link, Query, Row, Write
from .counts import count_configs
from .encoding import each, each_with, from_hex, key_of, key_within, microseconds, tenant_key, to_blob
from .reads import LAST_EVENT, TASKS, rows_by_key

_PUT = """INSERT INTO a2a_push_configs VALUES {rows}
    ON CONFLICT (key) DO UPDATE SET delivered = excluded.delivered, config = excluded.config"""
_REVISE = (
    "UPDATE a2a_tasks SET push_configs = push_configs + ?, push_revision = push_revision + 1 WHERE key = ?"
)
_ADVANCE = """UPDATE a2a_push_configs SET delivered = CAST(w.value AS BIGINT) FROM json_each(?) w
    WHERE a2a_push_configs.key = w.key AND delivered < CAST(w.value AS BIGINT)"""
_LEASE = "UPDATE a2a_tasks SET push_owner = ?, push_due_at = ? WHERE key IN (SELECT key FROM json_each(?))"
_BEHIND = f"""json_each(?) w CROSS JOIN a2a_tasks t CROSS JOIN a2a_push_configs c
    WHERE t.key = w.key AND c.task = t.key AND c.delivered < {LAST_EVENT}"""


def _is_live(phase: int, push_due_at: int | None) -> bool:
    """Whether a task's configs count for its tenant."""
    return phase != Phase.FINISHED or push_due_at is not None


class Puts:
    """The configs that one write puts, each into a different task."""

    def __init__(self, existing: Iterable[Row] = (), totals: Iterable[Row] = ()) -> None:
        self._existing = {key for [key] in existing}
        self._totals = {row[0]: row[1] for row in totals}
        self._added = Counter[str]()
        self._configs: list[Row] = []
        self._revisions: list[Row] = []

    @staticmethod
    def queries(puts: Sequence[tuple[str, str, PushEntry]]) -> list[Query]:
        """What the constructor must know about each (task key, tenant key, config)."""
        configs = each(key_within(task, entry.id) for task, _, entry in puts)
        return [
            Query("t.key", rows_by_key("a2a_push_configs"), [configs]),
            Query("t.key, t.configs", rows_by_key("a2a_push_counts"), [each(put[1] for put in puts)]),
        ]

    def put(
        self,
        task: str,
        tenant: str,
        configs: int,
        position: int,
        entry: PushEntry,
        quota: PushQuota,
        *,
        is_live: bool = True,
    ) -> Verdict | None:
        """Put a config into a task that has `configs` of them, or say why not."""
        key = key_within(task, entry.id)
        is_new = key not in self._existing
        if is_new and configs >= quota.per_task:
            return Verdict.TASK_PUSH_QUOTA
        if is_new and is_live:
            if self._totals.get(tenant, 0) + self._added[tenant] >= quota.per_tenant:
                return Verdict.TENANT_PUSH_QUOTA
            self._added[tenant] += 1
        self._configs.append((key, task, position, to_blob(entry.id), entry.config))
        self._revisions.append((int(is_new), task))
        return None

    def writes(self) -> Iterator[Write]:
        yield Write(_PUT, self._configs)
        yield Write(_REVISE, self._revisions)
        yield from count_configs(self._added)


def put_push(link: Link, task_id: str, entry: PushEntry, quota: PushQuota) -> Verdict:
    task = key_of(task_id)
    # Read before the locks are taken, since it names one of them. It never changes.
    [scopes] = link.read([Query("scope", "a2a_tasks WHERE key = ?", [task])])
    if not scopes:
        return Verdict.CONFLICT
    tenant = tenant_key(scopes[0][0])
    head = Query(f"t.push_configs, {LAST_EVENT}, t.phase, t.push_due_at", TASKS, [each([task])])
    heads, *known = link.begin([task, tenant], [head, *Puts.queries([(task, tenant, entry)])], [entry.config])
    puts = Puts(*known)
    refusal: Verdict | None = Verdict.CONFLICT
    for configs, last_event, phase, due_at in heads:
        refusal = puts.put(task, tenant, configs, last_event, entry, quota, is_live=_is_live(phase, due_at))
    link.commit(puts.writes(), () if refusal else [task_id])
    return refusal or Verdict.STORED


def delete_push(link: Link, task_id: str, config_id: str) -> None:
    task = key_of(task_id)
    key = key_within(task, config_id)
    source = "a2a_push_configs c JOIN a2a_tasks t ON t.key = c.task WHERE c.key = ?"
    [found] = link.begin([task], [Query("t.scope, t.phase, t.push_due_at", source, [key])])
    writes: list[Write] = []
    for scope, phase, due_at in found:
        writes += Write("DELETE FROM a2a_push_configs WHERE key = ?", [[key]]), Write(_REVISE, [(-1, task)])
        if _is_live(phase, due_at):
            writes += count_configs({tenant_key(scope): -1})
    link.commit(writes, [task_id] if found else ())


def is_held_by_another(holder: bytes, due_at: int | None, owner: bytes, now: int) -> bool:
    return holder not in (b"", owner) and due_at is not None and due_at > now


def lease_push(link: Link, owner: str, leases: Sequence[PushLease]) -> list[bool]:
    me = to_blob(owner)
    keys = [key_of(lease.task_id) for lease in leases]
    released = each(key for key, lease in zip(keys, leases, strict=True) if lease.release)
    queries = [
        Query(
            "t.key, hex(t.push_owner), t.push_due_at, t.scope, t.phase, t.push_configs", TASKS, [each(keys)]
        ),
        Query(f"t.key, c.key, {LAST_EVENT}", _BEHIND, [released]),
    ]
    rows, behind = link.begin(keys, queries)
    free = {row[0]: row for row in rows if not is_held_by_another(from_hex(row[1]), row[2], me, link.now)}
    granted = [(key, lease) for key, lease in zip(keys, leases, strict=True) if key in free]
    positions: dict[str, int] = {}
    for task, lease in granted:
        for config_id, position in lease.positions:
            config = key_within(task, config_id)
            positions[config] = max(position, positions.get(config, 0))
    still_behind = {task for task, config, last_event in behind if positions.get(config, 0) < last_event}
    by_terms: dict[tuple[bytes, int | None], list[str]] = {}
    live_configs = Counter[str]()
    for task, lease in dict(granted).items():
        _, _, was_due_at, scope, phase, configs = free[task]
        rests = lease.release and task not in still_behind
        due_at = None if rests else link.now + microseconds(lease.due_in)
        by_terms.setdefault((b"" if lease.release else me, due_at), []).append(task)
        live_configs[tenant_key(scope)] += configs * (_is_live(phase, due_at) - _is_live(phase, was_due_at))
    link.commit(
        [
            Write(_ADVANCE, [[each_with(positions)]] if positions else []),
            Write(_LEASE, [(*terms, each(tasks)) for terms, tasks in by_terms.items()]),
            *count_configs(live_configs),
        ]
    )
    return [key in free for key in keys]
