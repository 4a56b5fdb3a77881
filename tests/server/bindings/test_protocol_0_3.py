"""Protocol 0.3 as it stands on the wire."""

import json

import pytest

from a2a_actors import InvalidParams
from a2a_actors.protocol import codec
from a2a_actors.protocol.card import AgentCard
from a2a_actors.protocol.v03.card import card_up
from tests.server.helpers import CARD, HOOK, TOKENS, WITH_EXTENDED_CARD, Inbox
from tests.server.raw import dial, fetch, get, message, request, rpc
from tests.support import eventually, served

OLD = {"A2A-Version": None}


def old_message(text, *parts, **fields):
    parts = [{"kind": "text", "text": text}, *parts]
    return {"message": {"kind": "message", "messageId": "m", "role": "user", "parts": parts, **fields}}


async def call(url, method, params):
    return (await fetch(url, request(rpc(method, params), headers=OLD))).json


async def test_a_task_with_every_kind_of_part():
    params = old_message(
        "mirror",
        {"kind": "file", "file": {"bytes": "YQ==", "name": "a.txt", "mimeType": "text/plain"}},
        {"kind": "file", "file": {"uri": "https://files.invalid/a"}, "metadata": {"a": 1}},
        {"kind": "data", "data": {"value": 1}},
    )
    async with served() as (runtime, url):
        task = (await call(url, "message/send", params))["result"]
        assert (task["kind"], task["status"]["state"]) == ("task", "completed")
        assert task["artifacts"][0]["parts"] == params["message"]["parts"]
        assert task["history"] == [params["message"] | {"taskId": task["id"], "contextId": task["contextId"]}]
        file = (await runtime.get(task["id"])).files[0]
        assert (file.raw, file.filename, file.media_type) == (b"a", "a.txt", "text/plain")


async def test_blocking_false_returns_at_once():
    async with served() as (_, url):
        reply = await call(
            url, "message/send", old_message("sleep 9e6") | {"configuration": {"blocking": False}}
        )
        assert reply["result"]["status"]["state"] in ("submitted", "working")


async def test_final_marks_the_last_event_of_each_stream():
    async def statuses(client):
        found = []
        while event := await client.event():
            result = json.loads(event["data"])["result"]
            if result["kind"] == "status-update" and result["status"]["state"] not in (
                "submitted",
                "working",
            ):
                found.append((result["status"]["state"], result["final"]))
            else:
                assert result["kind"] in ("task", "artifact-update") or result["final"] is False
        return found

    async with served() as (runtime, url), dial(url) as sender, dial(url) as watcher:
        task_id = (await runtime.send("ask")).id
        await watcher.send(request(rpc("tasks/resubscribe", {"id": task_id}), headers=OLD))
        await watcher.head()
        await sender.send(request(rpc("message/stream", old_message("ask", taskId=task_id)), headers=OLD))
        await sender.head()
        assert await statuses(sender) == [("input-required", True)]
        await runtime.send("stream 2", task_id=task_id)
        assert await statuses(watcher) == [("input-required", False), ("completed", True)]


async def test_push_configs_and_payloads_keep_the_version_that_registered_them():
    inbox = Inbox()
    async with served(push_sender=inbox) as (runtime, url):
        task_id = (await runtime.send("ask")).id
        assert (await call(url, "tasks/pushNotificationConfig/get", {"id": task_id}))["error"][
            "code"
        ] == -32001
        inner = {"id": "a", "url": HOOK, "authentication": {"schemes": ["Bearer"], "credentials": "c"}}
        config = {"taskId": task_id, "pushNotificationConfig": inner}
        assert (await call(url, "tasks/pushNotificationConfig/set", config))["result"] == config
        assert (await call(url, "tasks/pushNotificationConfig/get", {"id": task_id}))["result"] == config
        assert (await call(url, "tasks/pushNotificationConfig/list", {"id": task_id}))["result"] == [config]
        new = message("echo a", taskId=task_id) | {
            "configuration": {"taskPushNotificationConfig": {"url": HOOK}}
        }
        await fetch(url, request(rpc("SendMessage", new)))
        await eventually(
            lambda: "'completed'" in str(inbox.bodies) and "STATE_COMPLETED" in str(inbox.bodies)
        )
        last = [body for body in inbox.bodies if "kind" in body][-1]
        assert (last["kind"], last["artifacts"][0]["parts"]) == ("task", [{"kind": "text", "text": "a"}])
        key = {"id": task_id, "pushNotificationConfigId": "a"}
        assert (await call(url, "tasks/pushNotificationConfig/delete", key))["result"] is None


@pytest.mark.parametrize(
    ("method", "params"),
    [
        ("message/send", []),
        ("message/send", {"message": 5}),
        ("message/send", old_message("a", 5, None)),
        ("message/send", old_message("a", role=[])),
        ("message/send", old_message("a", {"kind": "file", "file": "a"})),
        ("message/send", old_message("a") | {"configuration": {"blocking": "no"}}),
        ("message/send", old_message("a") | {"configuration": {"pushNotificationConfig": 1}}),
        ("tasks/get", {}),
        ("tasks/pushNotificationConfig/set", {"taskId": "a"}),
        ("tasks/pushNotificationConfig/list", {"id": {}}),
    ],
)
async def test_misshapen_params(method, params):
    async with served() as (_, url):
        assert (await call(url, method, params))["error"]["code"] == -32602


async def test_one_card_for_both_generations():
    async with served(WITH_EXTENDED_CARD, serve_options={"authenticator": TOKENS}) as (_, url):
        both, new = (await get(url, CARD, OLD)).json, (await get(url, CARD)).json
        assert (await get(url, "/.well-known/agent.json", OLD)).json == both
    assert (both["url"], both["preferredTransport"], both["protocolVersion"]) == (
        "http://127.0.0.1/",
        "JSONRPC",
        "0.3.0",
    )
    assert both["supportsAuthenticatedExtendedCard"] and both["security"] == [{"bearer": []}, {"apiKey": []}]
    assert both["securitySchemes"]["apiKey"].items() >= {"type": "apiKey", "in": "header"}.items()
    card = codec.convert(new, AgentCard)
    assert "url" not in new and codec.convert(both, AgentCard) == card
    del both["supportedInterfaces"], both["securityRequirements"], both["capabilities"]["extendedAgentCard"]
    del both["securitySchemes"]["apiKey"]["apiKeySecurityScheme"]
    old = card_up(both)
    assert old.supported_interfaces == card.supported_interfaces[-1:]
    for field in ("capabilities", "security_schemes", "security_requirements", "skills"):
        assert getattr(old, field) == getattr(card, field)
    with pytest.raises(InvalidParams):
        card_up({"name": "Neither"})


async def test_it_can_be_turned_off():
    async with served(serve_options={"protocol_0_3": False}) as (_, url):
        assert (await call(url, "message/send", old_message("quit")))["error"]["code"] == -32009
        card = (await get(url, CARD, OLD)).json
    assert "url" not in card and {each["protocolVersion"] for each in card["supportedInterfaces"]} == {"1.0"}


async def test_no_extended_card_has_the_code_of_0_3():
    asking = request(rpc("agent/getAuthenticatedExtendedCard", {}), headers={"A2A-Version": None})
    async with served() as (_, url):
        assert (await fetch(url, asking)).json["error"]["code"] == -32007
