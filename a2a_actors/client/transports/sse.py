"""Reads server-sent events from bytes, however they are cut up, in time linear in their length."""

from codecs import BOM_UTF8
from typing import final

from .limits import event_too_large

_DATA = (b"data", BOM_UTF8 + b"data")
_FIELD_NAME_ROOM = len(BOM_UTF8 + b"data: ")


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
