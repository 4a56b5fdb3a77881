"""Replies for the clients of frameworks that would otherwise garble an answer or lose it.

docs/guides/frameworks.md says what each one gets. Only LiteLLM names itself, so the others are told by
the shape of their requests. That can be a mistake, so each reply is still valid A2A and has the whole answer.
Events and results here are parsed JSON of 1.0, which is consumed.
"""

import re
from collections.abc import Iterable, Mapping
from itertools import groupby
from types import MappingProxyType
from typing import Any

from ...protocol import v03
from ...protocol.errors import InvalidParams
from ...protocol.ids import new_id
from ...protocol.requests import Operation
from ...protocol.types import PARKED, SETTLED, STATE_NAMES, JsonObject, Message, TaskState

HEADER = "a2a-quirks"

_PYTHON_CLIENT = "python-httpx/"
_ADK_MARK = "is_user_input"
_ADK_QUOTE = "For context: below is a transcript of what another agent did"
_BARE_UUID = re.compile("[0-9a-f]{32}")
_UUID_LENGTH = 36


class Quirks:
    """One instance serves one request. This base changes nothing."""

    names_no_task = False  # so its answer to a question has only the context

    def applies_to(self, first_event: bytes) -> bool:
        return True

    def events(self, event: JsonObject) -> list[JsonObject]:
        """What a stream sends in place of this event."""
        return [event]

    def result(self, event: JsonObject) -> JsonObject:
        """What a blocking send answers in place of this task or message."""
        return event

    def in_0_3(self, event: JsonObject) -> JsonObject:
        return v03.event_down(event, SETTLED)


class _Chunks:
    """Adds up each artifact's chunks into one. It holds no more than one turn's output."""

    def __init__(self) -> None:
        self._updates: dict[str, JsonObject] = {}

    def add(self, update: JsonObject) -> list[JsonObject]:
        """The whole artifact's event, if this chunk is its last. `update` is left as it is."""
        artifact = update["artifact"]
        key = artifact["artifactId"]
        if not update.get("append") or key not in self._updates:
            self._updates[key] = update | {"artifact": artifact | {"parts": []}}
        held = self._updates[key]
        held["artifact"]["parts"] += map(dict, artifact["parts"])
        for whole, piece in ((held, update), (held["artifact"], artifact)):
            if "metadata" in piece:
                whole["metadata"] = whole.get("metadata", {}) | piece["metadata"]
        return [self._take(key, is_whole=True)] if update.get("lastChunk") else []

    def rest(self, state: str) -> list[JsonObject]:
        """The artifacts that no last chunk has closed, once `state` ends the turn."""
        return [self._take(key, _ends_well(state)) for key in list(self._updates)] if state in SETTLED else []

    def _take(self, key: str, is_whole: bool) -> JsonObject:
        update = self._updates.pop(key)
        parts: list[JsonObject] = []
        for is_plain, group in groupby(update["artifact"]["parts"], lambda part: part.keys() == {"text"}):
            run = list(group)
            parts += [{"text": "".join(part["text"] for part in run)}] if is_plain else run
        update["artifact"]["parts"] = [part for part in parts if part != {"text": ""}] or parts
        return {"artifactUpdate": update | {"lastChunk": is_whole}}


class Adk(Quirks):
    """It shows chunks as they come and keeps only the last, so the last one replaces them with the whole."""

    def __init__(self) -> None:
        self._chunks = _Chunks()

    def events(self, event: JsonObject) -> list[JsonObject]:
        if update := event.get("artifactUpdate"):
            return self._chunks.add(update) or [event]
        state = _status(event)["state"]
        return [*self._chunks.rest(state), event] if _ends_well(state) else [event]


class _MaybeAdk(Adk):
    """Its answer to a question bears no mark, but the message that began the task does."""

    _is_adk: bool | None = None

    def applies_to(self, first_event: bytes) -> bool:
        if self._is_adk is None:
            marks = (b'"%b":true' % _ADK_MARK.encode(), b'"text":"%b' % _ADK_QUOTE.encode())
            self._is_adk = any(mark in first_event for mark in marks)
        return self._is_adk


