"""The files that `--limits` and `--tokens` name."""

import difflib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...config_files import read_toml
from ...limits import HandlerLimits
from ...protocol.errors import ConfigError
from ...server.security.identity import Tokens


def read_limits(file: Path | None, options: Mapping[str, Any]) -> HandlerLimits:
    """Options win over the file."""
    limits = HandlerLimits()
    if file is not None:
        with _reading(file) as document:
            limits = limits.replace(**_limit_fields(document))
    return limits.replace(**{name: value for name, value in options.items() if value is not None})


def _limit_fields(document: dict[str, Any]) -> dict[str, Any]:
    """The fields may stand at the top or under [limits], spelled as in Python or as options."""
    table = _pop_table(document, "limits")
    values = {}
    for key, value in (*document.items(), *table.items()):
        name = key.replace("-", "_")
        if name in values:
            raise ConfigError(f"{name} is given twice.")
        values[name] = value
        if name not in HandlerLimits.__struct_fields__:
            similar = difflib.get_close_matches(name, HandlerLimits.__struct_fields__, 1)
            raise ConfigError(
                f"There is no limit {name!r}." + (f" Did you mean {similar[0]}?" if similar else "")
            )
    return values


def read_tokens(file: Path) -> Tokens:
    """`caller = "token"` stands at the top or under [tokens], and for a tenant under [tenants.NAME]."""
    with _reading(file) as document:
        tenants = _pop_table(document, "tenants")
        callers = _pop_table(document, "tokens")
        if twice := callers.keys() & document.keys():
            raise ConfigError(f"{min(twice)!r} stands both at the top and under [tokens].")
        for name, table in tenants.items():
            if not (name and isinstance(table, dict)):
                raise ConfigError(f"Under [tenants], {name!r} must be a tenant's table: [tenants.NAME].")
        for table in (document, callers, *tenants.values()):
            _check_flat(table)
        return Tokens(document | callers, tenants=tenants)


@contextmanager
def _reading(file: Path) -> Iterator[dict[str, Any]]:
    """Gives the parsed file, and puts its name in front of any error in it."""
    try:
        yield read_toml(file)
    except ConfigError as error:
        raise ConfigError(f"{file}: {error}") from None


def _pop_table(document: dict[str, Any], name: str) -> dict[str, Any]:
    return document.pop(name) if isinstance(document.get(name), dict) else {}


def _check_flat(table: dict[str, Any]) -> None:
    for name, value in table.items():
        if isinstance(value, dict):
            raise ConfigError(
                f"{name!r} is a table. Put a caller's name in quotes if it has a dot, and a tenant's callers "
                "under [tenants.NAME]."
            )
