"""A task actor's record of its task: what the store has, and what is decided and not yet stored.

Only `entries` may be shown to anyone. At most one change of phase is unstored at a time, and its entry, if
it has one, is the last of `pending`. No I/O and no clock here.
"""

from typing import Any

from msgspec import Struct, structs

from ..protocol.codec import decode
from ..protocol.ids import Scope
from ..protocol.lifecycle import Phase, Stage, Trigger, next_stage
from ..protocol.log import ChunkEntry, Entry, StatusEntry, TaskLog, encode_message, size_of
from ..protocol.types import Message, TaskState
from ..stores.contract import Commit, PushEntry, PushQuota, SendKey, Start, StoredTask

_NO_SCOPE = Scope()
_NO_ENTRIES: Any = ()


class Change(Struct, frozen=True):
    phase: Phase
    due_in: float | None
    note: bytes | None = None
    memory: bytes | None = None
    send_key: SendKey | None = None
    push: tuple[PushEntry, PushQuota] | None = None
    revokes: bool = False  # another runtime owns the task


class Journal:
    __slots__ = (
        "_sent",
        "_sent_change",
        "change",
        "context_id",
        "entries",
        "note",
        "pending",
        "phase",
        "push_revision",
        "scope",
        "state",
        "task_id",
        "updated",
    )

    def __init__(self, task_id: str, scope: Scope = _NO_SCOPE, context_id: str = "") -> None:
        self.task_id = task_id
        self.scope = scope
        self.context_id = context_id
        self.entries: list[Entry] = []
        self.phase = Phase.NEW
        self.state = TaskState.UNSPECIFIED
        self.updated = 0
        self.note = b""
        self.push_revision = 0
        self.pending: list[Entry] = []
        self.change: Change | None = None
        self._sent: Commit | None = None
        self._sent_change = False

    def log(self, upto: int | None = None) -> TaskLog:
        return TaskLog(self.task_id, self.context_id, tuple(self.entries[:upto]))

    def last_received(self) -> Message:
        entry = next(e for e in reversed(self.entries) if type(e) is StatusEntry and e.received)
        return decode(encode_message(self.log(0), entry), Message)

    def shed(self) -> None:
        """Let go of the entries while the actor is idle. It must take a new journal before it works again."""
        self.entries = self.pending = _NO_ENTRIES
        self.scope, self.note = _NO_SCOPE, b""

    @property
    def is_shed(self) -> bool:
        return self.entries is _NO_ENTRIES

    def size(self) -> int:
        return sum(map(size_of, self.entries))

    def after(self, trigger: Trigger) -> Stage | None:
        return next_stage(self.phase, self.state, trigger)

    def unsent(self) -> int:
        """How many pending entries no commit has taken yet."""
        return len(self.pending) - (len(self._sent.entries) if self._sent else 0)

    def close_artifact(self, artifact_id: bytes) -> None:
        """Mark the last chunk as such if it is still here, or else add an empty one that is."""
        last = self.pending[-1] if self.unsent() else None
        if isinstance(last, ChunkEntry) and last.artifact_id == artifact_id:
            self.pending[-1] = structs.replace(last, last=True)
        else:
            self.pending.append(ChunkEntry(artifact_id, b'""', last=True))

    def take_commit(self, lease: float, start: Start) -> Commit | None:
        if not self.pending and self.change is None:
            return None
        state, updated = self.state, self.updated
        for entry in reversed(self.pending):
            if type(entry) is StatusEntry:
                state, updated = entry.state, entry.at
                break
        change = self.change or Change(self.phase, lease)
        self._sent_change = self.change is not None
        self._sent = Commit(
            self.task_id,
            self.scope,
            self.context_id,
            None if change.revokes else len(self.entries),
            self.phase,
            tuple(self.pending),
            change.phase,
            state,
            updated,
            change.due_in,
            start if change.phase is Phase.QUEUED else Start.NO,
            change.note,
            change.memory,
            change.send_key,
            change.push,
        )
        return self._sent

    def confirm(self, *, started: bool) -> Commit:
        """The commit that was taken is stored."""
        commit, self._sent = self._sent, None
        assert commit is not None
        self.entries += commit.entries
        del self.pending[: len(commit.entries)]
        self.phase = Phase.RUNNING if started else commit.phase
        self.state, self.updated = commit.state, commit.updated
        if self._sent_change:
            self.change = None
            self.push_revision += commit.push is not None
            if commit.note is not None:
                self.note = commit.note
        return commit

    def roll_back(self) -> None:
        if self.pending:
            self.pending.clear()
        self.change = self._sent = None

    def absorb(self, stored: StoredTask) -> None:
        """Catch up with the store, and drop whatever is pending if someone else has written meanwhile.

        A commit that seemed to fail may have landed, in which case its entries are found here.
        """
        landed = len(stored.entries)
        if list(stored.entries) == self.pending[:landed]:
            del self.pending[:landed]
        else:
            self.pending.clear()
        if not self.pending:
            self.change = None
        self._sent = None
        self.entries += stored.entries
        self.scope, self.context_id, self.note = stored.scope, stored.context_id, stored.note
        self.phase, self.state, self.updated = stored.phase, stored.state, stored.updated
        self.push_revision = stored.push_revision
