"""Stores a graph's values so that what two of them share is stored once.

Each step of a chat gives the message list a new version, and a subgraph or a `Send` gets a copy of it. So a
list or dict is stored as a chain of links, each named by a digest of its content and of the link before it.
A list that has grown by one item then adds one link.
"""

import copy
from collections.abc import Iterable
from typing import Any, TypeAlias, final

from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.types import Send
from msgspec import Struct

from ...behaviour.durable.records import digest

Ref: TypeAlias = bytes

# Kinds of our own. Any other is a type of LangGraph's serializer.
_LIST, _DICT, _WRAPPED, _NO = "[]", "{}", "()", "no"


@final
class No(str):
    """A caller's clear no. It is false, so that `if interrupt("Go on?"):` does not go on."""

    def __bool__(self) -> bool:
        return False


@final
class Blob(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    kind: str
    data: bytes = b""  # in a dict's link, the key
    refs: tuple[Ref, ...] = ()  # in a link, the one before it and the item; in a wrapper, it and its content


@final
class Values:
    def __init__(self) -> None:
        self.blobs: dict[Ref, Blob] = {}
        self._new: dict[Ref, Blob] = {}

    def take_new(self) -> dict[Ref, Blob]:
        new, self._new = self._new, {}
        return new

    def dump(self, value: Any, serde: SerializerProtocol) -> Ref:
        kind = type(value)
        if kind is list and value and type(value[0]) is not float:  # A vector is smaller in one piece.
            return self._chain(_LIST, ((b"", item) for item in value), serde)
        if kind is dict and value and all(type(key) is str for key in value):
            return self._chain(_DICT, ((key.encode(), item) for key, item in value.items()), serde)
        if kind is No:
            return self.add(_NO, value.encode())
        if kind is Send or _is_snapshot(value):
            content = value.arg if kind is Send else value.value
            wrapper = self.add(*serde.dumps_typed(_wrapping(value, None)))
            return self.add(_WRAPPED, b"", (wrapper, self.dump(content, serde)))
        return self.add(*serde.dumps_typed(value))

    def _chain(self, kind: str, items: Iterable[tuple[bytes, Any]], serde: SerializerProtocol) -> Ref:
        link = self.add(kind)
        for key, item in items:
            link = self.add(kind, key, (link, self.dump(item, serde)))
        return link

    def add(self, kind: str, data: bytes = b"", refs: tuple[Ref, ...] = ()) -> Ref:
        ref = digest(b"%b %d %b%b" % (kind.encode(), len(refs), b"".join(refs), data))
        if ref not in self.blobs:
            self.blobs[ref] = self._new[ref] = Blob(kind, bytes(data), refs)
        return ref

    def load(self, ref: Ref, serde: SerializerProtocol) -> Any:
        blob = self.blobs[ref]
        if blob.kind == _LIST:
            return [item for _, item in self._items(blob, serde)]
        if blob.kind == _DICT:
            return {key.decode(): item for key, item in self._items(blob, serde)}
        if blob.kind == _NO:
            return No(blob.data.decode())
        if blob.kind == _WRAPPED:
            return _wrapping(*(self.load(each, serde) for each in blob.refs))
        return serde.loads_typed((blob.kind, blob.data))

    def _items(self, link: Blob, serde: SerializerProtocol) -> list[tuple[bytes, Any]]:
        items = []
        while link.refs:
            items.append((link.data, self.load(link.refs[1], serde)))
            link = self.blobs[link.refs[0]]
        return items[::-1]

    def reachable(self, refs: Iterable[Ref]) -> dict[Ref, Blob]:
        found: dict[Ref, Blob] = {}
        todo = list(refs)
        while todo:
            if (ref := todo.pop()) not in found:
                found[ref] = self.blobs[ref]
                todo += found[ref].refs
        return found


def _is_snapshot(value: object) -> bool:
    """A `DeltaChannel` now and then stores its whole value, in a named tuple whose class is private."""
    return isinstance(value, tuple) and getattr(value, "_fields", None) == ("value",)


def _wrapping(wrapper: Any, content: Any) -> Any:
    if type(wrapper) is not Send:
        return wrapper._replace(value=content)
    send = copy.copy(wrapper)
    send.arg = content
    return send
