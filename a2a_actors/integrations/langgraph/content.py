"""Between A2A's parts and a graph's messages and values."""

import base64
from collections.abc import Mapping
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage
from msgspec import json
from pydantic_core import to_jsonable_python

from ...behaviour.turn import Turn
from ...protocol.types import Part


def as_json(value: object) -> Any:
    """A graph's values hold models and subclasses of str, such as the `text` of a message."""
    return to_jsonable_python(value, bytes_mode="base64", inf_nan_mode="null")


def as_content(value: object) -> str | Part | None:
    if isinstance(value, BaseMessage):
        return value.text
    return value if value is None or isinstance(value, str) else Part(data=as_json(value))


def last_answer(state: Mapping[str, Any]) -> str | None:
    """A node may write a message itself, and then no model has streamed it."""
    match state.get("messages"):
        case [*_, AIMessage() as last]:
            return last.text
        case [*_, {"role": "assistant" | "ai", "content": str() as text}]:
            return text
    return None


def as_messages(turn: Turn) -> dict[str, Any]:
    parts = turn.message.parts
    is_text = all(part.text is not None for part in parts)
    content: Any = turn.text if is_text else [_as_block(part) for part in parts]
    # A message with the id of an earlier one would replace it, so the caller does not choose the id.
    return {"messages": [HumanMessage(content, id=turn.task_id)]}


def _as_block(part: Part) -> dict[str, Any]:
    """One of LangChain's standard content blocks."""
    if not part.is_file:
        return {"type": "text", "text": json.encode(part.data).decode() if part.is_data else part.text}
    family = part.media_type.partition("/")[0]
    return {
        "type": family if family in ("image", "audio", "video") else "file",
        "mime_type": part.media_type or "application/octet-stream",
        **({"url": part.url} if part.raw is None else {"base64": base64.b64encode(part.raw).decode()}),
    }
