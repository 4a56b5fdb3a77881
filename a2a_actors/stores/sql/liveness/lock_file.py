"""A file that a runtime keeps locked, so that others on its machine can tell at once that it has died.

The system drops the lock when the process ends. A file that exists and is not locked therefore proves death.
A missing file proves nothing, so where there are no such locks, heartbeats decide alone.
"""

import os
import sys
import tempfile
import threading
from contextlib import suppress

if sys.platform != "win32":
    import fcntl


class LockFile:
    def __init__(self, path: str) -> None:
        self._path = path
        self._descriptor: int | None = None
        self._mutex = threading.Lock()

    def hold(self) -> None:
        """Lock the file, and make it anew if something has deleted it."""
        if sys.platform == "win32":
            return
        with self._mutex, suppress(OSError):
            if self._descriptor is not None and os.fstat(self._descriptor).st_nlink:
                return
            self.release()
            # It gets its name only once it is locked, or it would report a death in between.
            folder, name = os.path.split(self._path)
            self._descriptor, draft = tempfile.mkstemp(prefix=name, dir=folder)
            try:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX)
                os.rename(draft, self._path)
            except OSError:
                os.unlink(draft)

    def release(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def delete(self) -> None:
        with suppress(OSError):
            os.unlink(self._path)

    def is_abandoned(self) -> bool:
        if sys.platform == "win32":
            return False
        try:
            descriptor = os.open(self._path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError:
            return False
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            status = os.fstat(descriptor)
        except OSError:
            return False
        finally:
            os.close(descriptor)
        # In a shared folder, another user could have made the file.
        return status.st_nlink > 0 and status.st_uid == os.geteuid()
