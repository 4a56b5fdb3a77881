"""The terminal. Answers go to standard output; notes and the spinner go to standard error.

Everything is written through here, and with its control characters spelled out, so that an agent's text can
neither move the cursor nor pass for something else.
"""

import re
import sys
from typing import TYPE_CHECKING, final

import click

from ...protocol.codec import encode

if TYPE_CHECKING:
    from rich.status import Status

_BAR_WIDTH = 30
# Controls but for tab and newline, and the marks that reorder text.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_controls(text: str) -> str:
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r", ""))


def one_line(text: str) -> str:
    return escape_controls(" ".join(text.split()))


@final
class Terminal:
    def __init__(self, *, as_json: bool) -> None:
        self.as_json = as_json
        self._is_mid_line = False
        self._spinner: Status | None = None

    def write(self, text: str) -> None:
        """Part of an answer, shown at once."""
        if text := escape_controls(text):
            self._stop_spinner()
            click.echo(text.encode(sys.stdout.encoding or "utf-8", "backslashreplace"), nl=False)
            self._is_mid_line = not text.endswith("\n")

    def end_line(self) -> None:
        if self._is_mid_line:
            self.write("\n")

    def line(self, text: str = "") -> None:
        self.end_line()
        self.write(text if text.endswith("\n") else f"{text}\n")

    def json(self, value: object) -> None:
        """One line. JSON has its own way to spell control characters, so nothing is lost."""
        self._stop_spinner()
        click.echo(_CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", encode(value).decode()).encode())

    def result(self, value: object, text: str) -> None:
        """The value with `--json`, and otherwise the text."""
        if self.as_json:
            self.json(value)
        else:
            self.line(text)

    def note(self, text: str) -> None:
        self._to_stderr(click.style(one_line(text), dim=True))

    def error(self, text: str) -> None:
        self._to_stderr(click.style(one_line(text), fg="red"))

    def spin(self, label: str) -> None:
        """Show a spinner until the next output. There is none in a pipe, or on a line that holds text."""
        if not sys.stderr.isatty() or self._is_mid_line:
            return
        from rich.console import Console
        from rich.status import Status
        from rich.text import Text

        text = Text(one_line(label)[:200], style="dim", no_wrap=True, overflow="ellipsis")
        if self._spinner is None:
            self._spinner = Status(text, console=Console(stderr=True))
            self._spinner.start()
        else:
            self._spinner.update(text)

    def progress(self, text: str) -> None:
        """What the agent says that it is doing."""
        if sys.stderr.isatty():
            self.spin(text)
        else:
            self.note(text)

    def transfer(self, name: str, done: int, size: int | None) -> None:
        """A progress bar, where there would be a spinner."""
        if sys.stderr.isatty():
            self.end_line()
            filled = _BAR_WIDTH * done // size if size else 0
            bar = f"[{'#' * filled:-<{_BAR_WIDTH}}] {done / 1e6:,.0f} of " if size else ""
            self.spin(f"{bar}{(size or done) / 1e6:,.0f} MB {name}")

    def close(self) -> None:
        self._stop_spinner()
        self.end_line()

    def _to_stderr(self, text: str) -> None:
        self._stop_spinner()
        if sys.stdout.isatty():
            self.end_line()
        click.echo(text, err=True)

    def _stop_spinner(self) -> None:
        spinner, self._spinner = self._spinner, None
        if spinner is not None:
            spinner.stop()
