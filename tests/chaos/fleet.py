"""Real `a2a-actors serve` processes on one store, and what can be done to them."""

import signal
import sqlite3
import threading
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import trio

from tests.chaos.callers import PATIENCE
from tests.chaos.forks import forked_server
from tests.chaos.relay import Relay, serving
from tests.chaos.scripted import TRACE
from tests.postgres_cluster import execute
from tests.stores.helpers import opened
from tests.support import server_process

# The store marks a turn as started before the behaviour runs. Only a trigger can tell such a turn, which a
# crash may fail unrun, from a queued one, which must be run.
_STARTS = "CREATE TABLE started_turns (task text, event bigint);"
_NOTE_START = "INSERT INTO started_turns VALUES (NEW.key, NEW.last_event);"
_SQLITE_TRIGGERS = "".join(
    f"CREATE TRIGGER on_{write} AFTER {write} ON a2a_tasks WHEN NEW.phase = 2 BEGIN {_NOTE_START} END;"
    for write in ("insert", "update")
)
_POSTGRES_TRIGGER = f"""
    CREATE FUNCTION note_start() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN {_NOTE_START} RETURN NULL; END';
    CREATE TRIGGER on_write AFTER INSERT OR UPDATE OF phase ON a2a_tasks
        FOR EACH ROW WHEN (NEW.phase = 2) EXECUTE FUNCTION note_start()"""


class Replica:
    def __init__(self, start_process, relay):
        self.relay = relay
        self.url = None  # while it is down
        self._start_process = start_process
        self.in_trouble = threading.Lock()  # one fault at a time
        self._life = ExitStack()

    def start(self, *, afresh=False):
        self.process, self.url = self._life.enter_context(self._start_process(afresh))

    def shut_down(self):
        self.url = None
        self.process.send_signal(signal.SIGTERM)
        self.process.wait(PATIENCE)
        self.kill()

    def kill(self):
        self._life.close()
        self.url = None

    @contextmanager
    def paused(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


class Fleet:
    """On PostgreSQL, each replica reaches the database through a relay of its own."""

    def __init__(self, folder, store, size, *flags, agent="scripted.py", forks=False):
        self.folder, self.store = Path(folder), store
        self.sqlite_path = store.removeprefix("sqlite:///") if store.startswith("sqlite") else None
        self.replicas = []
        self._size = size
        # With no heartbeats, a stream that hangs runs into its reader's timeout.
        self._flags = ("--allow-webhook", "127.0.0.1", "--heartbeat-interval", 3600, *flags)
        self._agent = Path(__file__).parent / agent
        self._forks = forks

    def __enter__(self):
        (self.folder / TRACE).touch()
        trio.run(self._create_tables)
        self._sql(_STARTS + (_SQLITE_TRIGGERS if self.sqlite_path else _POSTGRES_TRIGGER))
        with ExitStack() as stack:
            self.replicas = [self._new_replica(stack) for _ in range(self._size)]
            starts = [threading.Thread(target=replica.start) for replica in self.replicas]
            for start in starts:
                start.start()
            for start in starts:
                start.join()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    async def _create_tables(self):
        async with opened(self.store):
            pass

    def _new_replica(self, stack):
        store, relay = self.store, None
        if not self.sqlite_path:
            port = urlsplit(store).port
            relay = stack.enter_context(serving(Relay(port)))
            stack.callback(relay.reset)
            store = store.replace(f":{port}/", f":{relay.port}/")

        def start_process(afresh):
            start = forked_server if self._forks and not afresh else server_process
            return start("--store", store, *self._flags, cwd=self.folder, target=self._agent)

        replica = Replica(start_process, relay)
        stack.callback(replica.kill)
        return replica

    def _sql(self, sql):
        if not self.sqlite_path:
            return execute(self.store, sql)
        with closing(sqlite3.connect(self.sqlite_path, timeout=30)) as connection:
            run = connection.execute if sql.startswith("SELECT") else connection.executescript
            return run(sql).fetchall()

    def marked_as_started(self):
        """(task id, the number of the event that accepted the turn), among other pairs."""
        return set(self._sql("SELECT task, event FROM started_turns"))

    def traced(self, what):
        """(label, process id) of each turn that has `started`, or been `stopped`."""
        lines = (line.split() for line in (self.folder / TRACE).read_text().split("\n")[:-1])
        return [(label, int(pid)) for word, label, pid in lines if word == what]

    def log(self):
        return (self.folder / "server.log").read_text()
