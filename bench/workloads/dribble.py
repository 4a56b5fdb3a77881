"""`send`, while thousands of other connections dribble the heads of their requests."""

import asyncio
import contextlib
import socket
from functools import partial

from bench.clients.http import HOST
from bench.harness.answers import BenchError
from bench.harness.measure import Sample, Trial, Workload, rate
from bench.workloads.core import echo_round

DRIBBLERS = 5_000
SLICES = 50


async def dribble(connections: list[socket.socket]) -> None:
    """One more byte on each connection, each second."""
    while True:
        for first in range(SLICES):
            for connection in connections[first::SLICES]:
                connection.send(b"x")
            await asyncio.sleep(1 / SLICES)


def is_held(connection: socket.socket) -> bool:
    try:
        connection.recv(1)
    except BlockingIOError:
        return True
    return False


async def measure(trial: Trial) -> Sample:
    with contextlib.ExitStack() as stack:
        connections = []
        for _ in range(trial.effort.scaled(DRIBBLERS)):
            connection = stack.enter_context(socket.create_connection((HOST, trial.process.port)))
            connection.sendall(b"POST / HTTP/1.1\r\nHost: %b\r\nX-Slow: " % HOST.encode())
            connection.setblocking(False)
            connections.append(connection)
        dribbling = asyncio.create_task(dribble(connections))
        try:
            sample = await rate(trial, partial(echo_round, calls=1_000))
        finally:
            has_failed = not dribbling.cancel()
        if has_failed or not all(map(is_held, connections)):
            raise BenchError("the server did not hold every dribbling connection to the end")
        return sample


SEND_AMONG_DRIBBLERS = Workload("send-among-dribblers", "calls/CPU-s", measure)
