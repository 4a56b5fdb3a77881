"""LangGraph's checkpointer for one turn. It reads from memory, and hands each change to a log."""

import threading
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, Protocol, final

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint import base
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    get_checkpoint_metadata,
)
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from .checkpoints import Change, Checkpoints, PendingWrite, Place, Stored
from .values import Ref


class ChangeLog(Protocol):
    def append(self, change: Change) -> None:
        """Never blocks. Changes are stored in this order."""

    async def wait_stored(self) -> None: ...

    def wait_stored_blocking(self) -> None: ...


@final
class Saver(BaseCheckpointSaver[int]):
    """The plain methods serve subgraphs that a plain node runs, in its thread."""

    def __init__(self, checkpoints: Checkpoints, log: ChangeLog) -> None:
        super().__init__(serde=JsonPlusSerializer(pickle_fallback=False))
        # LangGraph may work on a shallow copy of this object, so none of these is ever assigned again.
        self.checkpoints = checkpoints
        self._log = log
        self._lock = threading.RLock()

    def load(self, ref: Ref) -> Any:
        return self.checkpoints.values.load(ref, self.serde)

    def dump(self, value: Any) -> Ref:
        return self.checkpoints.values.dump(value, self.serde)

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        with self._lock:
            stored = self.checkpoints.find(_place(config))
            return None if stored is None else self._as_tuple(stored)

    def _as_tuple(self, stored: Stored) -> CheckpointTuple:
        values = {channel: self.load(ref) for channel, ref in stored.values.items()}
        return CheckpointTuple(
            _config(stored.place),
            self.load(stored.header) | {"channel_values": values},
            self.load(stored.metadata),
            _config(stored.place._replace(checkpoint=stored.parent)) if stored.parent else None,
            [(w.task, w.channel, self.load(w.value)) for w in self.checkpoints.writes(stored.place)],
        )

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        wanted = config["configurable"] if config else {}
        end = before["configurable"].get("checkpoint_id") if before else None

        def matches(stored: Stored) -> bool:
            place, metadata = _config(stored.place)["configurable"], self.load(stored.metadata)
            return (
                all(wanted.get(key) in (None, value) for key, value in place.items())
                and not (end and stored.place.checkpoint >= end)
                and all(metadata.get(key) == value for key, value in (filter or {}).items())
            )

        with self._lock:
            found = (stored for stored in reversed(self.checkpoints.stored.values()) if matches(stored))
            return iter([self._as_tuple(stored) for stored in islice(found, limit)])

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        histories: dict[str, DeltaChannelHistory] = {}
        with self._lock:
            stored = self.checkpoints.find(_place(config))
            for channel in channels:
                seed, writes = self.checkpoints.history(stored, channel) if stored else (None, [])
                histories[channel] = {"writes": [(w.task, channel, self.load(w.value)) for w in writes]}
                if seed:
                    histories[channel]["seed"] = self.load(seed)
        return histories

    def _put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        before, current = _place(config), checkpoint["channel_values"]
        with self._lock:
            parent, values = self.checkpoints.stored.get(before), {}
            for channel in checkpoint["channel_versions"]:
                if parent and channel in parent.values and channel not in new_versions:
                    values[channel] = parent.values[channel]
                elif channel in current:
                    values[channel] = self.dump(current[channel])
            stored = Stored(
                before._replace(checkpoint=checkpoint["id"]),
                before.checkpoint or None,
                self._dump_whole({**checkpoint, "channel_values": None}),
                self._dump_whole(get_checkpoint_metadata(config, metadata)),
                values,
                tuple(metadata.get("counters_since_delta_snapshot", ())),
            )
            self._commit(Change(self.checkpoints.values.take_new(), [stored]))
        return _config(stored.place)

    def _dump_whole(self, value: object) -> Ref:
        return self.checkpoints.values.add(*self.serde.dumps_typed(value))

    def _put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str
    ) -> None:
        with self._lock:
            pending = [
                PendingWrite(
                    task_path, task_id, base.WRITES_IDX_MAP.get(channel, at), channel, self.dump(value)
                )
                for at, (channel, value) in enumerate(writes)
            ]
            self._commit(Change(self.checkpoints.values.take_new(), [], [(_place(config), pending)]))

    def _commit(self, change: Change) -> None:
        self._log.append(change)
        self.checkpoints.apply(change)

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        config = self._put(config, checkpoint, metadata, new_versions)
        self._log.wait_stored_blocking()
        return config

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        self._put_writes(config, writes, task_id, task_path)
        self._log.wait_stored_blocking()

    def delete_thread(self, thread_id: str) -> None:
        with self._lock:
            self._commit(Change({}, deleted_thread=thread_id))
        self._log.wait_stored_blocking()

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return self.get_tuple(config)

    async def alist(self, config: RunnableConfig | None, **options: Any) -> AsyncIterator[CheckpointTuple]:
        for found in self.list(config, **options):
            yield found

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return self.get_delta_channel_history(config=config, channels=channels)

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        config = self._put(config, checkpoint, metadata, new_versions)
        await self._log.wait_stored()
        return config

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        self._put_writes(config, writes, task_id, task_path)
        await self._log.wait_stored()

    async def adelete_thread(self, thread_id: str) -> None:
        with self._lock:
            self._commit(Change({}, deleted_thread=thread_id))
        await self._log.wait_stored()


def _place(config: RunnableConfig) -> Place:
    keys = config["configurable"]
    return Place(str(keys["thread_id"]), keys.get("checkpoint_ns") or "", keys.get("checkpoint_id") or "")


def _config(place: Place) -> RunnableConfig:
    return {"configurable": dict(zip(("thread_id", "checkpoint_ns", "checkpoint_id"), place, strict=True))}
