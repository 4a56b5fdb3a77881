"""A tool's text and a task's files as the result of an MCP call."""

from base64 import b64encode
from urllib.parse import quote

import msgspec
from mcp import types

from ...protocol.types import Part, Task

_FAILURES = frozenset({"error", "failed", "rejected", "canceled"})
# Hosts hand an image straight to their model, and model APIs refuse a request with any other kind.
_IMAGE_TYPES = frozenset({"image/png", "image/jpeg", "image/gif", "image/webp"})


def result_of(text: str, task: Task | None) -> types.CallToolResult:
    """`text` is from `AgentTool.call`, so its first line is JSON with the state."""
    state = msgspec.json.decode(text.partition("\n")[0])["state"]
    files = [_file_of(part, task.id, number) for number, part in enumerate(task.files, 1)] if task else []
    return types.CallToolResult(content=[types.TextContent(text=text), *files], is_error=state in _FAILURES)


def _file_of(part: Part, task_id: str, number: int) -> types.ContentBlock:
    name, media_type = part.filename or f"file-{number}", part.media_type or None
    if part.url is not None:
        return types.ResourceLink(uri=part.url, name=name, mime_type=media_type)
    data = b64encode(part.raw or b"").decode()
    if part.media_type in _IMAGE_TYPES:
        return types.ImageContent(data=data, mime_type=part.media_type)
    if part.media_type.startswith("audio/"):
        return types.AudioContent(data=data, mime_type=part.media_type)
    uri = f"a2a://tasks/{quote(task_id, safe='')}/{number}/{quote(name, safe='')}"
    return types.EmbeddedResource(
        resource=types.BlobResourceContents(uri=uri, blob=data, mime_type=media_type)
    )
