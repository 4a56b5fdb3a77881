"""What the fuzz tests generate. They are seeded and short; for a long run with other values:

FUZZ_EXAMPLES=3000 FUZZ_SEED=1 pytest tests/fuzz
"""

import base64
import copy
import json
import os
from datetime import UTC, datetime, timedelta, timezone
from functools import cache

from a2a.types import a2a_pb2
from google.api import field_behavior_pb2
from google.protobuf.descriptor import FieldDescriptor
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

MESSAGES = a2a_pb2.DESCRIPTOR.message_types_by_name


def fuzz(*strategies, **named):
    examples = int(os.environ.get("FUZZ_EXAMPLES", 40))
    chosen = settings(max_examples=examples, suppress_health_check=list(HealthCheck), derandomize=False)
    return lambda test: seed(int(os.environ.get("FUZZ_SEED", 0)))(chosen(given(*strategies, **named)(test)))


texts = st.text(max_size=8) | st.sampled_from(["\0", "\u2028", "\r\n", '"\\', "[{", "%", "a/b", "..", "null"])


def _nested(leaves):
    return st.recursive(
        leaves,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
        max_leaves=4,
    )


# protobuf holds every number as a double.
values = _nested(st.none() | st.booleans() | st.integers(-(2**53), 2**53) | st.floats(-1e300, 1e300) | texts)
_EDGES = [
    -1,
    2**31,
    2**63,
    10**400,
    1e308,
    0.5,
    "",
    "1e99",
    "x" * 2000,
    "\ud800",
    float("nan"),
    [[]],
    [{}],
    [None],
]
_EDGES += ["0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59.9999999-23:59", "ROLE_UNSPECIFIED", "unknown"]
junk = st.sampled_from(_EDGES) | values


@st.composite
def _timestamps(draw):
    moment = draw(st.datetimes(datetime(2, 1, 1), datetime(9998, 1, 1), timezones=st.just(UTC)))
    moment = moment.astimezone(timezone(timedelta(minutes=draw(st.integers(-1439, 1439)))))
    written = moment.isoformat(timespec=draw(st.sampled_from(["seconds", "milliseconds", "microseconds"])))
    return written.replace("+00:00", "Z")


@st.composite
def _base64(draw):
    encode = draw(st.sampled_from([base64.b64encode, base64.urlsafe_b64encode]))
    return encode(draw(st.binary(max_size=7))).decode().rstrip(draw(st.sampled_from(["", "="])))


_int32 = st.integers(0, 100) | st.integers(-(2**31), 2**31 - 1)
_SCALARS = {
    FieldDescriptor.TYPE_STRING: texts,
    FieldDescriptor.TYPE_BOOL: st.booleans(),
    FieldDescriptor.TYPE_BYTES: _base64(),
    FieldDescriptor.TYPE_INT32: _int32.flatmap(
        lambda n: st.sampled_from([n, str(n), float(n), f"{n}.0", f"{n}e0"])
    ),
}
_WELL_KNOWN = {
    "Struct": st.dictionaries(texts, values, max_size=2),
    "Value": values,
    "Timestamp": _timestamps(),
}


def _field_values(field):
    kind = field.message_type
    if kind and kind.GetOptions().map_entry:
        return st.dictionaries(texts, _field_values(kind.fields_by_name["value"]), max_size=2)
    if field.enum_type:
        one = st.sampled_from([way for v in field.enum_type.values[1:] for way in (v.name, v.number)])
    elif kind:
        one = _WELL_KNOWN[kind.name] if kind.name in _WELL_KNOWN else documents(kind.name)
    else:
        one = _SCALARS[field.type]
    return st.lists(one, min_size=_is_required(field), max_size=2) if field.is_repeated else one


def _is_required(field):
    return field_behavior_pb2.REQUIRED in field.GetOptions().Extensions[field_behavior_pb2.field_behavior]


@cache
def documents(name):
    """A message of `a2a.proto` as parsed JSON, in any of the spellings that ProtoJSON allows."""
    descriptor = MESSAGES[name]
    choices = [oneof.fields for oneof in descriptor.oneofs if len(oneof.fields) > 1]
    rivals = {field for fields in choices for field in fields}
    strategies = {field: _field_values(field) for field in descriptor.fields}
    manners = st.sampled_from(["absent", "given", "given", "null"])

    @st.composite
    def build(draw):
        chosen = {draw(st.sampled_from(list(fields))) for fields in choices}
        is_snake_case, has_unknown = draw(st.sampled_from([(0, 0), (0, 0), (1, 0), (0, 1)]))
        document = {"fromTheFuture": draw(values)} if has_unknown else {}
        for field, strategy in strategies.items():
            if field in rivals - chosen:
                continue
            manner = "given" if field in chosen or _is_required(field) else draw(manners)
            if manner != "absent":
                key = field.name if is_snake_case else field.json_name
                document[key] = draw(strategy) if manner == "given" else None
        return document

    return build()


def _places(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [place for key in keys for place in ((value, key), *_places(value[key]))]


@st.composite
def damaged(draw, strategy):
    """With up to two values, at any depth, removed or replaced by junk."""
    holder = [copy.deepcopy(draw(strategy))]
    for _ in range(draw(st.integers(0, 2))):
        places = _places(holder)[::-1]
        container, key = places[draw(st.integers(0, len(places) - 1))]
        if container is not holder and draw(st.booleans()):
            del container[key]
        else:
            container[key] = copy.deepcopy(draw(junk))
    return holder[0]


_SPLICES = [b"", b"\r\n", b"\n", b"\r", b" ", b"\0", b"\xff", b"\xef\xbb\xbf", b"%", b":", b'"', b"\\", b"-1"]
_SPLICES += [b"9" * 5000, b"[" * 2000]


@st.composite
def garbled(draw, strategy):
    """With up to three short stretches of its bytes replaced."""
    data = draw(strategy)
    for _ in range(draw(st.integers(0, 3))):
        at, gone = draw(st.integers(0, len(data))), draw(st.integers(0, 3))
        data = data[:at] + draw(st.sampled_from(_SPLICES) | st.binary(max_size=3)) + data[at + gone :]
    return data


cuts = st.lists(st.integers(1, 200), max_size=6)


def in_pieces(data, lengths):
    pieces = []
    for length in lengths:
        pieces.append(data[:length])
        data = data[length:]
    return [piece for piece in (*pieces, data) if piece]


def as_json(document):
    return json.dumps(document).encode()
