"""Servers that are forked from a process that has done their imports, which are most of a server's start."""

import multiprocessing
import os
import re
from contextlib import contextmanager
from types import SimpleNamespace

from a2a_actors.cli import main

_FORKS = multiprocessing.get_context("forkserver")
_IMPORTS = (
    "cli.serve.command",
    "client.remote",
    "stores.sql.store",
    "stores.sql.sqlite",
    "stores.sql.postgres",
)
_FORKS.set_forkserver_preload([__name__, *(f"a2a_actors.{name}" for name in _IMPORTS)])


@contextmanager
def forked_server(*arguments, cwd, target):
    """As `server_process`."""
    reader, writer = _FORKS.Pipe(duplex=False)
    arguments = ["serve", str(target), "--port", "0", *map(str, arguments)]
    process = _FORKS.Process(target=_serve, args=(arguments, cwd, writer))
    with reader, open(reader.fileno(), closefd=False) as output:
        with writer:
            process.start()
        try:
            found = re.search(r"https?://\S+", output.readline())
            assert found, (cwd / "server.log").read_text()
            yield (
                SimpleNamespace(send_signal=lambda number: os.kill(process.pid, number), wait=process.join),
                found[0],
            )
        finally:
            process.kill()
            process.join()
            process.close()


def _serve(arguments, cwd, output):
    os.chdir(cwd)
    os.dup2(output.fileno(), 1)
    os.dup2(os.open("server.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    main(arguments)
