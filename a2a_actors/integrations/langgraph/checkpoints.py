"""A thread's checkpoints in memory, and the changes from which they can be built again. No I/O here."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias, final

from msgspec import Struct, structs

from .values import Blob, Ref, Values

# The channels that say what happened to a node's run. A run that has written any other has finished.
INTERRUPT, RESUME, ERROR = "__interrupt__", "__resume__", "__error__"
_CONTROL = frozenset({INTERRUPT, RESUME, ERROR, "__error_source_node__"})


class Place(NamedTuple):
    thread: str
    namespace: str  # empty for the root graph
    checkpoint: str


@final
class PendingWrite(Struct, frozen=True, array_like=True, order=True):
    """Its fields are in the order in which LangGraph applies writes."""

    path: str
    task: str
    index: int  # below 0 for a control channel
    channel: str
    value: Ref

    @property
    def is_output(self) -> bool:
        return self.channel not in _CONTROL


# A `DeltaChannel` stores no value, but is built from an earlier one and the writes since.
History: TypeAlias = tuple[Ref | None, list[PendingWrite]]


@final
class Stored(Struct, frozen=True, array_like=True):
    place: Place
    parent: str | None
    header: Ref  # the checkpoint without its values
    metadata: Ref
    values: dict[str, Ref]
    delta_channels: tuple[str, ...]
    histories: dict[str, History] = {}  # in the place of ancestors that were dropped


@final
class Change(Struct, frozen=True, array_like=True):
    blobs: dict[Ref, Blob]
    checkpoints: list[Stored] = []
    writes: list[tuple[Place, list[PendingWrite]]] = []
    deleted_thread: str | None = None


@final
class Checkpoints:
    def __init__(self) -> None:
        self.values = Values()
        self.stored: dict[Place, Stored] = {}
        self._writes: dict[Place, dict[tuple[str, int], PendingWrite]] = {}
        # By arrival and not by id, since ids follow the clocks of different machines.
        self._latest: dict[tuple[str, str], Stored] = {}

    def apply(self, change: Change) -> None:
        if change.deleted_thread is not None:
            self._forget(change.deleted_thread)
        self.values.blobs.update(change.blobs)
        for stored in change.checkpoints:
            self.stored[stored.place] = self._latest[stored.place[:2]] = stored
        for place, writes in change.writes:
            known = self._writes.setdefault(place, {})
            for write in writes:
                if write.index < 0 or (write.task, write.index) not in known:
                    known[write.task, write.index] = write

    def find(self, place: Place) -> Stored | None:
        """With no checkpoint's id, the latest."""
        return self.stored.get(place) if place.checkpoint else self._latest.get(place[:2])

    def latest(self) -> Iterable[Stored]:
        return self._latest.values()

    def writes(self, place: Place) -> list[PendingWrite]:
        return sorted(self._writes.get(place, {}).values())

    def ancestors(self, stored: Stored) -> Iterator[Stored]:
        """The nearest first."""
        while stored.parent and (parent := self.stored.get(stored.place._replace(checkpoint=stored.parent))):
            yield (stored := parent)

    def history(self, stored: Stored, channel: str) -> History:
        seed, steps = None, []
        for ancestor in self.ancestors(stored):
            steps.append([write for write in self.writes(ancestor.place) if write.channel == channel])
            stored = ancestor
            if seed := ancestor.values.get(channel):
                break
        else:
            seed, earliest = stored.histories.get(channel, (None, []))
            steps.append(earliest)
        return seed, [write for step in reversed(steps) for write in step]

    def _forget(self, thread: str) -> None:
        self.stored = {place: each for place, each in self.stored.items() if place.thread != thread}
        self._writes = {place: each for place, each in self._writes.items() if place.thread != thread}
        self._latest = {key: each for key, each in self._latest.items() if key[0] != thread}

    def snapshot(self, kept: Iterable[Stored], also: Iterable[Ref] = ()) -> Change:
        """All that these checkpoints need to stand without their ancestors, and the values in `also`."""
        checkpoints, writes, refs = [], [], list(also)
        for stored in kept:
            histories = {c: self.history(stored, c) for c in stored.delta_channels if c not in stored.values}
            checkpoints.append(structs.replace(stored, parent=None, histories=histories))
            writes.append((stored.place, pending := self.writes(stored.place)))
            refs += stored.header, stored.metadata, *stored.values.values(), *(w.value for w in pending)
            for seed, earlier in histories.values():
                refs += filter(None, (seed, *(write.value for write in earlier)))
        return Change(self.values.reachable(refs), checkpoints, writes)
