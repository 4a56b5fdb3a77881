"""The habits of agents on other servers, each replayed from a mock."""

import json

import pytest
import trio
from click.testing import CliRunner

import a2a_actors as a2a
from a2a_actors.cli import main
from a2a_actors.client import ConnectionFailed, connect
from a2a_actors.client.transports.registry import TRANSPORTS
from a2a_actors.client.transports.sse import BodyParser
from tests.client.mocks import (
    calling_mock,
    card,
    chunk,
    error,
    events,
    frame,
    listening,
    mock_agent,
    read_request,
    reply,
    result,
    said,
    snapshot,
    status,
    task,
    text_of,
)
from tests.client.test_security import key_pair
from tests.support import agent_of, served

ANSWER = "Rain at noon."
TOKENS = ["Rain", " at", " noon", "."]
GROWING = ["Rain", "Rain at", ANSWER]
OPENING, DONE = snapshot("submitted"), status("completed")
ASKED = said("When?") | {"role": "ROLE_USER"}
THOUGHT = {"text": "Let me see.", "metadata": {"adk_thought": True}}
WHOLE = [OPENING, chunk(ANSWER), DONE]


def note(text, state="working"):
    return {
        "statusUpdate": status(state)["statusUpdate"] | {"status": task(state, message=said(text))["status"]}
    }


def parts(*given, name="a", **flags):
    artifact = {"artifactId": name, "parts": list(given)}
    return {"artifactUpdate": {"taskId": "t", "contextId": "c", "artifact": artifact, **flags}}


def lines(*results):
    return b"".join(frame(each).removeprefix(b"data: ")[:-1] for each in results)


STREAMS = {
    "a run of messages": [{"message": said(text)} for text in TOKENS],
    "messages, then the whole": [{"message": said(text)} for text in [*TOKENS, ANSWER]],
    "a message within a task": [OPENING, {"message": said(ANSWER)}, DONE],
    "working statuses": [OPENING, *map(note, TOKENS), DONE],
    "growing statuses": [OPENING, *map(note, GROWING), DONE],
    "statuses, then the whole": [OPENING, *map(note, ["Looking", *TOKENS, ANSWER]), DONE],
    "statuses, then an artifact": [OPENING, *map(note, TOKENS), chunk(ANSWER, False), DONE],
    "the last status": [OPENING, note("Looking"), note(ANSWER, "completed")],
    "after the last status": [OPENING, chunk("Rain at"), DONE, chunk(" noon.")],
    "the history": [{"task": task("completed") | {"history": [said("Old"), ASKED, said(ANSWER)]}}],
    "chunks, then the whole": [OPENING, *map(chunk, TOKENS), chunk(ANSWER, False), note(ANSWER, "completed")],
    "the whole appended": [
        OPENING,
        *map(chunk, TOKENS),
        parts({"text": ANSWER}, append=True, lastChunk=True),
        DONE,
    ],
    "the whole under a new id": [OPENING, *map(chunk, TOKENS), parts({"text": ANSWER}, name="b"), DONE],
    "growing chunks": [OPENING, *(chunk(text, False) for text in GROWING), DONE],
    "tokens kept as parts": [snapshot("completed", *TOKENS)],
    "thoughts": [OPENING, parts(THOUGHT), parts(THOUGHT, {"text": ANSWER}, append=True), DONE],
    "a time with no zone": [snapshot("completed", ANSWER, timestamp="2030-01-01T10:00:00")],
    "flaws elsewhere": [
        {"task": task("completed", ANSWER, timestamp=5) | {"metadata": [], "history": [7], "contextId": 1}}
    ],
    "no kind and no wrapper": [
        task("working"),
        chunk(ANSWER)["artifactUpdate"],
        {"taskId": "t", "status": {"state": "Completed"}},
    ],
}
BODIES = {
    "mislabelled": reply(b"".join(map(frame, WHOLE)), content_type="text/plain"),
    "lines of JSON": reply(lines(*WHOLE), content_type="application/x-ndjson"),
    "no last blank line": reply(b"".join(map(frame, WHOLE)).strip(), content_type="text/event-stream"),
    "indented JSON": reply(json.dumps({"result": snapshot("completed", ANSWER)}, indent=1).encode()),
}
HABITS = {name: events(*each) for name, each in STREAMS.items()} | BODIES


@pytest.mark.parametrize("version", ["1.0", "0.2.5"])
@pytest.mark.parametrize("habit", HABITS)
async def test_the_answer_comes_once_and_whole(virtual_network, habit, version):
    async def respond(request):
        await (error(-32001) if "get" in request.method.lower() else HABITS[habit])(request)

    async with calling_mock(respond, protocolVersion=version) as (remote, _):
        assert (await remote.send("x")).text == ANSWER
        assert await text_of(remote.stream("x")) == ANSWER
        assert (await remote.as_tool().call({"message": "x"})).partition("\n")[2] == ANSWER


