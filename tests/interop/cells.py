"""Runs one framework's cells, inside its virtualenv: python -m tests.interop.cells NAME RESULTS.json

A module in `frameworks/` has these, and leaves out the directions that the framework lacks:

- `PACKAGES`, whose versions are shown, and `GAPS`, by direction and case.
- `CLIENTS`: each way to call an agent, as `await talk(url, *messages, file=False)`, which gives the replies.
- `server()`, a context manager that gives the URL of their server, and `executor()`.
- What else their agent needs of our client, as `OurClient` reads it, and `SETTINGS`, which says so in a cell.
"""

import asyncio
import importlib
import json
import os
import sys
import traceback
from importlib.metadata import version
from pathlib import Path

from a2a_actors import AgentConfig, InternalError, Part, TaskState, agent_from_executor, connect_asyncio
from tests.interop import script
from tests.interop.hosting import our_server
from tests.interop.script import FILE, FILE_URL, MEDIA_TYPE, PLAIN, QUESTION, REASON, TOKENS

CASES = ("plain", "streamed", "question", "failure", "file_in", "file_out", "second", "cancel")


def expect(got, wanted):
    assert got == wanted, f"got {got!r}, not {wanted!r}"


class TheirClient:
    """Each case must pass with each of the framework's ways to call."""

    def __init__(self, framework, url):
        self._clients, self._url = framework.CLIENTS, url

    async def _last_replies(self, *messages, **options):
        return [(await talk(self._url, *messages, **options))[-1] for talk in self._clients]

    async def _expect_text(self, wanted, *messages, **options):
        replies = await self._last_replies(*messages, **options)
        expect([reply.text for reply in replies], [wanted] * len(replies))
        assert not any(reply.has_failed for reply in replies), replies

    async def plain(self):
        await self._expect_text(PLAIN, "#plain")

    async def streamed(self):
        await self._expect_text("".join(TOKENS), "#stream")

    async def question(self):
        for talk in self._clients:
            expect(
                [each.text for each in await talk(self._url, "#ask", "blue")], [QUESTION, "You chose blue."]
            )

    async def failure(self):
        replies = await self._last_replies("#fail")
        assert all(reply.has_failed and REASON in reply.text for reply in replies), replies

    async def file_in(self):
        await self._expect_text("I got it.", "#read", file=True)

    async def file_out(self):
        for reply in await self._last_replies("#draw"):
            expect(reply.files, [FILE])

    async def second(self):
        await self._expect_text("I remember.", "#plain", "#recall")


class OurClient:
    def __init__(self, framework, config, remote):
        self._config, self._remote = config, remote
        self._answer = getattr(framework, "answer", lambda task, text: text)
        self._file = getattr(
            framework, "FILE_PART", Part(raw=FILE, filename="pears.pdf", media_type=MEDIA_TYPE)
        )
        self._cancel_endpoint = getattr(framework, "cancel_endpoint", lambda url: None)(config.url)
        # Strands ends each answer with a newline of its own.
        self._ending = getattr(framework, "ENDING", "")

    def _expect_answer(self, task, text):
        expect((task.state, task.text), (TaskState.COMPLETED, text + self._ending))

    async def plain(self):
        self._expect_answer(await self._remote.send("#plain"), PLAIN)

    async def streamed(self):
        self._expect_answer(task := await self._remote.send("#stream"), "".join(TOKENS))
        async with self._remote.stream("#stream") as events:
            expect("".join([event.text async for event in events]), task.text)

    async def question(self):
        task = await self._remote.send("#ask")
        expect(task.state, TaskState.INPUT_REQUIRED)
        assert QUESTION in repr(task.status.message), task
        answered = await self._remote.send(self._answer(task, "blue"), task_id=task.id)
        self._expect_answer(answered, "You chose blue.")

    async def failure(self):
        try:
            expect((await self._remote.send("#fail")).state, TaskState.FAILED)
        except InternalError as error:  # a2a-sdk 0.3 answers so if the executor raises
            assert REASON in error.remote_message

    async def file_in(self):
        self._expect_answer(await self._remote.send(["#read", self._file]), "I got it.")

    async def file_out(self):
        task = await self._remote.send("#draw")
        assert [file.raw or file.url for file in task.files] in ([FILE], [FILE_URL]), task

    async def second(self):
        first = await self._remote.send("#plain")
        self._expect_answer(await self._remote.send("#recall", context_id=first.context_id), "I remember.")

    async def cancel(self):
        script.is_hanging.clear()
        script.was_stopped.clear()
        async with (
            self._remote.stream("#hang") as events,
            connect_asyncio(self._config, endpoint=self._cancel_endpoint) as remote,
        ):
            task = (await anext(events)).task
            assert await asyncio.to_thread(script.is_hanging.wait, 5), "the model did not start"
            expect((await remote.cancel(task.id)).state, TaskState.CANCELED)
            assert await asyncio.to_thread(script.was_stopped.wait, 3), "the model ran on"


async def verdict_of(cases, case, gap):
    if gap and not gap.file:
        return "none", gap.reason
    try:
        async with asyncio.timeout(60):
            await getattr(cases, case)()
    except Exception as error:
        traceback.print_exc()
        if gap:
            return "theirs", f"{gap.reason} ({gap.place()})"
        return "FAIL", f"{error!r} {getattr(error, 'remote_message', '')}"[:400]
    return ("FAIL", f"It passes now, so remove this gap: {gap.reason}") if gap else ("pass", "")


async def run(framework):
    cells = []

    async def run_cases(direction, cases):
        for case in CASES:
            print(f"--- {direction} {case}", file=sys.stderr, flush=True)
            verdict, note = await verdict_of(cases, case, framework.GAPS.get((direction, case)))
            setting = getattr(framework, "SETTINGS", {}).get((direction, case), "")
            cells.append((direction, case, verdict, note or setting))

    async def call(direction, server):
        async with server as url:
            config = AgentConfig("peer", url, headers=getattr(framework, "HEADERS", {}))
            async with connect_asyncio(config) as remote:
                await run_cases(direction, OurClient(framework, config, remote))

    async with our_server(script.agent) as url:
        await run_cases("client", TheirClient(framework, url))
    await call("server", framework.server())
    if hasattr(framework, "executor"):
        agent = agent_from_executor(framework.executor(), name="Theirs", description="Follows the script")
        await call("executor", our_server(agent))
    return cells


def refuse_other_hosts(event, arguments):
    """In case a release reaches out in a way that no variable turns off."""
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event in ("socket.connect", "socket.bind") and type(arguments[1]) is tuple:
        host = arguments[1][0]
    else:
        return
    if host not in ("127.0.0.1", b"127.0.0.1", "::1"):
        print(f"Refused {event} for {host!r}", file=sys.stderr)
        raise PermissionError(f"These checks stay on loopback, and {host!r} is not.")


async def main(name, results):
    framework = importlib.import_module(f"tests.interop.frameworks.{name}")
    versions = ", ".join(f"{package} {version(package)}" for package in framework.PACKAGES)
    Path(results).write_text(json.dumps({"versions": versions, "cells": await run(framework)}))
    os._exit(0)  # Some frameworks leave threads and tasks that never end.


if __name__ == "__main__":
    sys.addaudithook(refuse_other_hosts)
    asyncio.run(main(*sys.argv[1:]))
