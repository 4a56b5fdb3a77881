"""Reads server-sent events, or JSON in their place, however the bytes are cut up, in linear time."""

from codecs import BOM_UTF8
from typing import final

import msgspec

from .limits import event_too_large

_DATA = (b"data", BOM_UTF8 + b"data")
_FIELD_NAME_ROOM = len(BOM_UTF8 + b"data: ")
_FIELD_STARTS = (b"data:", b"event:", b"id:", b"retry:", b":")
_OPENING = 1024


@final
class EventParser:
    """An event without an `id:` has no id: the last one's would mark the wrong place to resume from."""

    def __init__(self, max_event_bytes: int) -> None:
        self._max_event_bytes = max_event_bytes
        self._partial = bytearray()
        self._data: list[bytes] = []
        self._size = 0
        self._id: str | None = None
        self._is_named = self._follows_cr = False

    def feed(self, received: bytes) -> list[tuple[str | None, bytes]]:
        """The id and data of each event that these bytes complete."""
        events = []
        for line in self._lines(received):
            if not line:
                data = b"\n".join(self._data)
                # Some servers keep a stream alive with named events, such as "ping", in place of comments.
                if data and not (self._is_named and not data.lstrip().startswith(b"{")):
                    events.append((self._id, data))
                self._data, self._size, self._id, self._is_named = [], 0, None, False
                continue
            name, _, value = line.partition(b":")
            if name in _DATA:
                self._data.append(value := value.removeprefix(b" "))
                self._size += len(value) + 1
                if self._size > self._max_event_bytes + 1:
                    raise event_too_large(self._max_event_bytes)
            elif name == b"id":
                self._id = value.strip().decode("latin-1") or None
            elif name == b"event":
                self._is_named = value.strip() not in (b"message", b"error")
        if self._size + len(self._partial) > self._max_event_bytes + _FIELD_NAME_ROOM:
            raise event_too_large(self._max_event_bytes)
        return events

    def _lines(self, received: bytes) -> list[bytes]:
        if self._follows_cr and received:
            self._follows_cr, received = False, received.removeprefix(b"\n")
        if b"\r" in received:
            self._follows_cr = received.endswith(b"\r")
            received = received.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        lines = received.split(b"\n")
        rest = lines.pop()
        if lines and self._partial:
            lines[0] = b"".join((self._partial, lines[0]))
            self._partial.clear()
        self._partial += rest
        return lines


@final
class BodyParser:
    """Goes by the body and not by its label: server-sent events, JSON values one to a line, or one value."""

    def __init__(self, max_event_bytes: int) -> None:
        self.opening = b""
        self._max_event_bytes = max_event_bytes
        self._events: EventParser | None = None
        self._pending = bytearray()
        self._is_one_value = False  # True after a line that is no value by itself

    def feed(self, received: bytes) -> list[tuple[str | None, bytes]]:
        if self._events is not None and len(self.opening) >= _OPENING:
            return self._events.feed(received)
        if len(self.opening) < _OPENING:
            self.opening += received[:_OPENING]
            if self._events is None and self.opening.removeprefix(BOM_UTF8).lstrip().startswith(
                _FIELD_STARTS
            ):
                self._events, received = EventParser(self._max_event_bytes), bytes(self._pending) + received
        if self._events is not None:
            return self._events.feed(received)
        self._pending += received
        values = self._take_lines() if b"\n" in received and not self._is_one_value else []
        if max(map(len, (self._pending, *values))) > self._max_event_bytes:
            raise event_too_large(self._max_event_bytes)
        return [(None, value) for value in values]

    def finish(self) -> list[tuple[str | None, bytes]]:
        """What the end of the body completes. An event that was cut short is dropped."""
        if self._events is not None:
            return [event for event in self._events.feed(b"\n\n") if _is_json(event[1])]
        rest = bytes(self._pending).removeprefix(BOM_UTF8).strip()
        return [(None, rest)] if rest else []

    def _take_lines(self) -> list[bytes]:
        *lines, rest = bytes(self._pending).removeprefix(BOM_UTF8).split(b"\n")
        values = list(filter(None, map(bytes.strip, lines)))
        # The first line of an indented value only opens it.
        if values and not (values[0].startswith(b"{") and values[0].endswith(b"}")):
            self._is_one_value = True
            return []
        self._pending = bytearray(rest)
        return values


def _is_json(data: bytes) -> bool:
    try:
        msgspec.json.decode(data, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True
