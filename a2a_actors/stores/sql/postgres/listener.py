"""Tells replicas on PostgreSQL what the others have changed, by LISTEN and NOTIFY.

These are hints: the runtime polls as well, so one that is lost while reconnecting only costs time.
"""

from binascii import a2b_base64
from collections.abc import Callable, Collection
from contextlib import suppress

import trio

from ..pool import Pool
from .connection import CHANNEL, PostgresLink

_MOST_HINTS = 50_000
_CHECK_INTERVAL = 5  # a connection that was cut silently looks like a quiet one
_RECONNECT_PAUSE = 0.25


def _listen(link: PostgresLink) -> PostgresLink:
    link.start([(f"LISTEN {CHANNEL}", ())])
    return link


class PostgresListener:
    def __init__(self, new_link: Callable[[], PostgresLink], timeout: float, sender: str) -> None:
        self._new_link = new_link
        self._timeout = timeout
        self._sender = sender
        self._changed: set[str] = set()
        self._waiters = trio.lowlevel.ParkingLot()

    async def wait_changed(self) -> Collection[str]:
        await trio.lowlevel.checkpoint()
        while not self._changed:
            await self._waiters.park()
        changed, self._changed = self._changed, set()
        return changed

    async def run(self, nursery: trio.Nursery) -> None:
        pool = Pool(self._new_link, 1, self._timeout, nursery)
        try:
            while True:
                try:
                    with trio.fail_after(self._timeout):
                        link = await pool.run(_listen)
                    with trio.move_on_after(_CHECK_INTERVAL):
                        await self._receive(link)
                except Exception:  # the store's other calls report an outage
                    await trio.sleep(_RECONNECT_PAUSE)
        finally:
            await pool.aclose()

    async def _receive(self, link: PostgresLink) -> None:
        while link.connection:
            for notification in link.connection.notifies(timeout=0):
                sender, *words = notification.payload.split(" ")
                if sender != self._sender and len(self._changed) < _MOST_HINTS:
                    with suppress(ValueError):  # any user of the database may notify any channel
                        self._changed.update(
                            a2b_base64(word).decode(errors="surrogatepass") for word in words
                        )
                    self._waiters.unpark_all()
            await trio.lowlevel.wait_readable(link.connection.fileno())