class Strands(Quirks):
    """It puts a newline after each chunk, so each artifact comes as one."""

    def __init__(self) -> None:
        self._chunks = _Chunks()

    def events(self, event: JsonObject) -> list[JsonObject]:
        if update := event.get("artifactUpdate"):
            return self._chunks.add(update)
        return [*self._chunks.rest(_status(event)["state"]), event]


class CrewAi(Strands):
    """Its result is all text of the stream with blanks between, and its model sees only status messages.

    So the last status also has the output, as data, which the result leaves out.
    """

    def __init__(self) -> None:
        super().__init__()
        self._output: dict[str, list[JsonObject]] = {}

    def events(self, event: JsonObject) -> list[JsonObject]:
        events = super().events(_without_note(event))
        for each in events:
            if update := each.get("artifactUpdate"):
                self._output[update["artifact"]["artifactId"]] = list(map(dict, update["artifact"]["parts"]))
        if (update := event.get("statusUpdate")) and (state := update["status"]["state"]) in SETTLED:
            parts = [part for parts in self._output.values() for part in parts]
            facts = {
                "state": "" if _ends_well(state) else STATE_NAMES[state],
                "answer": _text(parts),
                "data": [part["data"] for part in parts if "data" in part],
            }
            if data := {name: fact for name, fact in facts.items() if fact}:
                message = update["status"].setdefault("message", _message(update, []))
                message["parts"].append({"data": data})
        return events


class LiteLlm(Quirks):
    """It takes progress notes for part of the answer, and reads one artifact of a task or else its status."""

    def events(self, event: JsonObject) -> list[JsonObject]:
        return [_without_note(event)]

    def result(self, event: JsonObject) -> JsonObject:
        if (task := event.get("task")) and "artifacts" in task:
            task["status"]["message"] = _all_text(task)
        return event


class Agno(Quirks):
    """It takes a Task for the end of a stream, and reads a task's answer from its history alone."""

    names_no_task = True

    def events(self, event: JsonObject) -> list[JsonObject]:
        if task := event.get("task"):
            event = {"statusUpdate": _ids(task) | {"status": task["status"]}}
        if update := event.get("artifactUpdate"):  # It reads only the first text part.
            parts = update["artifact"]["parts"]
            update["artifact"]["parts"] = [{"text": _text(parts)}, *(p for p in parts if "text" not in p)]
        elif (status := _status(event))["state"] in SETTLED and "message" in status:
            return [{"message": _message(event["statusUpdate"], status["message"]["parts"])}, event]
        return [event]

    def result(self, event: JsonObject) -> JsonObject:
        if message := event.get("message"):
            status = {"state": TaskState.COMPLETED.value, "message": message}
            event = {"task": {"id": "", "contextId": message["contextId"], "status": status}}
        event["task"]["history"] = [_all_text(event["task"])]
        return event


class FastA2a(Quirks):
    """It calls the methods of 0.3 and reads the objects of 1.0, so a reply has the members of both."""

    def in_0_3(self, event: JsonObject) -> JsonObject:
        (key,) = event
        item = super().in_0_3(event)
        holders = [item, item.get("artifact"), item.get("status", {}).get("message")]
        for holder in (*holders, *item.get("artifacts", ()), *item.get("history", ())):
            for part in (holder or {}).get("parts", ()):
                part |= v03.file_up(part.get("file", {}))
        return item | {key: item}


_BY_NAME: Mapping[str, type[Quirks] | None] = MappingProxyType(
    {"none": None} | {kind.__name__.lower(): kind for kind in (Adk, Agno, CrewAi, FastA2a, LiteLlm, Strands)}
)


