"""Between a2a-sdk's protobuf objects and ours, by way of the JSON that both speak."""

from collections.abc import Iterable, Sequence
from typing import Any

from a2a import types as sdk
from a2a.auth.user import User
from a2a.server.agent_execution import RequestContext
from a2a.server.context import ServerCallContext
from google.protobuf import json_format
from msgspec import structs

from ...behaviour.turn import Turn
from ...protocol import codec
from ...protocol.card import AgentCard
from ...protocol.content import as_parts
from ...protocol.errors import ConfigError, InvalidParams
from ...protocol.log import TaskLog, encode_task
from ...protocol.types import JsonObject, Message, Part, Role


def as_json(value: Any) -> JsonObject:
    converted: JsonObject = json_format.MessageToDict(value)
    return converted


def content_of(parts: Sequence[sdk.Part]) -> str | tuple[Part, ...]:
    if not parts:
        return ""
    if len(parts) == 1 and parts[0].HasField("text") and len(parts[0].ListFields()) == 1:
        return str(parts[0].text)
    return parts_of(parts)


def parts_of(parts: Iterable[sdk.Part]) -> tuple[Part, ...]:
    return tuple(codec.convert(as_json(part), Part) for part in parts)


def metadata_of(holder: Any) -> JsonObject | None:
    return as_json(holder.metadata) if holder.HasField("metadata") and holder.metadata else None


def message_of(message: sdk.Message) -> Message:
    return Message(
        message_id=message.message_id,
        role=Role.AGENT,
        parts=as_parts(content_of(message.parts)),
        metadata=metadata_of(message),
        extensions=tuple(message.extensions),
        reference_task_ids=tuple(message.reference_task_ids),
    )


def options_of(card: sdk.AgentCard) -> dict[str, Any]:
    """What the card says of the agent. The runtime states the addresses and capabilities itself."""
    if card.security_requirements:
        raise ConfigError(
            "The card has security_requirements, which nothing here would enforce. "
            "Clear them and serve with an authenticator, which states its own on the card."
        )
    # Protobuf leaves out an empty field, even a required one.
    filled: JsonObject = json_format.MessageToDict(card, always_print_fields_with_no_presence=True)
    try:
        ours = codec.convert({"capabilities": {}} | filled, AgentCard)
    except InvalidParams as error:
        raise ConfigError(f"The agent's card is wrong: {error}") from None
    optional = {
        "version": ours.version,
        "skills": ours.skills,
        "input_modes": ours.default_input_modes,
        "output_modes": ours.default_output_modes,
        "extensions": ours.capabilities.extensions,
        "provider": ours.provider,
        "documentation_url": ours.documentation_url,
        "icon_url": ours.icon_url,
    }
    given: dict[str, Any] = {name: value for name, value in optional.items() if value}
    for name in given.keys() & {"input_modes", "output_modes"}:
        # The SDK's samples say "text", and the runtime refuses a part that matches no mode.
        given[name] = ["text/plain" if mode == "text" else mode for mode in given[name]]
    return {"name": ours.name, "description": ours.description, **given}


class _Caller(User):
    def __init__(self, name: str) -> None:
        self._name = name

    @property
    def is_authenticated(self) -> bool:
        return bool(self._name)

    @property
    def user_name(self) -> str:
        return self._name


def request_context(turn: Turn, request: Any, task: sdk.Task | None) -> RequestContext:
    call = ServerCallContext(
        state={"turn": turn},
        user=_Caller(turn.caller),
        tenant=turn.tenant,
        requested_extensions=set(turn.extensions),
    )
    return RequestContext(call, request, turn.task_id, turn.context_id, task)


def send_request(turn: Turn) -> sdk.SendMessageRequest:
    request = sdk.SendMessageRequest(tenant=turn.tenant)
    json_format.Parse(codec.encode(turn.message), request.message)
    request.metadata.update(turn._info.continuation.metadata or {})
    request.configuration.accepted_output_modes.extend(turn.accepted_output_modes)
    return request


def task_before(turn: Turn) -> sdk.Task:
    """As it stood before this turn's message, which is the last entry of the log that the turn began with."""
    log = turn._info.log
    return _task(structs.replace(log, entries=log.entries[:-1]))


async def stored_task(turn: Turn) -> sdk.Task:
    return _task(await turn._output.port.stored_log())


def _task(log: TaskLog) -> sdk.Task:
    return json_format.Parse(encode_task(log), sdk.Task())
