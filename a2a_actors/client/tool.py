"""An agent as a tool for a language model: a name, a description, a schema, and a call that returns text."""

from collections.abc import Iterator, Mapping
from typing import Any, final

import msgspec

from ..net.errors import ConnectionFailed
from ..protocol.card import AgentCard
from ..protocol.codec import encode
from ..protocol.errors import A2AError, StillWorking
from ..protocol.types import Part, Task, TaskState
from ..runtime.handle import AgentHandle
from .config import TOOL_PREFIX

_LONGEST_DESCRIPTION = 1024  # what the strictest model APIs take
_CUT = "\n[cut: the answer is longer than max_output_bytes]"
_ARGUMENTS = (
    (
        "message",
        "The request, or the answer to the agent's question. Leave it out only to go on waiting for task_id.",
    ),
    ("task_id", "From an earlier result, to answer its question or to go on waiting."),
    ("context_id", "From an earlier result, to continue that conversation."),
)


class _Arguments(msgspec.Struct, forbid_unknown_fields=True):
    message: str | None = None
    task_id: str | None = None
    context_id: str | None = None


def tool_schema() -> dict[str, Any]:
    properties = {key: {"type": "string", "description": text} for key, text in _ARGUMENTS}
    return {"type": "object", "properties": properties, "additionalProperties": False}


@final
class AgentTool:
    def __init__(self, agent: AgentHandle, name: str, max_output_bytes: int) -> None:
        self._agent = agent
        self._max_output_bytes = max_output_bytes
        self.name = TOOL_PREFIX + name
        self.input_schema = tool_schema()

    @property
    def description(self) -> str:
        try:
            return _description(self._agent.card)
        except ConnectionFailed:  # A lazy connection has no card yet.
            return f"Calls the agent {self.name.removeprefix(TOOL_PREFIX)}."

    async def call(self, arguments: Mapping[str, Any] | str) -> str:
        """Take a model's arguments, parsed or as JSON. Failures come back as text too, for the model to read.

        The first line is JSON with the state and the ids. Cancelling the call cancels a task that it started.
        """
        try:
            if isinstance(arguments, str):
                asked = msgspec.json.decode(arguments, type=_Arguments)
            else:
                asked = msgspec.convert(arguments, _Arguments)
        except msgspec.DecodeError as error:
            return self._result("error", f"The arguments are wrong: {error}")
        task_id, context_id = asked.task_id or "", asked.context_id or ""
        try:
            if asked.message:
                task = await self._agent.send(asked.message, task_id=task_id, context_id=context_id)
            elif task_id:
                task = await self._agent.wait(task_id)
            else:
                return self._result("error", "Give a message, or the task_id to go on waiting for.")
        except StillWorking as error:
            advice = "Call again with this task_id and no message to go on waiting."
            return self._result("working", "", error.task_id, error.context_id, advice)
        except A2AError as error:
            text = f"{type(error).__name__}: {error} {error.remote_message}".strip()
            return self._result("error", text, error.metadata.get("taskId", task_id), context_id)
        advice = "Call again with this task_id, and the answer as message." if task.state.is_parked else ""
        text = "\n".join(filter(None, _task_as_lines(task)))
        return self._result(str(task.state), text, task.id, task.context_id, advice)

    def _result(
        self, state: str, text: str, task_id: str = "", context_id: str = "", advice: str = ""
    ) -> str:
        """The ids come first, so that truncation cannot drop them and the agent's text cannot forge them."""
        facts = {"state": state, "task_id": task_id, "context_id": context_id, "next": advice}
        result = encode({key: value for key, value in facts.items() if value}) + b"\n" + text.encode()
        if len(result) <= self._max_output_bytes:
            return result.decode().rstrip("\n")
        kept = result[: max(0, self._max_output_bytes - len(_CUT))].decode(errors="ignore")
        return kept + _CUT[: self._max_output_bytes]


def _description(card: AgentCard) -> str:
    skills = [f"- {s.name}: {s.description}" for s in card.skills if s.description != card.description]
    text = "\n".join([f"Calls the agent {card.name}: {card.description}", *skills])
    return text if len(text) <= _LONGEST_DESCRIPTION else text[: _LONGEST_DESCRIPTION - 3] + "..."


def _task_as_lines(task: Task) -> Iterator[str]:
    said = task.status.message.parts if task.status.message else ()
    if task.state is not TaskState.COMPLETED:
        yield from map(_part_as_text, said)  # the question or the reason, before output that may be cut
    for artifact in task.artifacts:
        yield artifact.text
        yield from (_part_as_text(part) for part in artifact.parts if part.text is None)
    if task.state is TaskState.COMPLETED:
        is_repeat = task.status.text == task.text and any(artifact.text for artifact in task.artifacts)
        yield from (_part_as_text(part) for part in said if part.text is None or not is_repeat)


def _part_as_text(part: Part) -> str:
    if part.is_thought:
        return ""
    if part.text is not None:
        return part.text
    if part.is_data:
        return encode(part.data).decode()
    facts = part.filename, part.media_type, part.url or f"{len(part.raw or b'')} bytes"
    return f"[file: {', '.join(filter(None, facts))}]"
