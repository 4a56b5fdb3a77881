import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from a2a_actors.protocol import codec
from a2a_actors.protocol.errors import CODES, InvalidParams, LimitExceeded, ParseError
from a2a_actors.protocol.requests import ListTasksRequest, SendMessageRequest
from a2a_actors.protocol.types import Part, TaskState

CANONICAL = {
    "message": {
        "messageId": "m",
        "role": "ROLE_USER",
        "parts": [{"text": "a"}, {"raw": "+/8=", "mediaType": "x/y"}, {"data": {"snake_case": None}}],
        "metadata": {"kept_as_is": "3"},
    },
    "configuration": {"historyLength": 3},
}

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
)


def read(value, kind=SendMessageRequest):
    return codec.decode(json.dumps(value).encode(), kind)


@pytest.mark.parametrize("three", ["3", 3.0, "3.0", "3e0"])
def test_every_spelling_reads_as_the_canonical_one(three):  # A2A#2087
    other = {
        "tenant": None,
        "unknown": [{"deep": 1}],
        "message": {
            "message_id": "m",
            "context_id": None,
            "role": 1,
            "kind": "message",
            "extensions": None,
            "parts": [
                {"text": "a", "raw": None, "data": None, "filename": None},
                {"raw": "-_8", "media_type": "x/y"},
                {"data": {"snake_case": None}},
            ],
            "metadata": {"kept_as_is": "3"},
        },
        "configuration": {"history_length": three, "return_immediately": None},
    }
    assert json.loads(codec.encode(read(other))) == CANONICAL


def test_timestamps_take_offsets_and_nanoseconds():
    def since(text):
        return read({"status_timestamp_after": text, "status": 2}, ListTasksRequest)

    assert since("2027-01-01T02:00:00+02:00") == since("2027-01-01T00:00:00.000000000Z")
    assert since("9999-12-31T23:59:59.999999999Z").status is TaskState.WORKING


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"role": "boss"}, "message.role"),
        ({"role": 7}, "message.role"),
        ({"role": True}, "message.role"),
        ({"messageId": 5}, "message.messageId"),
        ({"parts": [{}]}, r"message.parts\[0\]"),
        ({"parts": [{"text": "a", "url": "b"}]}, r"message.parts\[0\]"),
        ({"parts": [{"raw": "!"}]}, r"message.parts\[0\].raw"),
        ({"metadata": []}, "message.metadata"),
    ],
)
def test_a_wrong_field_is_named(change, named):
    with pytest.raises(InvalidParams, match=named):
        read({"message": {**CANONICAL["message"], **change}})


@pytest.mark.parametrize("payload", [b"", b"{", b'{"tenant":"\xff"}', b'{"tenant":"\\ud800"}', b"{} x"])
def test_what_is_not_json_is_a_parse_error(payload):
    with pytest.raises(ParseError):
        codec.decode(payload, ListTasksRequest)


@given(json_values)
def test_data_comes_back_exactly(value):
    assert json.loads(codec.encode(read({"data": value}, Part))) == {"data": value}


@given(json_values, st.integers(1, 4))
def test_depth_is_measured_outside_strings_only(value, limit):
    def depth(item):
        if not isinstance(item, list | dict):
            return 0
        return 1 + max(map(depth, item.values() if isinstance(item, dict) else item), default=0)

    value = ['[[["\\', {'\\"{{': value}, "", "]]"]
    payload = json.dumps(value).encode()
    codec.check_depth(payload, depth(value))
    with pytest.raises(LimitExceeded):
        codec.check_depth(payload, max(depth(value) - limit, 1))


def test_a_reason_tells_which_error_to_catch():
    first = {}
    for kind, codes in CODES.items():
        assert issubclass(kind, first.setdefault(codes.reason, kind))
