"""Event streams, webhook URLs and configuration files. A URL is only parsed, never resolved or called."""

import json
import re
import tempfile
from contextlib import suppress
from pathlib import Path

import h11
import pytest
from hypothesis import strategies as st

from a2a_actors.cli.serve.files import read_limits, read_tokens
from a2a_actors.client.config_file import load_agents
from a2a_actors.client.transports.sse import EventParser
from a2a_actors.protocol.errors import ConfigError, InvalidParams, LimitExceeded
from a2a_actors.webhooks.address_policy import AddressPolicy, parse_target
from tests.fuzz.generating import as_json, damaged, fuzz, garbled, in_pieces, texts

_short_cuts = st.lists(st.integers(1, 9), max_size=20)
_line = st.text(st.characters(codec="utf-8", exclude_characters="\r\n"), max_size=6).map(str.encode)
_events = st.lists(
    st.tuples(st.none() | st.integers(0).map(str), st.lists(_line, min_size=1, max_size=3)), max_size=3
)


def _written(events, newline):
    lines = []
    for event_id, data in events:
        lines += [b": comment", b"retry: 1", *([b"id: " + event_id.encode()] if event_id else [])]
        lines += [*(b"data: " + line for line in data), b""]
    return b"".join(line + newline for line in lines)


def _read(pieces, limit):
    parser = EventParser(limit)
    return [event for piece in pieces for event in parser.feed(piece)]


_newlines = st.sampled_from([b"\n", b"\r", b"\r\n"])


@fuzz(_events, _newlines, _short_cuts)
def test_events_come_out_as_they_went_in(events, newline, lengths):
    expected = [(event_id, b"\n".join(data)) for event_id, data in events if data != [b""]]
    assert _read(in_pieces(_written(events, newline), lengths), 1000) == expected


@fuzz(garbled(st.builds(_written, _events, _newlines)), _short_cuts)
def test_a_garbled_stream_reads_the_same_however_it_is_cut(data, lengths):
    assert _read(in_pieces(data, lengths), 10**6) == _read([data], 10**6)
    with suppress(LimitExceeded):
        assert all(len(payload) <= 8 for _, payload in _read(in_pieces(data, lengths), 8))


_HOSTS = ["hooks.invalid", "Bücher.invalid.", "192.0.2.1", "0xc0000201", "[2001:db8::1]", "[2001:db8::1%25x]"]
_urls = st.builds(
    "{}://{}{}/{}".format,
    st.sampled_from(["http", "HTTPS", "ftp"]),
    st.sampled_from(_HOSTS) | texts,
    st.sampled_from(["", ":", ":0", ":8080", ":65536", "@hooks.invalid"]),
    texts,
)


@fuzz(garbled(_urls.map(str.encode)).map(lambda url: url.decode(errors="replace")))
def test_a_webhook_url_is_refused_or_makes_one_plain_request(url):
    with suppress(InvalidParams):
        parsed = parse_target(url)
        assert re.fullmatch(r"[!-~]+", parsed.authority + parsed.target)
        h11.Request(method="POST", target=parsed.target, headers=[("Host", parsed.authority)])
        assert parse_target(f"{parsed.scheme}://{parsed.authority}{parsed.target}") == parsed
        AddressPolicy().check(parsed.host)


def _toml_value(value):
    if isinstance(value, dict):
        return (
            "{" + ", ".join(f"{json.dumps(key)} = {_toml_value(item)}" for key, item in value.items()) + "}"
        )
    if isinstance(value, list):
        return f"[{', '.join(map(_toml_value, value))}]"
    return "1979-05-27" if value is None else json.dumps(value).replace("NaN", "nan")


def _as_toml(document):
    table = document if isinstance(document, dict) else {"top": document}
    return "".join(f"{json.dumps(key)} = {_toml_value(item)}\n" for key, item in table.items()).encode()


_AGENT = {"url": "https://agent.invalid/a", "headers": {"X-Key": "k $${X}"}, "binding": "rest"}
_AGENTS = {"agents": {"one": _AGENT | {"allow-plaintext-credentials": False}}}
FILES = {
    "limits.toml": (
        lambda file: read_limits(file, {}),
        {"turn-timeout": 1.5, "max_id_length": 10, "limits": {"max_json_depth": 5}},
    ),
    "tokens.toml": (
        read_tokens,
        {"ann": "t1", "tokens": {"bob": ["t2", "t3"]}, "tenants": {"x": {"cy": "t4"}}},
    ),
    "agents.toml": (load_agents, _AGENTS),
    "agents.json": (load_agents, _AGENTS),
}


@pytest.mark.parametrize("name", FILES)
@fuzz(data=st.data())
def test_a_file_is_read_or_named_in_the_error(name, data):
    read, document = FILES[name]
    write = as_json if name.endswith(".json") else _as_toml
    content = data.draw(damaged(st.just(document)).map(write) | garbled(st.just(write(document))))
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, name)).write_bytes(content)
        try:
            read(file)
        except ConfigError as error:
            assert name in str(error)
            assert content != write(document)
