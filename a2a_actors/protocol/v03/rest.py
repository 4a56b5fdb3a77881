"""The HTTP+JSON binding of A2A 0.3, which is the ProtoJSON of that version's own messages."""

import base64
import binascii
from contextlib import suppress
from types import MappingProxyType
from typing import Any

from ..requests import Operation
from ..types import JsonObject

PREFIX = "/v1"
METHODS = MappingProxyType(
    {
        Operation.SEND: "POST",
        Operation.STREAM: "POST",
        Operation.GET: "GET",
        Operation.CANCEL: "POST",
        Operation.SUBSCRIBE: "GET",
    }
)


def send_down(params: JsonObject) -> JsonObject:
    """From the params of a send in the JSON-RPC of 0.3, which it consumes."""
    message, configuration = params["message"], params["configuration"]
    del message["kind"]
    message.pop("referenceTaskIds", None)
    message["role"] = f"ROLE_{message['role'].upper()}"
    message["content"] = parts = message.pop("parts")
    for part in parts:
        if (kind := part.pop("kind")) == "data":
            part["data"] = {"data": part["data"]}
        elif kind == "file" and "uri" in (file := part["file"]):
            file["fileWithUri"] = file.pop("uri")
        elif kind == "file":
            # a2a-sdk puts base64 text in this field of bytes, so it is encoded twice.
            file["fileWithBytes"] = base64.b64encode(file.pop("bytes").encode()).decode()
        for name in part.keys() & {"filename", "mediaType"}:
            del part[name]  # Only files have them, and a protobuf parser refuses unknown fields.
    if "pushNotificationConfig" in configuration:
        configuration["pushNotification"] = configuration.pop("pushNotificationConfig")
    return params


def result_up(value: Any) -> Any:
    """Give any result's messages and parts, in place, the shape that they have in the JSON-RPC of 0.3."""
    if type(value) is list:
        for item in value:
            result_up(item)
    elif type(value) is dict:
        if "content" in value:
            value["parts"] = value.pop("content")
        for key, item in value.items():
            if key == "parts" and type(item) is list:
                for part in item:
                    _part_up(part)
            elif key != "metadata":
                result_up(item)
    return value


def _part_up(part: Any) -> None:
    if type(part) is not dict:
        return
    if type(data := part.get("data")) is dict and data.keys() == {"data"}:
        part["data"] = data["data"]
    if type(file := part.get("file")) is dict:
        if "fileWithUri" in file:
            file["uri"] = file.pop("fileWithUri")
        if "fileWithBytes" in file:
            file["bytes"] = file.pop("fileWithBytes")
            with suppress(binascii.Error, TypeError, ValueError):
                inner = base64.b64decode(file["bytes"])
                base64.b64decode(inner, validate=True)
                file["bytes"] = inner.decode()  # It was encoded twice, as a2a-sdk does.
