"""What becomes of an executor's metadata where a turn's output has no field for it.

A turn can give metadata to parts and to an artifact's start. So that of an event, of a message or of a later
chunk rides on the first part that is sent with it, and what has no such part is named in the log.
"""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, final

from a2a import types as sdk
from msgspec import structs

from ..protocol.types import Part
from .sdk_types import as_json, content_of, parts_of

logger = logging.getLogger("a2a_actors")

CARRIED_KEY = "a2a-actors/carried"


def carried(**sources: Any) -> dict[str, Any]:
    """The protobuf Structs that hold something, as JSON."""
    return {name: as_json(metadata) for name, metadata in sources.items() if metadata}


def carried_of(message: sdk.Message) -> dict[str, Any]:
    lists = {"extensions": message.extensions, "referenceTaskIds": message.reference_task_ids}
    return carried(message=message.metadata) | {name: list(items) for name, items in lists.items() if items}


def content_carrying(parts: Sequence[sdk.Part], extra: Mapping[str, Any]) -> str | tuple[Part, ...]:
    if not extra:
        return content_of(parts)
    first, *others = parts_of(parts) or (Part(text=""),)
    return structs.replace(first, metadata={**(first.metadata or {}), CARRIED_KEY: extra}), *others


@final
class Losses:
    """Warns of each kind of loss once for an executor, since the same code causes it in every task."""

    def __init__(self, executor_name: str) -> None:
        self._executor_name = executor_name
        self._reported: set[str] = set()

    def report(self, place: str, keys: Iterable[str]) -> None:
        if place not in self._reported and (names := sorted(keys)):
            self._reported.add(place)
            logger.warning(
                "%s sets %s, which callers will not see: %s. Put it in a part's metadata or an artifact's.",
                self._executor_name,
                place,
                names,
            )