@pytest.fixture(autouse=True)
def commands_leave_signals_alone(monkeypatch):
    """They run in a thread beside their mock, and only the main thread may handle signals."""
    monkeypatch.setattr("a2a_actors.cli.client.send.until_interrupted", trio.CancelScope)


async def command(*arguments):
    return await trio.to_thread.run_sync(CliRunner().invoke, main, arguments)


@pytest.mark.parametrize("habit", STREAMS)
async def test_the_command_prints_it_once(habit):
    async with mock_agent(HABITS[habit], error(-32001)) as (url, _):
        outcome = await command("send", url, "x")
    assert (outcome.exit_code, outcome.stdout) == (0, ANSWER + "\n")


async def test_an_answer_that_only_get_task_shows(virtual_network):
    stored = task("completed") | {"history": [ASKED, said(ANSWER)]}
    async with calling_mock(events(OPENING, note("Looking"), DONE), result(stored)) as (remote, _):
        assert await text_of(remote.stream("x")) == (await remote.get("t")).text == ANSWER


async def test_a_snapshot_after_the_last_status_saves_asking_for_one(virtual_network):
    image = {"artifactId": "i", "parts": [{"url": "https://files.invalid/a"}]}
    whole = task("completed") | {"history": [said(ANSWER)], "artifacts": [image]}
    script = (
        events(status("working"), *({"message": said(text)} for text in TOKENS), DONE, {"task": whole}),
        reply(b"", 400),
    )
    async with calling_mock(*script) as (remote, calls):
        done = await remote.send("x")
    assert (done.text, len(done.files), len(calls)) == (ANSWER, 1, 1)


async def test_an_answer_names_the_context_of_its_task(virtual_network):
    async with calling_mock(result(task("input-required")), events(*WHOLE)) as (remote, calls):
        await remote.send("Noon", task_id="t")
    assert calls[1].params["message"]["contextId"] == "c"


async def test_an_agent_that_works_before_it_replies_has_max_wait(virtual_network):
    async def respond(request):
        await trio.sleep(200)
        await request.result(snapshot("completed", ANSWER))

    async with calling_mock(respond, streaming=False) as (remote, _):
        assert (await remote.send("x")).text == ANSWER


async def test_a_subscription_that_repeats_a_chunk_of_its_snapshot(virtual_network):
    again = events(snapshot("working", "Rain", " at"), *map(chunk, TOKENS[1:]), DONE)
    script = events(OPENING, chunk("Rain")), again, result(task("completed", *TOKENS))
    async with calling_mock(*script) as (remote, _):
        assert await text_of(remote.stream("x")) == ANSWER


async def test_a_character_split_across_chunks(virtual_network):
    halves = "é\ud83c", "\udf27!"
    script = events(OPENING, *map(chunk, halves), DONE), result(task("completed", *halves))
    async with calling_mock(*script) as (remote, _):
        assert await text_of(remote.stream("x")) == (await remote.get("t")).text == "é🌧!"


async def test_a_run_of_messages_that_breaks_is_no_success(virtual_network):
    async def respond(request):
        await request.head(content_type="text/event-stream", content_length=9999)
        await request.write(frame({"message": said("Rain")}) + frame({"message": said(" at")}))

    async with calling_mock(respond) as (remote, _):
        with pytest.raises(ConnectionFailed):
            await remote.send("x")


async def test_a_part_that_cannot_be_read_is_kept_as_data(virtual_network):
    async with calling_mock(events(OPENING, parts({"video": 1}, {"text": ANSWER}), DONE)) as (remote, _):
        done = await remote.send("x")
    assert (done.text, done.data) == (ANSWER, {"video": 1})


@pytest.mark.parametrize("body", [b"\xef\xbb\xbf" + b"".join(map(frame, WHOLE)), lines(*WHOLE)])
def test_a_body_is_the_same_wherever_it_is_cut(body):
    for cut in range(len(body)):
        parser = BodyParser(1000)
        found = parser.feed(body[:cut]) + parser.feed(body[cut:]) + parser.finish()
        assert [json.loads(data)["result"] for _, data in found] == WHOLE


@pytest.mark.parametrize("is_elsewhere", [False, True])
async def test_a_redirect_is_followed_on_the_same_origin_only(virtual_network, is_elsewhere):
    async with mock_agent(events(*WHOLE)) as (other, strays):
        moved = reply(b"", 307, location=f"{other}/" if is_elsewhere else "/rpc/")
        async with calling_mock(moved, events(*WHOLE)) as (remote, calls):
            if is_elsewhere:
                with pytest.raises(a2a.InvalidAgentResponse):
                    await remote.send("x")
            else:
                assert (await remote.send("x")).text == ANSWER and calls[1].target == "/rpc/"
    assert not strays


