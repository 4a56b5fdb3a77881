"""Options in groups, and help that lists each group under its own heading."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])
Decorator: TypeAlias = Callable[[Any], Any]

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def stacked(*decorators: Decorator) -> Callable[[F], F]:
    """As if they stood above the function in this order."""

    def decorate(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def section(heading: str, *options: Decorator) -> Callable[[F], F]:
    """For a `SectionedCommand`."""

    def decorate(function: F) -> F:
        earlier = len(parameters_of(function))
        for parameter in parameters_of(stacked(*options)(function))[earlier:]:
            vars(parameter)["heading"] = heading
        return function

    return decorate


def parameters_of(function: object) -> list[click.Parameter]:
    """Those that click's decorators have left on it, the last first."""
    return getattr(function, "__click_params__", [])


class SectionedCommand(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (row := parameter.get_help_record(ctx)):
                rows.setdefault(getattr(parameter, "heading", "Options"), []).append(row)
        for heading, listed in rows.items():
            with formatter.section(heading):
                formatter.write_dl(listed, col_max=36)
