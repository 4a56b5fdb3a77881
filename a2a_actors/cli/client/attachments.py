"""Files sent to an agent, and files saved from one. A remote name is only ever a suggestion."""

import itertools
import mimetypes
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from ...protocol.errors import ConfigError
from ...protocol.files import UNKNOWN_TYPE, LocalFile
from ...protocol.types import Part

_LONGEST_NAME = 200  # bytes; file systems take 255
_WINDOWS_DEVICE = re.compile(r"(?i)(con|prn|aux|nul|com\d|lpt\d)\s*(\.|$)")


def data_part(text: str) -> Part:
    try:
        return Part(data=msgspec.json.decode(text))
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ConfigError(f"--data is not JSON: {error}") from None


def file_part(path: Path) -> Part:
    """The file is read when it is sent. This only finds out early that it cannot be."""
    try:
        if not path.is_fifo():  # Closing a pipe would end its writer.
            path.open("rb").close()
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
    return LocalFile.at(path)


def prepare_folder(folder: Path | None) -> None:
    """Call it before anything is sent, so that no answer is lost to a bad path."""
    try:
        if folder is not None:
            folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"{folder} cannot be made: {error.strerror}.") from None


def save(part: Part, folder: Path) -> Path:
    """Write a new file directly in the folder. Nothing is overwritten, and no link is followed."""
    while True:
        path = free_path(part, folder)
        with writing(path), suppress(FileExistsError), path.open("xb") as file:
            file.write(part.raw or b"")
            return path


def append_to(path: Path, part: Part) -> None:
    with writing(path), path.open("ab") as file:
        file.write(part.raw or b"")


def continues(first: Part, part: Part) -> bool:
    """Whether a part that directly follows in one artifact is more of the same file.

    A2A does not say. Parts without a name, but of a known type, may well be a file each, such as images.
    """
    if first.filename:
        return (part.filename, part.media_type) == (first.filename, first.media_type) or _is_bare(part)
    return _is_bare(first) and _is_bare(part)


def _is_bare(part: Part) -> bool:
    return not part.filename and part.media_type in ("", UNKNOWN_TYPE)


def free_path(part: Part, folder: Path) -> Path:
    name = Path(safe_name(part))
    paths = (folder / (f"{name.stem}-{copy}{name.suffix}" if copy else name) for copy in itertools.count())
    return next(path for path in paths if not os.path.lexists(path))


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"{path} cannot be written: {error.strerror}.") from None


def safe_name(part: Part) -> str:
    """The part's name, changed so that no system takes it for a path, hidden file, option or device."""
    name = re.split(r"[/\\]", part.filename)[-1]
    name = "".join(each if each.isprintable() and each not in '<>:"|?*' else "_" for each in name)
    name = name.encode()[-_LONGEST_NAME:].decode(errors="ignore").lstrip(". -").rstrip(". ")
    if not name:
        return "file" + (mimetypes.guess_extension(part.media_type.partition(";")[0].strip()) or "")
    return f"_{name}" if _WINDOWS_DEVICE.match(name) else name
