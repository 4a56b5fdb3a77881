"""Push configs, their quotas and the lease on their delivery.

Configs are counted in their task's row and in their tenant's, under the locks of both, so a quota costs the
same to check however many there are.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

from ..contract import PushEntry, PushLease, PushQuota, Verdict
from .columns import each, each_with, from_hex, key_of, key_within, microseconds, tenant_key, to_blob
from .link import Link, Query, Row, Write
from .reads import LAST_EVENT, TASKS, rows_by_key

_PUT = """INSERT INTO a2a_push_configs VALUES {rows}
    ON CONFLICT (key) DO UPDATE SET delivered = excluded.delivered, config = excluded.config"""
_REVISE = (
    "UPDATE a2a_tasks SET push_configs = push_configs + ?, push_revision = push_revision + 1 WHERE key = ?"
)
_COUNT = """INSERT INTO a2a_push_counts VALUES {rows}
    ON CONFLICT (key) DO UPDATE SET configs = a2a_push_counts.configs + excluded.configs"""
_ADVANCE = """UPDATE a2a_push_configs SET delivered = CAST(w.value AS BIGINT) FROM json_each(?) w
    WHERE a2a_push_configs.key = w.key AND delivered < CAST(w.value AS BIGINT)"""
_LEASE = f"""UPDATE a2a_tasks AS t SET push_owner = ?, push_due_at = CASE WHEN ? = 0 OR EXISTS (
        SELECT 1 FROM a2a_push_configs c WHERE c.task = t.key AND c.delivered < {LAST_EVENT}
    ) THEN ? END WHERE key IN (SELECT key FROM json_each(?))"""


def count_configs(changes: Counter[str]) -> Write:
    return Write(_COUNT, [row for row in changes.items() if row[1]])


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
        self, task: str, tenant: str, configs: int, position: int, entry: PushEntry, quota: PushQuota
    ) -> Verdict | None:
        """Put a config into a task that has `configs` of them, or say why not."""
        key = key_within(task, entry.id)
        is_new = key not in self._existing
        if is_new and configs >= quota.per_task:
            return Verdict.TASK_PUSH_QUOTA
        if is_new and self._totals.get(tenant, 0) + self._added[tenant] >= quota.per_tenant:
            return Verdict.TENANT_PUSH_QUOTA
        self._added[tenant] += is_new
        self._configs.append((key, task, position, to_blob(entry.id), entry.config))
        self._revisions.append((int(is_new), task))
        return None

    def writes(self) -> list[Write]:
        return [Write(_PUT, self._configs), Write(_REVISE, self._revisions), count_configs(self._added)]


def _tenant_of(link: Link, task: str) -> str | None:
    """Read before the locks are taken, since it names one of them. It never changes."""
    [rows] = link.read([Query("scope", "a2a_tasks WHERE key = ?", [task])])
    return tenant_key(rows[0][0]) if rows else None


def put_push(link: Link, task_id: str, entry: PushEntry, quota: PushQuota) -> Verdict:
    task = key_of(task_id)
    tenant = _tenant_of(link, task)
    if tenant is None:
        return Verdict.CONFLICT
    head = Query(f"t.push_configs, {LAST_EVENT}", TASKS, [each([task])])
    heads, *known = link.begin([task, tenant], [head, *Puts.queries([(task, tenant, entry)])], [entry.config])
    puts = Puts(*known)
    refusal = puts.put(task, tenant, heads[0][0], heads[0][1], entry, quota) if heads else Verdict.CONFLICT
    link.commit(puts.writes(), () if refusal else [task_id])
    return refusal or Verdict.STORED


def delete_push(link: Link, task_id: str, config_id: str) -> None:
    task = key_of(task_id)
    tenant = _tenant_of(link, task)
    if tenant is None:
        return
    key = key_within(task, config_id)
    [found] = link.begin([task, tenant], [Query("key", "a2a_push_configs WHERE key = ?", [key])])
    writes = [
        Write("DELETE FROM a2a_push_configs WHERE key = ?", [[key]]),
        Write(_REVISE, [(-1, task)]),
        count_configs(Counter({tenant: -1})),
    ]
    link.commit(writes if found else (), [task_id] if found else ())


def is_held_by_another(holder: bytes, due_at: int | None, owner: bytes, now: int) -> bool:
    return holder not in (b"", owner) and due_at is not None and due_at > now


def lease_push(link: Link, owner: str, leases: Sequence[PushLease]) -> list[bool]:
    me = to_blob(owner)
    keys = [key_of(lease.task_id) for lease in leases]
    [rows] = link.begin(keys, [Query("t.key, hex(t.push_owner), t.push_due_at", TASKS, [each(keys)])])
    free = {key for key, holder, due in rows if not is_held_by_another(from_hex(holder), due, me, link.now)}
    granted = [(key, lease) for key, lease in zip(keys, leases, strict=True) if key in free]
    positions: dict[str, int] = {}
    for task, lease in granted:
        for config_id, position in lease.positions:
            config = key_within(task, config_id)
            positions[config] = max(position, positions.get(config, 0))
    by_terms: dict[tuple[bool, float], list[str]] = {}
    for task, lease in dict(granted).items():
        by_terms.setdefault((lease.release, lease.due_in), []).append(task)
    terms = [
        (b"" if release else me, int(release), link.now + microseconds(due_in), each(tasks))
        for (release, due_in), tasks in by_terms.items()
    ]
    link.commit([Write(_ADVANCE, [[each_with(positions)]] if positions else []), Write(_LEASE, terms)])
    return [key in free for key in keys]
