"""The routes for large files, on our own server and mounted under ASGI."""

import hashlib
import shutil
from functools import partial
from urllib.parse import urlsplit

import httpx
import pytest
import trio
from a2a.client import ClientConfig, ClientFactory

from a2a_actors import AgentConfig, FileNotFound, MemoryStore, Part, TaskState, connect
from a2a_actors.limits import MiB
from a2a_actors.server.bindings.files import byte_range
from bench.agents.copier import agent as copier
from tests import support
from tests.file_helpers import LARGE, SMALL_REQUESTS, content_of, files_in, give_large, written
from tests.server.bindings.test_stock_clients import JS_HOME, STOCK, require, saying
from tests.server.helpers import CARD, TOKENS, bearer, left_nothing
from tests.server.mounting import serve_mounted
from tests.server.raw import dial, fetch, get, request
from tests.support import eventually, on_asyncio, served

GUARDED = {"authenticator": TOKENS}


@pytest.fixture(params=["native", "asgi"])
def hosted(request, monkeypatch):
    if request.param == "asgi":
        monkeypatch.setattr(support, "serve", serve_mounted)
    return partial(served, limits=SMALL_REQUESTS)


def uploading(url, body=LARGE, target="/files?name=a.bin", method="POST", **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    headers = {"Host": urlsplit(url).netloc, "Content-Type": None, **headers}
    return request(body, method, urlsplit(url).path + target, headers)


def download(url, headers=None):
    return get(url, urlsplit(url).path, headers)


def holds_no_bytes(runtime):
    budget = runtime.service.supervisor.bytes_in_flight
    return budget.incoming.total == budget.outgoing.total == 0


async def test_a_file_goes_up_and_comes_back(hosted, tmp_path):
    async with hosted(copier) as (runtime, url):
        async with connect(url + CARD) as remote:
            task = await remote.send(written(tmp_path / "a.bin"))
            assert task.files[0].url.startswith(f"{url}/files/")
            assert await content_of(remote, task.files[0], tmp_path) == LARGE
        await left_nothing(runtime)
        assert holds_no_bytes(runtime)


async def test_uploads_may_be_chunked_or_empty_and_share_a_connection(hosted):
    pieces = b"".join(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in (LARGE[:7], LARGE[7:], b""))
    async with hosted(copier) as (_, url), dial(url) as client:
        chunked = uploading(
            url, pieces, "/files/r%C3%A9.pdf", "PUT", Content_Length=None, Transfer_Encoding="chunked"
        )
        await client.send(chunked + uploading(url, b""))
        first, second = await client.reply(), await client.reply()
        assert (first.status, first.json["filename"], first.json["mediaType"]) == (
            201,
            "ré.pdf",
            "application/pdf",
        )
        for reply, content in (first, LARGE), (second, b""):
            assert (
                await client.ask(request(method="GET", path=urlsplit(reply.json["url"]).path))
            ).body == content


async def test_ranges_and_validators(hosted):
    async with hosted(give_large) as (runtime, url), connect(url + CARD) as remote:
        file = (await remote.send("go")).files[0].url
        head = await fetch(url, request(method="HEAD", path=urlsplit(file).path))
        assert (head.headers["content-length"], head.body) == (str(len(LARGE)), b"")
        tag = head.headers["etag"]
        across = await download(file, {"Range": f"bytes={MiB - 1}-{2 * MiB}", "If-Range": tag})
        assert (across.status, across.body) == (206, LARGE[MiB - 1 : 2 * MiB + 1])
        assert across.headers["content-range"] == f"bytes {MiB - 1}-{2 * MiB}/{len(LARGE)}"
        assert (await download(file, {"Range": "bytes=5-", "If-Range": '"other"'})).body == LARGE
        beyond = await download(file, {"Range": f"bytes={len(LARGE)}-"})
        assert (beyond.status, beyond.headers["content-range"]) == (416, f"bytes */{len(LARGE)}")
        assert (await download(file, {"If-None-Match": tag})).status == 304
        assert (await download(file[:-1])).status == (await download(f"{file[:-40]}{'0' * 40}")).status == 404
        await eventually(lambda: holds_no_bytes(runtime))


def test_range_headers():
    spans = {"0-0": (0, 1), "3-": (3, 10), "3-99": (3, 10), "-4": (6, 10), "-99": (0, 10), "-0": (10, 10)}
    ignored = dict.fromkeys(("-", "5-4", "0-1,3-4", "a-b", "9" * 5000 + "-"))
    for text, span in (spans | ignored).items():
        assert byte_range(f"bytes={text}", 10) == span


async def test_a_browser_will_not_run_a_file_and_its_name_stays_text(hosted):
    async with hosted(copier) as (_, url):
        for media_type in ("text/html", "image/svg+xml", "text/javascript"):
            target = "/files?name=../a%22%0D%0Ab:%20%C3%A9.html"
            part = (await fetch(url, uploading(url, b"<script>", target, Content_Type=media_type))).json
            headers = (await download(part["url"])).headers
            assert (part["mediaType"], headers["content-type"]) == (media_type, "application/octet-stream")
            assert headers["x-content-type-options"] == "nosniff"
            assert headers["content-disposition"] == (
                "attachment; filename=\"a___b_ _.html\"; filename*=UTF-8''a%22%0D%0Ab%3A%20%C3%A9.html"
            )


async def test_another_caller_gets_nothing_from_an_uploads_id(hosted):
    async with hosted(copier, serve_options=GUARDED) as (_, url):
        assert (await fetch(url, uploading(url, b"x"))).status == 401
        assert (
            await fetch(url, uploading(url, b"x", "/files?tenant=acme", **bearer("b-token")))
        ).status == 403
        file = (await fetch(url, uploading(url, **bearer("a-token")))).json["url"]
        assert (await download(file)).status == 401
        assert (await download(file, bearer("a-token"))).body == LARGE
        for token in ("b-token", "acme-token"):  # another caller, and the same name in another tenant
            assert (await download(file, bearer(token))).status == 404
            async with connect(AgentConfig("a", url + CARD).with_bearer_token(token)) as other:
                with pytest.raises(FileNotFound):
                    await other.send(Part(url=file))
                disguised = Part(url=file.replace(url, "https://other.invalid"))
                assert (await other.send(disguised)).state is TaskState.REJECTED


@pytest.mark.parametrize("ending", ["hangs up", "stalls", "passes the limit"])
async def test_an_upload_that_does_not_end_well_leaves_nothing(hosted, ending):
    store, limits = MemoryStore(), {"max_file_size": 4 * MiB, "read_timeout": 1 if ending == "stalls" else 30}
    chunk = b"%x\r\n%b\r\n" % (len(LARGE), LARGE)
    async with hosted(copier, store=store, limits=limits) as (runtime, url):
        async with dial(url) as client:
            await client.send(uploading(url, chunk, Content_Length=None, Transfer_Encoding="chunked"))
            if ending == "hangs up":
                await eventually(lambda: files_in(store))
            else:
                await client.send(chunk if ending == "passes the limit" else b"")
                assert (await client.reply()).status == (408 if ending == "stalls" else 413)
        await left_nothing(runtime)
        await eventually(lambda: not files_in(store))
        assert holds_no_bytes(runtime)


async def test_a_bad_upload_is_refused_by_its_head(hosted):
    async with hosted(copier) as (_, url):
        for headers, status, words in [
            ({"Content_Length": 3 * 2**30}, 413, "max_file_size=2147483648"),
            ({"Content_Length": 9, "Content_Type": "multipart/form-data; boundary=x"}, 400, "curl -T"),
            ({"Content_Length": 9, "Content_Type": "pdf"}, 400, "media type"),
        ]:
            refused = await fetch(url, uploading(url, b"", **headers))
            assert refused.status == status and words in refused.json["error"]["message"]


async def test_an_upload_counts_against_the_bytes_in_flight(hosted):
    async with hosted(copier, limits={"max_bytes_in_flight": 6 * MiB}) as (runtime, url), dial(url) as slow:
        await slow.send(uploading(url)[:-1])
        await eventually(lambda: runtime.service.supervisor.bytes_in_flight.incoming.total == 2 * MiB)
        refused = await fetch(url, uploading(url, LARGE[: MiB // 2]))
        assert refused.status == 503 and b"max_bytes_in_flight" in refused.body
        await slow.send(LARGE[-1:])
        assert (await slow.reply()).status == 201


async def test_a_reader_that_stalls_is_dropped(hosted):
    async def give(turn):
        async with turn.file("a.bin") as out:
            await out.write(bytes(32 * MiB))

    async with hosted(give, limits={"write_timeout": 0.3}) as (runtime, url):
        path = urlsplit(url).path + "/files/" + (await runtime.send("go")).files[0].url[-40:]
        async with dial(url, receive_buffer=4096) as client:
            await client.send(request(method="GET", path=path))
            await eventually(lambda: runtime.statistics().counters.get("errors.write_timeout"))
            await eventually(lambda: holds_no_bytes(runtime))


async def test_a_url_names_the_address_behind_a_proxy():
    async with served(copier, serve_options={"public_url": "https://agents.test/a", "public": True}) as (
        _,
        url,
    ):
        part = (await fetch(url, uploading(url, b"x"))).json
    assert part["url"].startswith("https://agents.test/a/files/")


async def test_the_stock_python_client_gets_a_large_result():
    async def call(url):
        async with httpx.AsyncClient(headers=bearer("a-token"), trust_env=False, timeout=20) as http:
            config = ClientConfig(httpx_client=http, streaming=False)
            client = await ClientFactory(config).create_from_url(url)
            [task] = [event.task async for event in client.send_message(saying("go"))]
            return (await http.get(task.artifacts[0].parts[0].url)).content

    async with served(give_large, serve_options=GUARDED) as (_, url):
        assert await on_asyncio(call, url) == LARGE


async def test_the_stock_js_client_gets_a_large_result():
    is_there = shutil.which("node") and (JS_HOME / "node_modules" / "@a2a-js").exists()
    require(is_there, "Install Node.js, and run: npm install --prefix bench/peers --no-package-lock")
    async with served(give_large, serve_options=GUARDED) as (_, url):
        command, script = ("node", "--input-type=module", "-", url, "a-token"), STOCK / "js_sdk_file.mjs"
        finished = await trio.run_process(
            command, stdin=script.read_bytes(), cwd=JS_HOME, capture_stdout=True
        )
    assert finished.stdout.decode().strip() == hashlib.sha256(LARGE).hexdigest()
