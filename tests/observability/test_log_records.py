import logging
import re

import pytest

from a2a_actors import add_task_ids, connect
from tests.support import agent_of, eventually, running, server_process

logger = logging.getLogger("behaviour")


@pytest.mark.parametrize("kind", ["trio", "asyncio", "thread"])
async def test_a_behaviours_records_name_its_task(caplog, kind):
    def plain(turn):
        logger.warning("inside")

    async def coroutine(turn):
        plain(turn)

    caplog.handler.addFilter(add_task_ids)
    try:
        async with running(
            agent_of(plain) if kind == "thread" else agent_of(coroutine, loop=kind)
        ) as runtime:
            task = await runtime.send("hi")
            logger.warning("outside")
    finally:
        caplog.handler.removeFilter(add_task_ids)
    assert [(r.task_id, r.context_id) for r in caplog.records] == [(task.id, task.context_id), ("-", "-")]


async def test_one_line_for_each_turn_however_it_ends(caplog, autojump_clock):
    caplog.set_level("INFO", "a2a_actors")
    async with running() as runtime:
        asked = await runtime.send("ask")
        await runtime.send("sleep 2000", task_id=asked.id, idempotency_key="once")
        await runtime.send("sleep 2000", task_id=asked.id, idempotency_key="once")
        await runtime.send("sleep 5000", context_id="c", wait=False, idempotency_key="again")
        await runtime.send("sleep 5000", context_id="c", wait=False, idempotency_key="again")
        await runtime.cancel((await runtime.send("echo never", context_id="c", wait=False)).id)
    lines = [(record.outcome, round(record.seconds)) for record in caplog.records]
    assert lines == [("input-required", 0), ("completed", 2), ("canceled", 0), ("completed", 5)]
    assert (caplog.records[0].task_id, caplog.records[0].context_id) == (asked.id, asked.context_id)


async def test_a_callers_text_starts_no_line_in_the_servers_log(tmp_path):
    log = tmp_path / "server.log"
    with server_process("--log-level", "info", "--store", "memory", cwd=tmp_path) as (_, url):
        async with connect(url) as remote:
            task = await remote.send("echo private", context_id="a\nERROR forged\x1b[2J\u2028")
        await eventually(log.read_text)
    (line,) = log.read_text().splitlines()
    assert re.search(r"INFO a2a_actors: A turn of 'Probe' .* ended as completed after [\d.]+ s", line)
    assert line.endswith(rf"[task={task.id} context=a\nERROR forged\x1b[2J\u2028]")
