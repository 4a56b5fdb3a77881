"""Our ProtoJSON against protobuf's own parser, and the translation to and from 0.3."""

import json
import re
from contextlib import suppress

import msgspec
import pytest
from a2a.types import a2a_pb2
from google.protobuf import json_format
from hypothesis import strategies as st

from a2a_actors.protocol import card, codec, requests, types, v03
from a2a_actors.protocol.errors import A2AError, LimitExceeded
from a2a_actors.protocol.requests import Operation
from a2a_actors.protocol.v03 import card as v03_card
from tests.fuzz.generating import MESSAGES, as_json, damaged, documents, fuzz, junk, values


def struct_for(name):
    name = {"StreamResponse": "Event"}.get(name, name)
    return next(getattr(module, name) for module in (types, card, requests) if hasattr(module, name))


def by_protobuf(name, payload):
    """As canonical JSON, or None if it is refused."""
    with suppress(json_format.ParseError):
        message = json_format.Parse(payload, getattr(a2a_pb2, name)(), ignore_unknown_fields=True)
        # We do not tell a send without a configuration from one with an empty configuration.
        if name == "SendMessageRequest":
            message.configuration.SetInParent()
        return json_format.MessageToDict(message)
    return None


def by_us(name, payload):
    with suppress(A2AError):
        read = by_protobuf(name, codec.encode(codec.decode(payload, struct_for(name))))
        return "written so that protobuf refuses it" if read is None else read
    return None


@fuzz(st.sampled_from(sorted(MESSAGES)).flatmap(lambda name: st.tuples(st.just(name), documents(name))))
def test_every_spelling_of_a_message_reads_as_protobuf_reads_it(case):
    name, payload = case[0], as_json(case[1])
    assert by_us(name, payload) == by_protobuf(name, payload) is not None


def spelled(pattern):
    return st.from_regex(re.compile(pattern, re.ASCII), fullmatch=True) | junk


_NUMBER = r"-?\d+(\.\d+)?([eE][+-]?\d+)?"
_RFC_3339 = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d{1,9})?(Z|[+-]\d\d:[0-5]\d)"
_STATES = {way for v in a2a_pb2.TaskState.DESCRIPTOR.values for way in (v.name, v.number, str(v.number))}


def _matches(pattern, value):
    return isinstance(value, str) and re.fullmatch(pattern, value, re.ASCII)


# By field: its message, odd values for it, and where we mean to differ.
ODD_VALUES = {
    "pageSize": (
        "ListTasksRequest",
        spelled(r"[ +-]?[0-9_]{1,11}(\.[05]{0,2})?([eE][+-]?\d{1,3})? ?"),
        # protobuf takes whatever Python's `int` and `float` do, such as "+1" and "1_0". We keep to JSON's
        # numbers.
        lambda value, ours: ours is None and isinstance(value, str) and not _matches(_NUMBER, value),
    ),
    "includeArtifacts": ("ListTasksRequest", spelled("true|false|1"), lambda value, ours: False),
    "contextId": ("ListTasksRequest", junk, lambda value, ours: False),
    "status": (
        "ListTasksRequest",
        spelled(r"(TASK_STATE_)?(WORKING|working|NEW)|-?\d(\.0)?") | st.integers(-1, 10),
        # protobuf drops or keeps a state that it does not know. A filter that was dropped would list the
        # wrong tasks, so we refuse it. We read "2.0" as 2 here, as both do for an integer field.
        lambda value, ours: isinstance(value, bool) or str(value) not in map(str, _STATES),
    ),
    "raw": (
        "Part",
        spelled(r"[AQw+/_ \n-]{0,9}={0,3}"),
        # protobuf skips what is not base64, and so loses data unseen. We refuse it.
        lambda value, ours: (
            ours is None and not _matches(r"([\w+/-]{4})*([\w+/-]{2}(==)?|[\w+/-]{3}=?)?", value)
        ),
    ),
    "statusTimestampAfter": (
        "ListTasksRequest",
        spelled(
            r"(0001|2024|9999)-(01|02|12)-(01|29|31)[Tt ](00|23|24):(00|59):(00|59|60)(\.\d{0,6}0{0,4})?"
        ).flatmap(
            lambda start: st.sampled_from(["Z", "z", "", "+01:00", "-23:59", "+0100", "+24:00"]).map(
                lambda zone: start + zone if isinstance(start, str) else start
            )
        ),
        # Each is lenient in its own way outside the form that ProtoJSON prescribes: we take a space or a
        # lower-case letter, as RFC 3339 does, and refuse an offset of a day. We keep microseconds, not
        # nanoseconds, and take a time that only its offset moves out of the years 1 to 9999.
        lambda value, ours: (
            not _matches(_RFC_3339, value)
            or _matches(r".*\+24:00|.*\.\d{7}.*|(0001-01-01T.*\+|9999-12-31T.*-)\d\d:\d\d", value)
        ),
    ),
}


