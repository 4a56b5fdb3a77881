"""The file that `--tokens` names."""

from pathlib import Path
from typing import Any

from ...config_files import read_toml
from ...protocol.errors import ConfigError
from ...server.security.identity import Tokens


def read_tokens(file: Path) -> Tokens:
    """`caller = "token"` stands at the top or under [tokens], and for a tenant under [tenants.NAME]."""
    try:
        document = read_toml(file)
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
