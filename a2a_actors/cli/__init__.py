"""The `a2a-actors` command."""

import click

from .serve import serve


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="a2a-actors")
def main() -> None:
    """Serve and call agents that speak A2A."""


main.add_command(serve)
