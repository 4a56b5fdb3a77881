"""Tells replicas on PostgreSQL what the others have changed, by LISTEN and NOTIFY.

These are hints: the runtime polls as well, so one that is lost while reconnecting only costs time. Behind a
pooler there are none, because other programs would inherit the session that listens.
"""

from binascii import a2b_base64
from collections.abc import Callable, Collection
from contextlib import suppress

import trio

from ..pool import Pool
from .connection import CHANNEL, PostgresConnection

_MOST_HINTS = 50_000
_CHECK_INTERVAL = 5  # a connection that was cut silently looks like a quiet one
_RECONNECT_PAUSE = 0.25


def _listen(db: PostgresConnection) -> PostgresConnection:
    db.ensure_connected()
    if not db.is_pooled:
        db.start([(f"LISTEN {CHANNEL}", ())])
    return db


class PostgresListener:
    def __init__(self, connect: Callable[[], PostgresConnection], timeout: float, sender: str) -> None:
        self._connect = connect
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
        pool = Pool(self._connect, 1, self._timeout, nursery)
        try:
            while True:
                try:
                    with trio.fail_after(self._timeout):
                        db = await pool.run(_listen)
                    if db.is_pooled:
                        return
                    with trio.move_on_after(_CHECK_INTERVAL):
                        await self._receive(db)
                except Exception:  # the store's other calls report an outage
                    await trio.sleep(_RECONNECT_PAUSE)
        finally:
            await pool.aclose()

    async def _receive(self, db: PostgresConnection) -> None:
        while db.session:
            for notification in db.session.notifies(timeout=0):
                sender, *words = notification.payload.split(" ")
                if sender != self._sender and len(self._changed) < _MOST_HINTS:
                    with suppress(ValueError):  # any user of the database may notify any channel
                        self._changed.update(
                            a2b_base64(word).decode(errors="surrogatepass") for word in words
                        )
                    self._waiters.unpark_all()
            await trio.lowlevel.wait_readable(db.session.fileno())
