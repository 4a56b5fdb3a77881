"""Request headers. A credential stays a `Secret` until it is written to a socket."""

import re
from collections.abc import Iterable
from email.utils import mktime_tz, parsedate_tz
from typing import TypeAlias, final

_HEADER_VALUE = re.compile(r"[\t -~]+")


@final
class Secret:
    """A string that does not show when it is printed."""

    __slots__ = ("_value",)

    def __init__(self, value: "str | Secret") -> None:
        self._value: str = value._value if isinstance(value, Secret) else value

    def reveal(self) -> str:
        return self._value

    def __repr__(self) -> str:
        return "Secret(***)"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Secret) and self._value == other._value

    def __hash__(self) -> int:
        return hash(self._value)


Headers: TypeAlias = Iterable[tuple[str, str | Secret]]


def revealed(headers: Headers) -> list[tuple[str, str]]:
    """Keep the result out of local variables, which a traceback could show."""
    return [(name, (value if isinstance(value, str) else value.reveal()).strip()) for name, value in headers]


def http_date(text: str) -> int:
    """Seconds since the epoch, or 0 if it is no date."""
    try:
        return mktime_tz(fields) if (fields := parsedate_tz(text)) else 0
    except (ValueError, OverflowError):
        return 0


def is_header_value(value: object) -> bool:
    return isinstance(value, str) and bool(_HEADER_VALUE.fullmatch(value.strip()))
