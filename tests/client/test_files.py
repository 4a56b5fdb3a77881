"""Sending a `Path`, and `download`."""

import re

import pytest

from a2a_actors import (
    AgentConfig,
    ClientLimits,
    ConnectionFailed,
    LimitExceeded,
    Part,
    PermissionDenied,
    RequestTooLarge,
    UnsupportedOperation,
    connect,
    connect_asyncio,
)
from a2a_actors.client.transports.registry import TRANSPORTS
from a2a_actors.limits import MiB
from bench.agents.copier import agent as copier
from tests.client.mocks import behind_cuts, calling_mock, listening, read_request, reply
from tests.file_helpers import LARGE, SMALL_REQUESTS, content_of, give_large, written
from tests.server.helpers import TOKENS
from tests.support import on_asyncio, served


@pytest.mark.parametrize("binding", TRANSPORTS)
async def test_files_travel_beside_every_binding_with_credentials_and_a_tenant(binding, tmp_path):
    options = {"authenticator": TOKENS, "grpc_port": 0}
    tokens = iter(["expired", "acme-token"])
    async with (
        served(copier, limits=SMALL_REQUESTS, serve_options=options) as (_, url),
        connect(url, binding=binding, credentials=lambda: next(tokens)) as remote,
    ):
        task = await remote.send([written(tmp_path / "a.bin"), LARGE, b"small"])
        assert [part.url is None for part in task.history[0].parts] == [False, False, True]
        for part in (*task.history[0].parts[:2], *task.files[:2]):
            assert await content_of(remote, part, tmp_path) == LARGE


async def test_the_defaults_take_a_13_mb_document_and_a_60_mb_result(tmp_path):
    async def enlarge(turn):
        async with turn.open(turn.files[0]) as source:
            return (await source.read() * 5)[:60_000_000]

    document = (LARGE * 5)[:13_000_000]

    async def call(url):
        async with connect_asyncio(url) as remote:
            task = await remote.send(written(tmp_path / "scan.pdf", document))
            return await content_of(remote, task.files[0], tmp_path)

    async with served(enlarge) as (_, url):
        assert await on_asyncio(call, url) == (document * 5)[:60_000_000]


async def test_a_send_with_a_key_runs_once_though_it_uploads_twice(tmp_path):
    path = written(tmp_path / "a.bin")
    async with served(copier, limits=SMALL_REQUESTS) as (_, url), connect(url) as remote:
        first, second = [await remote.send(path, idempotency_key="k") for _ in range(2)]
        assert first.id == second.id


async def test_a_broken_download_goes_on_where_it_stopped(tmp_path):
    async with served(give_large) as (runtime, url), behind_cuts(url, MiB + MiB // 2) as (remote, sent):
        seen, [part] = [], (await runtime.send("go")).files
        await remote.download(part, tmp_path / "a.bin", progress=lambda *report: seen.append(report))
    [start] = re.findall(rb"range: bytes=(\d+)-", sent)
    assert int(start) > MiB and seen[-1] == ("a.bin", len(LARGE), len(LARGE))
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [LARGE]


async def test_a_later_call_goes_on_too_and_no_half_file_shows(tmp_path):
    async with served(give_large) as (runtime, url):
        [part], target = (await runtime.send("go")).files, tmp_path / "a.bin"
        async with behind_cuts(url, 2 * MiB) as (remote, _):
            remote._rpc.limits = ClientLimits(reconnect_timeout=0)
            with pytest.raises(ConnectionFailed):
                await remote.download(part, target)
        assert not target.exists()
        async with behind_cuts(url) as (remote, sent):
            await remote.download(part, target)
    assert b"range: bytes=" in sent and [path.read_bytes() for path in tmp_path.iterdir()] == [LARGE]


async def test_a_foreign_url_is_fetched_only_when_asked_and_gets_no_credentials(tmp_path):
    requests = []

    async def elsewhere(stream):
        requests.append(await read_request(stream))
        await requests[-1].reply(b"foreign")

    async with (
        served(copier) as (_, url),
        listening(elsewhere) as other,
        connect(AgentConfig("a", url).with_bearer_token("a-token")) as remote,
    ):
        part, target = Part(url=f"{other}/a.bin"), tmp_path / "a.bin"
        with pytest.raises(PermissionDenied, match="allow_foreign"):
            await remote.download(part, target)
        assert (requests, list(tmp_path.iterdir())) == ([], [])
        assert (await remote.download(part, target, allow_foreign=True)).read_bytes() == b"foreign"
    assert "authorization" not in requests[0].headers


async def test_a_file_that_is_too_large_is_refused_with_its_size_and_the_way_out(tmp_path):
    path, way_out = written(tmp_path / "a.bin"), r"3,145,733 bytes.*Part\(url="
    async with calling_mock(reply(b"too large", 413)) as (remote, _):
        with pytest.raises(RequestTooLarge, match=way_out):
            await remote.send(path)
    async with calling_mock(limits={"max_inline_bytes": MiB}) as (remote, calls):
        with pytest.raises(UnsupportedOperation, match=way_out):
            await remote.send(path)
        assert not calls
    async with served(copier, limits={"max_file_size": MiB}) as (_, url), connect(url) as remote:
        with pytest.raises(LimitExceeded, match=r"3,145,733 bytes.*max_file_size"):
            await remote.upload(path)


async def test_a_refusal_stops_an_upload_long_before_its_end(tmp_path):
    with open(tmp_path / "sparse", "wb") as file:
        file.truncate(1024 * MiB)
    sent = []
    async with served(copier, limits={"max_memory_file_size": 4 * MiB}) as (_, url), connect(url) as remote:
        with pytest.raises(RequestTooLarge):
            await remote.upload(tmp_path / "sparse", progress=lambda _, done, __: sent.append(done))
    assert sent[-1] < 200 * MiB
