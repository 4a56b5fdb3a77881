"""Each framework's client as a mock: the request that it sends, and how it reads the reply.

`python -m tests.interop` checks the real ones.
"""

import json
import uuid

import pytest
import trio

from a2a_actors import Ask, Done, Fail, Part, Reply
from tests.server.raw import dial, fetch, request, rpc
from tests.support import agent_of, served

TOKENS = ("Un", "believ", "able", " ", "ha", "ha")
WHOLE = "".join(TOKENS)
HTTPX = {"User-Agent": "python-httpx/0.29.0"}
OLD = {**HTTPX, "A2A-Version": None}
ID = str(uuid.uuid4())


async def script(turn):
    if turn.text == "ask":
        return Ask("Which colour?")
    if turn.text == "reply":
        return Reply("Bare")
    if turn.text == "file":
        return Part(raw=b"a", filename="a.txt")
    await turn.status("Thinking")
    out = turn.artifact("answer", metadata={"a": 1})
    for token in TOKENS:
        await out.write(token)
        await trio.sleep(0.002)  # so that most chunks come in a batch of their own
    if turn.text == "fail":
        return Fail("Cold")
    if turn.text != "unclosed":
        await out.write("", last=True)
    if turn.text == "more":
        await turn.artifact().write(["Second", {"n": 1}], last=True)
        return Done("Bye")
    return None


@pytest.fixture
async def url():
    async with served(agent_of(script)) as (_, url):
        yield url


async def stream(url, method, params, headers, call_id=1):
    async with dial(url) as client:
        await client.send(request(rpc(method, params, call_id), headers=headers))
        await client.head()
        results = []
        while event := await client.event():
            results.append(json.loads(event["data"])["result"])
    return results


async def send(url, params, headers, call_id=1, method="message/send"):
    return (await fetch(url, request(rpc(method, params, call_id), headers=headers))).json["result"]


def old(text, message_id=ID, **fields):
    parts = [{"kind": "text", "text": text}]
    return {"kind": "message", "messageId": message_id, "role": "user", "parts": parts, **fields}


def of_sdk(message, modes=()):
    return {"message": message, "configuration": {"acceptedOutputModes": modes, "blocking": True}}


def texts(*holders):
    return [part["text"] for holder in holders if holder for part in holder["parts"] if "text" in part]


def every_text(results):
    return texts(*[each.get("artifact") or each.get("status", {}).get("message") for each in results])


async def adk(url, part, **fields):
    """The chunks that it shows, those that it keeps, and the task's id."""
    message = {"messageId": ID, "role": "ROLE_USER", "parts": [part], **fields}
    results = await stream(url, "SendStreamingMessage", {"message": message}, HTTPX)
    chunks = [each["artifactUpdate"] for each in results if "artifactUpdate" in each]
    shown, kept = (
        [chunk for chunk in chunks if chunk.get("lastChunk", False) is last] for last in (False, True)
    )
    return texts(*[chunk["artifact"] for chunk in shown]), kept, results[0]["task"]["id"]


@pytest.mark.parametrize(
    "part",
    [
        {"text": "go", "metadata": {"is_user_input": True}},
        {"text": "unclosed", "metadata": {"is_user_input": True}},
        {"text": "For context: below is a transcript of what another agent did, quoted between"},
    ],
)
async def test_adk_gets_the_tokens_and_then_the_whole_in_their_place(url, part):
    shown, (kept,), _ = await adk(url, part)
    assert shown == list(TOKENS)
    assert not kept.get("append")
    assert kept["artifact"] | {"artifactId": ""} == {
        "artifactId": "",
        "name": "answer",
        "metadata": {"a": 1},
        "parts": [{"text": WHOLE}],
    }


async def test_adk_keeps_nothing_of_an_answer_that_failed(url):
    shown, kept, _ = await adk(url, {"text": "fail", "metadata": {"is_user_input": True}})
    assert (shown, kept) == (list(TOKENS), [])


@pytest.mark.parametrize(("metadata", "last"), [({"is_user_input": True}, WHOLE), ({}, "")])
async def test_the_unmarked_answer_to_a_question_is_of_the_client_that_began_the_task(url, metadata, last):
    *_, task_id = await adk(url, {"text": "ask", "metadata": metadata})
    _, (kept,), _ = await adk(url, {"text": "blue"}, taskId=task_id)
    assert texts(kept["artifact"]) == [last]


@pytest.mark.parametrize("text", ["go", "unclosed", "fail"])
async def test_strands_gets_an_artifact_as_one_chunk(url, text):
    results = await stream(url, "message/stream", of_sdk(old(text, uuid.uuid4().hex)), OLD)
    (chunk,) = [each for each in results if "artifact" in each]
    assert (texts(chunk["artifact"]), chunk["lastChunk"]) == ([WHOLE], text != "fail")
    assert results[-1]["final"]


