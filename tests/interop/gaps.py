"""Why a cell cannot pass, whatever we do."""

import importlib.util
from pathlib import Path
from typing import NamedTuple


class Gap(NamedTuple):
    """With a `file`, `code` is the line of theirs that is at fault. Without, they have no such feature."""

    reason: str
    file: str = ""
    code: str = ""

    def place(self):
        """Looked up in the installed release, so that a fault that they have rewritten is noticed."""
        package, _, path = self.file.partition("/")
        folder = Path(importlib.util.find_spec(package).submodule_search_locations[0])
        for number, line in enumerate((folder / path).read_text().splitlines(), 1):
            if self.code in line:
                return f"{self.file}:{number}"
        raise LookupError(f"{self.file} no longer has the line {self.code!r}")


NO_CANCEL = Gap("Its client has no call that cancels a remote task")
