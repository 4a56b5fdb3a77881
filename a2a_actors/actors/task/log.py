"""A task actor's record of its task: what the store has, and what is decided and not yet stored.

Only `entries` may be shown to anyone. At most one change of phase is unstored at a time, and its entry, if
it has one, is the last of `pending`. No I/O and no clock here.
"""

from msgspec import Struct, structs

from ...protocol.codec import decode
from ...protocol.ids import Scope
from ...protocol.lifecycle import Phase, Stage, Trigger, next_stage
from ...protocol.log import ChunkEntry, Entry, StatusEntry, TaskLog, encode_message, size_of
from ...protocol.types import Message, TaskState
from ...stores.contract import Commit, Mark, PushEntry, PushQuota, SendKey, Start, StoredTask

_NO_SCOPE = Scope()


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
        "_offered",
        "_sent",
        "_size",
        "_sized",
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
        self._size = self._sized = 0  # the bytes of the first so many entries
        self._sent: Commit | None = None
        self._offered = 0  # pending entries that a commit has taken, and that may land even if it has failed

    def log(self, upto: int | None = None) -> TaskLog:
        return TaskLog(self.task_id, self.context_id, tuple(self.entries[:upto]))

    def last_received(self) -> Message:
        entry = next(e for e in reversed(self.entries) if type(e) is StatusEntry and e.received)
        return decode(encode_message(self.log(0), entry), Message)

    @property
    def has_unstored(self) -> bool:
        return bool(self.pending or self.change)

    def is_behind(self, mark: Mark) -> bool:
        known = len(self.entries) + len(self.pending)
        return mark.last_event > known or mark.push_revision > self.push_revision

    def size(self) -> int:
        if self._sized < len(self.entries):
            self._size += sum(map(size_of, self.entries[self._sized :]))
            self._sized = len(self.entries)
        return self._size

    def after(self, trigger: Trigger) -> Stage | None:
        return next_stage(self.phase, self.state, trigger)

    def close_artifact(self, artifact_id: bytes) -> None:
        """Mark the last chunk as such if it is still here, or else add an empty one that is."""
        last = self.pending[-1] if len(self.pending) > self._offered else None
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
        self._offered = len(self.pending)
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
        self._offered = 0
        if not self.pending:  # or the change came after the commit was taken
            self.change = None
            self.push_revision += commit.push is not None
            if commit.note is not None:
                self.note = commit.note
        return commit

    def roll_back(self) -> None:
        self.pending.clear()
        self.change = self._sent = None
        self._offered = 0

    def absorb(self, stored: StoredTask) -> None:
        """Catch up with the store, and drop whatever is pending if someone else has written meanwhile.

        A commit that seemed to fail may have landed, in which case its entries are found here.
        """
        landed = len(stored.entries)
        if list(stored.entries) == self.pending[:landed]:
            del self.pending[:landed]
            self._offered -= landed
        else:
            self.roll_back()
        if not self.pending:
            self.change = None
        self._sent = None
        self.entries += stored.entries
        self.scope, self.context_id, self.note = stored.scope, stored.context_id, stored.note
        self.phase, self.state, self.updated = stored.phase, stored.state, stored.updated
        self.push_revision = stored.push_revision
