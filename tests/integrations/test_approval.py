import pytest

from a2a_actors import Message, Part, Role
from a2a_actors.integrations.approval import is_approval


def answer(*parts):
    parts = [Part(text=part) if isinstance(part, str) else part for part in parts]
    return Message(message_id="m", role=Role.USER, parts=tuple(parts))


@pytest.mark.parametrize(
    "parts",
    [["yes"], [" Yes!\n"], ["OK."], [Part(data=True)], ["", Part(data={"approved": True})], ["y", "approve"]],
)
def test_a_clear_yes_approves(parts):
    assert is_approval(answer(*parts))


@pytest.mark.parametrize(
    "parts",
    [
        *[[text] for text in ("", "no", "yes?", "not ok", "yesterday", "yes, but only the first")],
        *[[Part(data=data)] for data in (1, None, False, {}, {"approved": "false"}, {"approved": 1})],
        [Part(data={"approved": True, "amount": 5})],
        ["yes", Part(data={"approved": False})],
        [Part(raw=b"yes")],
    ],
)
def test_nothing_else_does(parts):
    assert not is_approval(answer(*parts))
