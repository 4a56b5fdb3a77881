"""Limits from the command line and from a TOML file."""

import difflib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import click
from msgspec import structs

from ...config_files import read_toml
from ...limits import HandlerLimits
from ...protocol.errors import ConfigError

F = TypeVar("F", bound=Callable[..., Any])


def limit_options(command: F) -> F:
    """One option for each field of HandlerLimits. They reach the command as keyword arguments."""
    for field in reversed(structs.fields(HandlerLimits)):
        flag = f"--{field.name.replace('_', '-')}"
        metavar = "SECONDS" if field.type is float else "N"
        command = click.option(flag, type=field.type, metavar=metavar, help=f"Default: {field.default}.")(
            command
        )
    return command


def read_limits(file: Path | None, options: Mapping[str, Any]) -> HandlerLimits:
    """Options win over the file."""
    limits = HandlerLimits()
    if file is not None:
        try:
            limits = limits.replace(**_known_fields(read_toml(file)))
        except ConfigError as error:
            raise ConfigError(f"{file}: {error}") from None
    return limits.replace(**{name: value for name, value in options.items() if value is not None})


def _known_fields(document: dict[str, Any]) -> dict[str, Any]:
    """The fields may stand at the top or under [limits], spelled as in Python or as options."""
    table = document.pop("limits") if isinstance(document.get("limits"), dict) else {}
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