@pytest.mark.parametrize(
    "fields",
    [
        {
            "url": "URL",
            "protocolVersion": "0.2.9",
            "capabilities": ["maps"],
            "skills": ["Forecast"],
            "version": 2,
        },
        {"url": "URL", "preferredTransport": "json-rpc", "provider": "Met", "defaultInputModes": "text"},
        {
            "supportedInterfaces": [{"url": "URL", "protocolBinding": "JSONRPC"}],
            "securitySchemes": [{"type": "x"}],
        },
        {"supportedInterfaces": {"url": "/", "transport": "JSONRPC"}, "skills": {"a": {"tags": "b"}}},
    ],
)
async def test_a_loose_card_at_the_old_path_under_a_prefix(fields):
    async def serve_card(request):
        document = json.dumps({"name": "Loose", "security": [{"key": []}], **fields}).replace("URL", url)
        await request.reply(document.encode(), 200 if request.target == "/a/.well-known/agent.json" else 404)

    async with mock_agent(result(snapshot("completed", ANSWER)), serve_card=serve_card) as (url, _):
        assert (await command("send", f"{url}/a/", "x")).stdout == ANSWER + "\n"
        assert "key (required)" in (await command("card", f"{url}/a")).stdout


async def test_card_shows_an_agent_that_cannot_be_called():
    async with mock_agent(protocolBinding="PIGEON") as (url, _):
        assert "PIGEON" in (await command("card", url)).stdout


async def test_version_0_3_over_rest(virtual_network):
    requests = []

    async def mirror(stream):
        requests.append(request := await read_request(stream))
        if not request.body:
            return await request.reply({"name": "Old", "url": f"{url}/a", "preferredTransport": "HTTP+JSON"})
        return await request.reply({"message": request.body["message"] | {"role": "ROLE_AGENT"}})

    sent = a2a.Part(text="x"), a2a.Part(data={"a": 1}), a2a.Part(raw=b"\xff", filename="f")
    async with listening(mirror) as url, connect(url) as remote:
        assert (await remote.send(sent)).parts == sent
    assert requests[1].target == "/a/v1/message:send"
    assert requests[1].body["message"]["content"][1] == {"data": {"data": {"a": 1}}}


async def test_a_signature_may_cover_a_field_that_we_do_not_know(virtual_network):
    import jwt
    import rfc8785

    signer, keys = key_pair()
    document = card("http://127.0.0.1:1") | {"mood": "fine"}
    protected, _, signature = (
        jwt.PyJWS().encode(rfc8785.dumps(document), signer._key, "EdDSA", {"kid": "k"}).split(".")
    )
    document["signatures"] = [{"protected": protected, "signature": signature}]
    agent = mock_agent(serve_card=lambda request: request.reply(document))
    async with agent as (url, _), connect(url, card_keys=keys) as remote:
        document["mood"] = "altered"
        with pytest.raises(a2a.InvalidSignature):
            await remote.refresh_card()


async def writer(turn):
    await turn.status("Counting")
    if turn.text == "write":
        async with turn.artifact() as out:
            for content in "To", ["tal: 1", "2 it"], "ems":
                await out.write(content)
        async with turn.artifact() as out:
            await out.write("Bye")


@pytest.mark.parametrize("binding", [None, *TRANSPORTS])
async def test_our_own_parts_stay_apart_chunks_join_and_notes_are_no_answer(binding):
    async with served(agent_of(writer)) as (runtime, url), connect(url, binding=binding) as remote:
        agent = remote if binding else runtime
        for asked, answer in ("write", "Total: 1\n2 items\nBye"), ("idle", ""):
            done = await agent.send(asked)
            assert (
                done.text == (await agent.get(done.id)).text == await text_of(agent.stream(asked)) == answer
            )
            if binding == "jsonrpc":
                assert (await command("send", url, asked)).stdout == answer + "\n" * bool(answer)


@pytest.mark.parametrize("binding", ["jsonrpc", "rest", "websocket"])
async def test_a_task_that_is_too_large_to_read_is_named(binding):
    limits = a2a.ClientLimits(max_event_bytes=5000)
    async with (
        served() as (runtime, url),
        connect(a2a.AgentConfig("a", url, binding=binding, limits=limits)) as remote,
    ):
        with pytest.raises(a2a.LimitExceeded) as raised:
            await remote.send("echo " + "x" * 9000)
        assert await runtime.get(raised.value.metadata["taskId"])