def quirks_in_1_0(headers: Mapping[str, str], message: Message) -> Quirks | None:
    """For a streamed send."""
    if HEADER in headers:
        return _named(headers[HEADER])
    if not headers.get("user-agent", "").startswith(_PYTHON_CLIENT):
        return None
    if any(_is_of_adk(part.metadata, part.text) for part in message.parts):
        return Adk()
    return _MaybeAdk() if message.task_id else None


def quirks_in_0_3(
    headers: Mapping[str, str], operation: Operation, call_id: object, params: Any
) -> Quirks | None:
    """`params` are as they came, and not checked yet."""
    if operation not in (Operation.SEND, Operation.STREAM, Operation.GET):
        return None
    if HEADER in headers:
        return _named(headers[HEADER])
    user_agent = headers.get("user-agent", "")
    if user_agent.startswith("litellm/"):
        return LiteLlm()
    if not user_agent.startswith(_PYTHON_CLIENT):
        return None
    match params:
        case {"message": {"kind": _} as message, "configuration": {"acceptedOutputModes": modes}}:
            return _of_sdk_client(message, modes) if operation is Operation.STREAM else None
        case {"message": {"kind": _}}:
            return None
        case {"message": {"messageId": str(message_id), "parts": [{"kind": _}, *_]}}:
            return Agno() if message_id == call_id and len(message_id) == _UUID_LENGTH else None
        case {"message": _}:
            return FastA2a()
    return FastA2a() if call_id is None else None


def _of_sdk_client(message: Any, modes: object) -> Quirks | None:
    """These frameworks all call through a2a-sdk 0.3, and differ only in how they fill its fields."""
    match message:
        case {"parts": list(parts)} if any(
            type(part) is dict and _is_of_adk(part.get("metadata"), part.get("text")) for part in parts
        ):
            return Adk()
        case {"referenceTaskIds": earlier} if modes and (earlier == [] or modes == ["application/json"]):
            return CrewAi()
        case {"taskId": _}:
            return _MaybeAdk()
        case {"messageId": str(message_id), **others} if others.keys() == {"kind", "role", "parts"}:
            return Strands() if modes == [] and _BARE_UUID.fullmatch(message_id) else None
    return None


def _is_of_adk(metadata: object, text: object) -> bool:
    """Its messages have the user's words, which it marks, or those of another agent, which it quotes."""
    return (type(metadata) is dict and _ADK_MARK in metadata) or (
        type(text) is str and text.startswith(_ADK_QUOTE)
    )


def _named(name: str) -> Quirks | None:
    if name.lower() not in _BY_NAME:
        raise InvalidParams(f"The header A2A-Quirks must be one of {', '.join(_BY_NAME)}.")
    kind = _BY_NAME[name.lower()]
    return kind() if kind else None


def _ends_well(state: str) -> bool:
    return state == TaskState.COMPLETED or state in PARKED


def _status(event: JsonObject) -> JsonObject:
    status: JsonObject = (event.get("task") or event["statusUpdate"])["status"]
    return status


def _without_note(event: JsonObject) -> JsonObject:
    if "artifactUpdate" not in event and (status := _status(event))["state"] not in SETTLED:
        status.pop("message", None)
    return event


def _text(parts: Iterable[JsonObject]) -> str:
    return "\n".join(part["text"] for part in parts if part.get("text"))


def _ids(holder: JsonObject) -> JsonObject:
    return {"taskId": holder.get("taskId") or holder["id"], "contextId": holder["contextId"]}


def _message(holder: JsonObject, parts: Iterable[JsonObject]) -> JsonObject:
    """The agent's, with the text of `parts`, for the task that `holder` is or names."""
    text = _text(parts)
    return _ids(holder) | {
        "messageId": new_id(),
        "role": "ROLE_AGENT",
        "parts": [{"text": text}] if text else [],
    }


def _all_text(task: JsonObject) -> JsonObject:
    holders = [*task.get("artifacts", ()), _without_note({"task": task})["task"]["status"].get("message", {})]
    return _message(task, [part for holder in holders for part in holder.get("parts", ())])
