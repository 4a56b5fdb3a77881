"""Files sent to an agent, and files saved from one. A remote name is only ever a suggestion."""

import itertools
import mimetypes
import re
from pathlib import Path

import msgspec

from ...protocol.errors import ConfigError
from ...protocol.types import Part

_LONGEST_NAME = 200  # bytes; file systems take 255
_WINDOWS_DEVICE = re.compile(r"(?i)(con|prn|aux|nul|com\d|lpt\d)\s*(\.|$)")


def data_part(text: str) -> Part:
    try:
        return Part(data=msgspec.json.decode(text))
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ConfigError(f"--data is not JSON: {error}") from None


def file_part(path: Path) -> Part:
    media_type, compression = mimetypes.guess_type(path.name)
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
    media_type = None if compression else media_type
    return Part(raw=content, filename=path.name, media_type=media_type or "application/octet-stream")


def prepare_folder(folder: Path | None) -> None:
    """Call it before anything is sent, so that no answer is lost to a bad path."""
    try:
        if folder is not None:
            folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"{folder} cannot be made: {error.strerror}.") from None


def save(part: Part, folder: Path) -> Path:
    """Write a new file directly in the folder. Nothing is overwritten, and no link is followed."""
    name = Path(safe_name(part))
    for copy in itertools.count():
        path = folder / (f"{name.stem}-{copy}{name.suffix}" if copy else name)
        try:
            with path.open("xb") as file:
                file.write(part.raw or b"")
        except FileExistsError:
            continue
        except OSError as error:
            raise ConfigError(f"{path} cannot be written: {error.strerror}.") from None
        break
    return path


def safe_name(part: Part) -> str:
    """The part's name, changed so that no system takes it for a path, hidden file, option or device."""
    name = re.split(r"[/\\]", part.filename)[-1]
    name = "".join(each if each.isprintable() and each not in '<>:"|?*' else "_" for each in name)
    name = name.encode()[-_LONGEST_NAME:].decode(errors="ignore").lstrip(". -").rstrip(". ")
    if not name:
        return "file" + (mimetypes.guess_extension(part.media_type.partition(";")[0].strip()) or "")
    return f"_{name}" if _WINDOWS_DEVICE.match(name) else name
