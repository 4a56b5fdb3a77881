"""The store under a driver. It sees all that a turn stores, and can stop the runtime at any point of that."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, final

import trio
from msgspec import json, structs

from ..behaviour.durable import records
from ..protocol.lifecycle import Phase
from ..protocol.log import ChunkEntry, Entry
from ..protocol.types import TaskState
from ..stores.contract import Commit, Receipt, Verdict
from ..stores.memory import MemoryStore

# The records that a turn makes before it writes, and that therefore go with even the first part of a commit.
_EARLY_RECORDS = (records.BEGUN, records.MEMORY, records.WAKE, records.STARTED)


class CrashPoint(NamedTuple):
    """It does not depend on how writes happen to share commits, so another run passes it too."""

    place: str
    occurrence: int

    def __str__(self) -> str:
        return self.place if self.occurrence == 1 else f"{self.place} (occurrence {self.occurrence})"


def text_of(content: bytes) -> str:
    """Of a stored chunk or status."""
    parts = json.decode(b"[%b]" % content)
    return "".join(part if isinstance(part, str) else part.get("text", "") for part in parts)


def statuses_in(entries: Sequence[Entry]) -> list[str]:
    return [
        text_of(entry.message)
        for entry in entries
        if not isinstance(entry, ChunkEntry) and entry.state is TaskState.WORKING and entry.message
    ]


def _steps_in(commit: Commit) -> list[str]:
    finished = (record for record in commit.records if record.key.startswith(records.FINISHED))
    return [records.decode_finished(record.value).name for record in finished]


def _places_in(commit: Commit, lease: float) -> Iterator[tuple[str, Commit | None]]:
    """Each place to crash at, with as much of the commit as is stored by then."""
    early = tuple(record for record in commit.records if record.key.startswith(_EARLY_RECORDS))
    running = Commit(
        commit.task_id,
        commit.scope,
        commit.context_id,
        commit.after,
        commit.was,
        (),
        Phase.RUNNING,
        TaskState.WORKING,
        commit.updated,
        lease,
        records=early,
    )
    for count, entry in enumerate(commit.entries, 1):
        if isinstance(entry, ChunkEntry):
            yield "after a write to an artifact", structs.replace(running, entries=commit.entries[:count])
        elif entry.state is not TaskState.WORKING or entry.is_reply or entry.is_quiet:
            break
        elif entry.message:
            yield "after a status", structs.replace(running, entries=commit.entries[:count])
    for name in _steps_in(commit):
        # The turn's own calls, such as ask(), are recorded as steps are.
        step = f"turn.{name}" if name.endswith(")") else f"the step {name!r}"
        yield f"in {step}, before its result was stored", None
        yield f"after {step}", commit
    if commit.phase is Phase.RESTING:
        yield "just before a wait", None
        yield "during a wait", commit
    elif commit.phase is not Phase.RUNNING:
        yield "just before the end of the turn", None


@final
class WatchedStore:
    shared = True

    def __init__(self, store: MemoryStore, lease: float) -> None:
        self.passed: list[CrashPoint] = []
        self.crash_at: CrashPoint | None = None
        self.is_cut_off = False  # the runtime counts as dead, and none of its commits land
        self.stop_at = ""  # the name of a step, or the text of a status
        self.stopped: trio.Event | None = None  # set it to let the turn go on
        self.owners: dict[str, str] = {}  # by task, the runtime that wrote it last
        # Each as (task id, the step's key).
        self.finished_steps: set[tuple[str, str]] = set()
        self.once_steps: set[tuple[str, str]] = set()
        self._store = store
        self._lease = lease
        self._counts: Counter[str] = Counter()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    async def commit(self, owner: str, commits: Sequence[Commit]) -> Sequence[Receipt]:
        return [await self._commit(owner, commit) for commit in commits]

    async def _commit(self, owner: str, commit: Commit) -> Receipt:
        if self.stop_at and self.stop_at in (*_steps_in(commit), *statuses_in(commit.entries)):
            self.stop_at, self.stopped = "", trio.Event()
            await self.stopped.wait()
        if commit.was is Phase.RUNNING and not self.is_cut_off:
            for place, part in _places_in(commit, self._lease):
                self._counts[place] += 1
                self.passed.append(CrashPoint(place, self._counts[place]))
                if self.passed[-1] == self.crash_at:
                    self.is_cut_off = True
                    if part is not None:
                        await self._apply(owner, part)
                    break
        if self.is_cut_off:
            await trio.sleep_forever()
        return await self._apply(owner, commit)

    async def _apply(self, owner: str, commit: Commit) -> Receipt:
        (receipt,) = await self._store.commit(owner, [commit])
        if receipt.verdict <= Verdict.STARTED:
            self.owners[commit.task_id] = owner
            for record in commit.records:
                if record.key.startswith(records.FINISHED):
                    self.finished_steps.add((commit.task_id, record.key.removeprefix(records.FINISHED)))
                elif record.key.startswith(records.STARTED) and records.decode_started(record.value).is_once:
                    self.once_steps.add((commit.task_id, record.key.removeprefix(records.STARTED)))
        return receipt
