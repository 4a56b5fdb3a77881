"""The metrics of several processes on one page, whichever of them a scrape reaches.

Each keeps a file of its own in a common folder, and every page is made of those files alone. So no counter is
ever seen to go back, except that of a worker that was replaced.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import final

from prometheus_client import CollectorRegistry, Metric, generate_latest, write_to_textfile
from prometheus_client.parser import text_string_to_metric_families

from ..portal import Future, wait_blocking
from ..portal.threads import start_thread

_INTERVAL = 1
_STALE_AFTER = 30  # seconds; an older file is that of a worker that died and was not replaced


@final
class WorkerPages:
    """A collector of every worker's series. `own` has this worker's."""

    def __init__(self, own: CollectorRegistry, folder: Path, worker: int) -> None:
        self._own = own
        self._folder = folder
        self._file = folder / f"{worker}.prom"
        self._writing = threading.Lock()  # or an older reading could replace a newer one

    @contextmanager
    def kept_fresh(self) -> Iterator[None]:
        def refresh() -> None:
            while True:
                wait_blocking(Future[None](), _INTERVAL)  # a sleep that `cancel` interrupts
                with suppress(OSError):  # the next scrape raises it
                    self._write()

        self._write()
        refresher = start_thread(refresh)
        try:
            yield
        finally:
            refresher.cancel()

    def _write(self) -> None:
        with self._writing:
            write_to_textfile(str(self._file), self._own)

    def page(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> list[Metric]:
        self._write()
        merged: dict[str, Metric] = {}
        for file in sorted(self._folder.glob("*.prom")):
            if time.time() - file.stat().st_mtime < _STALE_AFTER:
                for metric in text_string_to_metric_families(file.read_text(encoding="utf-8")):
                    samples = [s._replace(labels={**s.labels, "worker": file.stem}) for s in metric.samples]
                    metric.samples = []
                    merged.setdefault(metric.name, metric).samples += samples
        return list(merged.values())
