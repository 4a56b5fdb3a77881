"""Our structs against the protocol's own definition, as a2a-sdk compiles it."""

import pytest
from a2a.types import a2a_pb2
from msgspec import structs

from a2a_actors.protocol import card, requests, types

OUR_NAMES = {"StreamResponse": "Event"}


@pytest.mark.parametrize("name", a2a_pb2.DESCRIPTOR.message_types_by_name)
def test_every_message_has_a_struct_with_the_same_fields(name):
    ours = OUR_NAMES.get(name, name)
    struct = next(getattr(module, ours) for module in (types, card, requests) if hasattr(module, ours))
    fields = a2a_pb2.DESCRIPTOR.message_types_by_name[name].fields
    assert {(f.name, f.encode_name) for f in structs.fields(struct)} == {
        (f.name, f.json_name) for f in fields
    }


@pytest.mark.parametrize("name", a2a_pb2.DESCRIPTOR.enum_types_by_name)
def test_enum_members_stand_at_their_numbers(name):
    theirs = {value.number: value.name for value in a2a_pb2.DESCRIPTOR.enum_types_by_name[name].values}
    assert dict(enumerate(member.value for member in getattr(types, name))) == theirs
