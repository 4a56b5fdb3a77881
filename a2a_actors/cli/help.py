"""Options in groups, and help that lists each group under its own heading."""

from pathlib import Path

import click

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def section(heading: str, *options: click.Option) -> tuple[click.Option, ...]:
    """Options for the `params` of a `SectionedCommand`."""
    for option in options:
        vars(option)["heading"] = heading
    return options


class SectionedCommand(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows: dict[str, list[tuple[str, str]]] = {"Options": []}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (row := parameter.get_help_record(ctx)):
                rows.setdefault(getattr(parameter, "heading", "Options"), []).append(row)
        for heading, listed in rows.items():
            with formatter.section(heading):
                formatter.write_dl(listed, col_max=36)
