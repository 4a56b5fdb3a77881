"""Files that are too large to travel in a message: their ids, their URLs, and how a card announces them."""

import mimetypes
import re
import secrets
from pathlib import Path
from typing import final

from msgspec import structs

from .types import Part

PATH = "/files"
BLOCK_SIZE = 1024 * 1024  # Part of the stored format: every block of a file but the last has this size.
UNKNOWN_TYPE = "application/octet-stream"

_URL = re.compile(rf"[^?#]*{PATH}/([0-9a-f]{{40}})")


@final
class LocalFile(Part, frozen=True, kw_only=True):
    """A `Path` on its way into a message, with the path in `url`.

    No decoder makes one, so a part from a peer can never name a file of this machine.
    """

    @property
    def path(self) -> Path:
        return Path(self.url or "")

    @classmethod
    def at(cls, path: Path) -> "LocalFile":
        return cls(url=str(path), filename=path.name, media_type=guess_media_type(path.name))


def stored_part(base_url: str, file_id: str, name: str, media_type: str, size: int) -> Part:
    return Part(
        url=f"{base_url}{PATH}/{file_id}", filename=name, media_type=media_type, metadata={"size": size}
    )


def with_metadata_of(original: Part, stored: Part) -> Part:
    return structs.replace(stored, metadata={**(stored.metadata or {}), **(original.metadata or {})})


def has_bytes(part: Part) -> bool:
    return isinstance(part.raw, bytes) or type(part) is LocalFile


def new_file_id() -> str:
    """Whoever knows the id of a result may read it, so all of it is random."""
    return secrets.token_hex(20)


def file_id_in(url: str | None) -> str:
    """Empty unless the URL has the form of a stored file's. It may still be another agent's."""
    found = _URL.fullmatch(url or "")
    return found[1] if found else ""


def guess_media_type(name: str) -> str:
    media_type, compression = mimetypes.guess_type(f"file{''.join(Path(name).suffixes[-2:])}")
    return media_type if media_type and not compression else UNKNOWN_TYPE


def blocks_in(size: int) -> int:
    return -(-size // BLOCK_SIZE)
