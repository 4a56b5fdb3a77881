"""Options in groups, and help that lists each group under its own heading."""

from pathlib import Path

import click

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_ON_REQUEST = "on request"  # the heading of the options that `--help` leaves out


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
        rows.pop(_ON_REQUEST, None)
        for heading, listed in rows.items():
            with formatter.section(heading):
                formatter.write_dl(listed, col_max=36)


def help_option(flag: str, text: str, heading: str, *options: click.Option) -> click.Option:
    """A flag that lists these options and exits. They are left out of `--help`, and still work."""

    def show(ctx: click.Context, _: click.Parameter, wanted: bool) -> None:
        if wanted and not ctx.resilient_parsing:
            formatter = ctx.make_formatter()
            with formatter.section(heading):
                formatter.write_dl(
                    [row for option in options if (row := option.get_help_record(ctx))], col_max=44
                )
            click.echo(formatter.getvalue(), nl=False)
            ctx.exit()

    section(_ON_REQUEST, *options)
    return click.Option([flag], is_flag=True, is_eager=True, expose_value=False, callback=show, help=text)
