"""A real, temporary PostgreSQL cluster on loopback. Import both fixtures into a conftest.py."""

import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest


def find_programs():
    """The folder of initdb and pg_ctl. Debian keeps it off the PATH."""
    found = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]), default=None
    )
    return found and Path(found).resolve().parent


def execute(url, sql):
    """Runs SQL on a connection of its own, and returns any rows."""
    import psycopg

    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(sql)
        return cursor.fetchall() if cursor.description else None


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _give_up(reason):
    (pytest.fail if os.environ.get("A2A_REQUIRE_POSTGRES") else pytest.skip)(reason)


class PostgresCluster:
    def __init__(self, programs, *, fsync=False):
        self._programs = programs
        self._fsync = "on" if fsync else "off"
        self._numbers = itertools.count()
        self.folder = Path(tempfile.mkdtemp(prefix="a2a-pg-"))
        self._as_user = []
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            shutil.chown(self.folder, "nobody")
            # Not subprocess's `user=`, which forks: gRPC's threads, if it is loaded, can crash that child.
            self._as_user = ["setpriv", "--reuid=nobody", "--regid=65534", "--clear-groups"]
        self.port = _free_port()

    def __enter__(self):
        try:
            self._run("initdb", "-U", "test", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync")
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def _run(self, program, *arguments):
        command = [*self._as_user, self._programs / program, "-D", self.folder / "data", *arguments]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, timeout=90)
        if done.returncode:
            raise RuntimeError(f"{program} failed: {done.stdout}{done.stderr}")

    @property
    def is_running(self):
        return (self.folder / "data" / "postmaster.pid").exists()

    def start(self):
        """Returns once it accepts connections, on the same port as before."""
        if not self.is_running:
            options = f"-h 127.0.0.1 -p {self.port} -k '' -c fsync={self._fsync}"
            self._run("pg_ctl", "-l", self.folder / "log", "-w", "-o", options, "start")

    def stop(self, mode="immediate"):
        """The default is a crash; "fast" is a clean shutdown."""
        if self.is_running:
            self._run("pg_ctl", "-w", "-m", mode, "stop")

    def restart(self, mode="immediate"):
        self.stop(mode)
        self.start()

    def url(self, database="postgres"):
        return f"postgresql://test@127.0.0.1:{self.port}/{database}"

    @contextmanager
    def new_database(self):
        """The URL of an empty database. The cluster is left running, whatever its user did to it."""
        name = f"test_{next(self._numbers)}"
        execute(self.url(), f"CREATE DATABASE {name}")
        try:
            yield self.url(name)
        finally:
            self.start()
            execute(self.url(), f"DROP DATABASE {name} WITH (FORCE)")

    @contextmanager
    def pooled(self, url, sessions):
        """The same database behind PgBouncer in transaction mode, with so many sessions to share."""
        program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
        if not program:
            _give_up("PgBouncer is not installed")
        port, settings = _free_port(), self.folder / "pgbouncer.ini"
        settings.write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.port} user=test\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = any\npool_mode = transaction\ndefault_pool_size = {sessions}\n"
            "log_connections = 0\nlog_disconnections = 0\n"
        )
        with subprocess.Popen([*self._as_user, program, settings], stderr=subprocess.PIPE) as pooler:
            try:
                assert any(b"process up" in line for line in pooler.stderr)
                yield url.replace(f":{self.port}/", f":{port}/")
            finally:
                pooler.kill()


@pytest.fixture(scope="session")
def postgres_cluster():
    try:
        import psycopg  # noqa: F401
    except ImportError:
        _give_up('psycopg is not installed: pip install ".[postgres]"')
    programs = find_programs()
    if not programs:
        _give_up("PostgreSQL is not installed: there is no initdb on the PATH or in /usr/lib/postgresql")
    with PostgresCluster(programs) as cluster:
        yield cluster


@pytest.fixture
def postgres_url(postgres_cluster):
    with postgres_cluster.new_database() as url:
        yield url