@pytest.mark.parametrize("field", ODD_VALUES)
@fuzz(data=st.data())
def test_odd_values_are_taken_or_refused_as_by_protobuf(field, data):
    name, strategy, is_meant = ODD_VALUES[field]
    value = data.draw(strategy.filter(lambda value: value is not None))
    payload = as_json({field: value})
    ours = by_us(name, payload)
    assert ours == by_protobuf(name, payload) or is_meant(value, ours)


def _depth(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return 0 if inner is None else 1 + max(map(_depth, inner), default=0)


@fuzz(st.lists(values, max_size=4), st.booleans())
def test_depth_is_measured_exactly(value, ensure_ascii):
    payload = json.dumps([value], ensure_ascii=ensure_ascii).encode()
    codec.check_depth(payload, _depth(value) + 1)
    with pytest.raises(LimitExceeded):
        codec.check_depth(payload, _depth(value))


@st.composite
def results(draw):
    operation = draw(st.sampled_from([each for each in v03.METHODS if each is not Operation.EXTENDED_CARD]))
    if operation is Operation.DELETE_PUSH:
        return operation, requests.Empty()
    name = "StreamResponse" if operation.streams else operation.response_type.__name__
    return operation, codec.convert(draw(documents(name)), operation.response_type)


def _parsed(value):
    return msgspec.json.decode(codec.encode(value))


def _as_0_3_carries_it(value):
    """0.3 has no tenant and no page token, and the mark of wrapped data cannot tell `{}` from no metadata."""
    if isinstance(value, list):
        return [_as_0_3_carries_it(item) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {key: item for key, item in value.items() if key not in ("tenant", "nextPageToken")}
    return {key: _as_0_3_carries_it(item) for key, item in kept.items() if (key, item) != ("metadata", {})}


@fuzz(results())
def test_a_result_survives_0_3(case):
    operation, result = case
    old = _parsed(v03.result_down(operation, _parsed(result)))
    back = codec.convert(v03.result_up(operation, old), operation.response_type)
    assert _as_0_3_carries_it(_parsed(back)) == _as_0_3_carries_it(_parsed(result))


@fuzz(documents("SendMessageRequest"))
def test_a_send_survives_0_3(document):
    request = codec.convert({**document, "tenant": ""}, requests.SendMessageRequest)
    old = _parsed(v03.params_down(Operation.SEND, _parsed(request)))
    sent, back = _parsed(request), _parsed(codec.convert(v03.params_up(Operation.SEND, old), type(request)))
    sent.get("configuration", {}).get("taskPushNotificationConfig", {}).pop("taskId", None)  # the send's own
    for each in (sent, back):
        each.setdefault("configuration", {})
    assert _as_0_3_carries_it(back) == _as_0_3_carries_it(sent)


@fuzz(results(), st.data())
def test_a_damaged_result_of_0_3_is_read_or_refused(case, data):
    operation, result = case
    old = data.draw(damaged(st.just(v03.result_down(operation, _parsed(result)))))
    with suppress(A2AError):
        read = codec.convert(v03.result_up(operation, codec.decode(as_json(old), object)), type(result))
        assert codec.decode(codec.encode(read), type(result)) == read


@fuzz(documents("AgentCard"), st.data())
def test_a_damaged_card_of_0_3_is_read_or_refused(document, data):
    interface = card.AgentInterface(
        url="https://agent.invalid", protocol_binding="JSONRPC", protocol_version="0.3"
    )
    new = msgspec.structs.replace(codec.convert(document, card.AgentCard), supported_interfaces=(interface,))
    old = v03_card.card_for_both(new)
    del old["supportedInterfaces"]
    assert v03_card.card_up(_parsed(old)).supported_interfaces == (interface,)
    with suppress(A2AError):
        assert isinstance(
            v03_card.card_up(codec.decode(as_json(data.draw(damaged(st.just(old)))), object)), card.AgentCard
        )
