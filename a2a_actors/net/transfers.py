"""Files on their way from this machine, and to it: what goes inline, and how a download is saved."""

import hashlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from io import BytesIO
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeAlias, final

import trio

from ..protocol.errors import InvalidParams, PermissionDenied
from ..protocol.files import BLOCK_SIZE, LocalFile, has_bytes, with_metadata_of
from ..protocol.types import Part

# Is told a file's name, how many of its bytes have been moved, and its size if that is known.
Progress: TypeAlias = Callable[[str, int, int | None], object]

_ENVELOPE = 256 * 1024  # for a request's ids, metadata and data parts


class ForeignUrl(PermissionDenied):
    """A download was refused because its URL is not the agent's."""


class InlineRoom(NamedTuple):
    total: int  # for the bytes of all of a message's files
    per_path: int  # and for each that is read from a `Path`


def no_progress(_name: str, _done: int, _size: int | None) -> None:
    pass


@contextmanager
def _reading(part: Part) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidParams(f"{part.url} cannot be read: {error.strerror}.") from None


async def size_to_send(part: Part) -> int:
    if type(part) is not LocalFile:
        return len(part.raw or b"")
    with _reading(part):
        return (await trio.Path(part.path).stat()).st_size


async def _inline(part: Part) -> Part:
    if type(part) is not LocalFile:
        return part
    with _reading(part):
        raw = await trio.Path(part.path).read_bytes()
    return Part(raw=raw, filename=part.filename, media_type=part.media_type)


def room_for_files(parts: tuple[Part, ...], max_size: int) -> int:
    """How many bytes of files fit beside the other parts in `max_size` bytes of JSON."""
    texts = sum(len(part.text.encode(errors="replace")) for part in parts if isinstance(part.text, str))
    return (max_size - min(_ENVELOPE, max_size // 8) - texts) * 3 // 4


async def upload_what_does_not_fit(
    parts: tuple[Part, ...], room: InlineRoom, upload: Callable[[Part], Awaitable[Part]]
) -> tuple[Part, ...]:
    """The smallest files go inline, for as long as their bytes fit in `room`."""
    sizes = {index: await size_to_send(part) for index, part in enumerate(parts) if has_bytes(part)}
    result, left = list(parts), room.total
    for index in sorted(sizes, key=sizes.__getitem__):
        part, size = parts[index], sizes[index]
        if size <= max(0, min(left, room.per_path) if type(part) is LocalFile else left):
            result[index], left = await _inline(part), left - size
        else:
            result[index] = with_metadata_of(part, await upload(part))
    return tuple(result)


@final
class FileSource:
    """The bytes of a `LocalFile` or of a part's `raw`. Made by `open_source`."""

    def __init__(self, part: Part, file: BinaryIO, size: int, progress: Progress) -> None:
        self.size = size
        self._part, self._file, self._progress = part, file, progress
        self._done = 0

    async def read_some(self) -> bytes:
        """Empty at the end. A file that has grown is cut at the size that it had when it was opened."""
        self._progress(self._part.filename, self._done, self.size)
        if not (wanted := min(self.size - self._done, BLOCK_SIZE)):
            return b""
        if isinstance(self._file, BytesIO):
            data = self._file.read(wanted)
        else:
            with _reading(self._part):
                data = await trio.to_thread.run_sync(self._file.read, wanted)
        if not data:
            raise InvalidParams(f"{self._part.url} shrank while it was being sent.")
        self._done += len(data)
        return data


@asynccontextmanager
async def open_source(part: Part, progress: Progress) -> AsyncIterator[FileSource]:
    size = await size_to_send(part)
    file: BinaryIO = BytesIO(part.raw or b"")
    if type(part) is LocalFile:
        with _reading(part):
            file = await trio.to_thread.run_sync(_open, part.path)
    with file:
        yield FileSource(part, file, size, progress)


@final
class PartialFile:
    """A download, which is kept under a hidden name until it is whole. Made by `open_partial`."""

    def __init__(self, file: BinaryIO, name: str, progress: Progress) -> None:
        self.done = file.seek(0, os.SEEK_END)
        self.size: int | None = None
        self._file, self._name, self._progress = file, name, progress
        self._unwritten: list[bytes] = []
        self._written = self.done

    def restart(self) -> None:
        if self._written:
            self._file.truncate(self._file.seek(0))
        self._unwritten.clear()
        self.done = self._written = 0

    async def write(self, data: bytes) -> None:
        if data:
            self._unwritten.append(data)
        self.done += len(data)
        if self.done - self._written >= BLOCK_SIZE:
            await self.flush()

    async def flush(self) -> None:
        await trio.to_thread.run_sync(self._file.writelines, self._unwritten)
        self._unwritten.clear()
        self._written = self.done
        self._progress(self._name, self.done, self.size)


@asynccontextmanager
async def open_partial(path: Path, identity: str, progress: Progress) -> AsyncIterator[PartialFile]:
    """With an `identity`, which names content that never changes, a later call goes on where this stopped."""
    tag = hashlib.sha256(identity.encode()).hexdigest()[:16] if identity else os.urandom(8).hex()
    hidden = path.with_name(f".{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:8]}{tag}.part")
    with await trio.to_thread.run_sync(_open_or_create, hidden) as file:
        partial = PartialFile(file, path.name, progress)
        try:
            yield partial
            await partial.flush()
            await trio.to_thread.run_sync(_sync, file)
        except BaseException:
            if not (identity and file.tell()):
                hidden.unlink(missing_ok=True)
            raise
    await trio.to_thread.run_sync(os.replace, hidden, path)


def _open(path: Path) -> BinaryIO:
    return path.open("rb")


def _open_or_create(path: Path) -> BinaryIO:
    """Not for appending, so that two downloads at once write the same bytes to the same places."""
    path.touch()
    return path.open("r+b")


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