@pytest.mark.parametrize(
    ("text", "result", "for_its_model"),
    [
        ("go", WHOLE, {"answer": WHOLE}),
        ("more", f"{WHOLE} Second Bye", {"answer": f"{WHOLE}\nSecond", "data": [{"n": 1}]}),
        ("fail", f"{WHOLE} Cold", {"state": "failed", "answer": WHOLE}),
        ("ask", "Which colour?", None),
    ],
)
async def test_crewai_gets_the_answer_once_in_its_result_and_in_the_last_message(
    url, text, result, for_its_model
):
    params = of_sdk(old(text, referenceTaskIds=[]), ["application/json"])
    results = await stream(url, "message/stream", params, OLD)
    assert " ".join(every_text(results)) == result
    last = results[-1]["status"]["message"]
    assert last["parts"][-1].get("data") == for_its_model
    assert (last["taskId"], last["contextId"]) == (results[0]["id"], results[0]["contextId"])


async def test_litellm_gets_no_progress_note_and_all_text_where_it_looks(url):
    headers = OLD | {"User-Agent": "litellm/1.108.22"}
    assert every_text(await stream(url, "message/stream", {"message": old("go")}, headers)) == [*TOKENS, ""]
    task = await send(url, {"message": old("more")}, headers)
    assert texts(task["status"]["message"]) == [f"{WHOLE}\nSecond\nBye"]


@pytest.mark.parametrize(("text", "answer"), [("go", WHOLE), ("ask", "Which colour?"), ("reply", "Bare")])
async def test_agno_gets_no_early_task_and_the_answer_in_the_history(url, text, answer):
    message = old(text)
    del message["kind"]
    results = await stream(url, "message/stream", {"message": message}, OLD, ID)
    assert [each.get("final") or each["kind"] == "task" for each in results].index(True) == len(results) - 1
    content = [each.get("artifact", each) for each in results if each["kind"] != "status-update"]
    assert "".join(texts(holder)[0] for holder in content) == answer
    task = await send(url, {"message": message}, OLD, ID)
    assert texts(*[each for each in task["history"] if each["role"] == "agent"]) == [answer]


async def test_a_message_of_agno_answers_the_question_that_its_context_has_just_asked(url):
    async def say(text, context_id):
        message = old(text, contextId=context_id)
        del message["kind"]
        return await send(url, {"message": message}, OLD, ID)

    asked, elsewhere = await say("ask", "one"), await say("go", "two")
    answered, later = await say("blue", "one"), await say("go", "one")
    assert (answered["id"], answered["status"]["state"]) == (asked["id"], "completed")
    assert len({asked["id"], elsewhere["id"], later["id"]}) == 3


async def test_agno_is_served_in_public_where_it_may_not_list_tasks():
    message = old("go", contextId=ID)
    del message["kind"]
    async with served(agent_of(script), serve_options={"public": True}) as (_, url):
        assert texts(*(await send(url, {"message": message}, OLD, ID))["history"]) == [WHOLE]


async def test_fasta2a_gets_the_members_of_both_versions(url):
    params = {"message": {"messageId": ID, "role": "user", "parts": [{"text": "file"}]}}
    result = await send(url, params, OLD)
    got = await send(url, {"id": result["id"]}, OLD, None, "tasks/get")
    *_, chunk, last = await stream(url, "message/stream", params, OLD)
    assert last["statusUpdate"]["status"]["state"] == last["status"]["state"] == "completed"
    for artifact in (*result["task"]["artifacts"], *got["artifacts"], chunk["artifactUpdate"]["artifact"]):
        file = {"bytes": "YQ==", "name": "a.txt"}
        assert artifact["parts"] == [{"raw": "YQ==", "filename": "a.txt", "kind": "file", "file": file}]


@pytest.mark.parametrize(
    ("params", "headers"),
    [
        (of_sdk(old("go")), OLD),
        (of_sdk(old("go"), ["application/json"]), OLD),
        (of_sdk(old("go", uuid.uuid4().hex, contextId=ID)), OLD),
        ({"message": old("go", uuid.uuid4().hex)}, OLD),
        (of_sdk(old("go", uuid.uuid4().hex)), OLD | {"User-Agent": "node"}),
        (of_sdk(old("go", uuid.uuid4().hex)), OLD | {"A2A-Quirks": "none"}),
    ],
)
async def test_other_clients_get_each_event_as_it_is(url, params, headers):
    assert every_text(await stream(url, "message/stream", params, headers)) == ["Thinking", *TOKENS, ""]


async def test_a_header_names_the_client(url):
    params = {"message": old("go")}
    results = await stream(url, "message/stream", params, OLD | {"A2A-Quirks": "Strands"})
    assert every_text(results) == ["Thinking", WHOLE]
    refused = await fetch(url, request(rpc("message/send", params), headers=OLD | {"A2A-Quirks": "x"}))
    assert "must be one of none, adk" in refused.json["error"]["message"]


@pytest.mark.parametrize(
    "params", [[], {"message": 1}, of_sdk({"kind": 1, "parts": [1]}), of_sdk(old("go", 1))]
)
async def test_a_malformed_request_is_still_refused(url, params):
    reply = await fetch(url, request(rpc("message/stream", params), headers=OLD))
    assert reply.json["error"]["code"] == -32602
