"""Reads a caller's answer to a request for approval. Only a clear yes approves."""

from ..protocol.types import Message, Part

_YES = frozenset({"yes", "y", "ok", "okay", "approve", "approved"})


def is_approval(answer: Message) -> bool:
    """Every part must say yes and nothing more, so that "yes, but only the first" approves nothing."""
    parts = [part for part in answer.parts if part.text is None or part.text.strip()]
    return bool(parts) and all(map(_says_yes, parts))


def _says_yes(part: Part) -> bool:
    if part.text is not None:
        return part.text.strip().rstrip(".!").lower() in _YES
    if isinstance(part.data, dict):
        return part.data.keys() == {"approved"} and part.data["approved"] is True
    return part.data is True
