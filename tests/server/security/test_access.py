"""Authentication, isolation and rate limits, on every binding."""

import pytest

from a2a_actors import (
    Ask,
    ConfigError,
    Credentials,
    Identity,
    PermissionDenied,
    RateLimited,
    Tokens,
    Unauthenticated,
)
from a2a_actors.server.security.access import RateLimit
from tests.server.drivers import Refused
from tests.server.helpers import (
    CARD,
    HOOK,
    TOKENS,
    WITH_EXTENDED_CARD,
    Inbox,
    Scripted,
    bearer,
    refused,
    send,
    state,
    text,
    whoami,
)
from tests.server.raw import dial, echo, fetch, get, message, request
from tests.support import served

GUARDED = {"authenticator": TOKENS}


@pytest.mark.parametrize(
    ("headers", "who"),
    [
        (bearer("a-token"), "/alice"),
        ({"authorization": "bearer   b-token"}, "/bob"),
        ({"X-API-Key": "acme-token"}, "acme/alice"),
    ],
)
async def test_a_token_names_the_caller(connect, headers, who):
    async with served(whoami, serve_options=GUARDED) as (_, url), connect(url, headers) as client:
        assert text(await send(client, "x")) == who


@pytest.mark.parametrize(
    "headers", [{}, bearer("wrong-secret"), bearer("é"), {"Authorization": "Basic a-token"}]
)
async def test_a_refusal_is_401_with_a_challenge(connect, headers):
    if connect.binding == "grpc" and not str(headers).isascii():
        headers = {"Authorization-bin": "Bearer é".encode()}
    async with served(serve_options=GUARDED) as (runtime, url):
        with refused("UNAUTHENTICATED") as caught:
            async with connect(url, headers) as client:
                await send(client, "quit")
        assert caught.value.status == 401 or caught.value.code == "UNAUTHENTICATED"
        assert caught.value.headers["www-authenticate"] == 'Bearer realm="a2a"'
        assert "wrong-secret" not in str(caught.value)
        assert runtime.statistics().counters == {"errors.unauthenticated": 1}


async def test_the_card_is_open_and_declares_the_schemes():
    async with served(serve_options=GUARDED) as (_, url):
        card = (await get(url, CARD)).json
    assert card["securitySchemes"] == {
        "bearer": {"httpAuthSecurityScheme": {"scheme": "Bearer"}},
        "apiKey": {"apiKeySecurityScheme": {"location": "header", "name": "X-API-Key"}},
    }
    assert card["securityRequirements"] == [{"schemes": {"bearer": {}}}, {"schemes": {"apiKey": {}}}]


@pytest.mark.parametrize("path", ["/", "/message:send"])
@pytest.mark.parametrize("expect", [None, "100-continue"])
async def test_no_body_is_awaited_from_a_caller_who_is_refused(path, expect):
    async with served(serve_options=GUARDED) as (_, url):
        for headers, status in (({}, 401), (bearer("a-token") | {"Host": "evil.test"}, 403)):
            head = request(path=path, headers=headers | {"Content-Length": 10_000_000, "Expect": expect})
            assert (await fetch(url, head)).status == status


async def test_each_request_on_a_connection_is_its_own_callers():
    async with served(whoami, serve_options=GUARDED) as (_, url), dial(url) as client:
        for token, who in (("a-token", "/alice"), ("a-token", "/alice"), ("b-token", "/bob")):
            assert (await client.ask(request(echo("x"), headers=bearer(token)))).text == who
        assert (await client.ask(request(echo("x"), headers=bearer("c-token")))).status == 401


@pytest.mark.parametrize(("valid_for", "status"), [(0, 401), (1e-9, 401), (1000, 200)])
async def test_credentials_are_checked_again_once_they_are_due(valid_for, status):
    authenticator = Scripted(Identity("a", valid_for=valid_for))
    async with served(serve_options={"authenticator": authenticator}) as (_, url), dial(url) as client:
        assert (await client.ask(request(echo("x")))).status == 200
        authenticator.verdict = Unauthenticated("Revoked.")
        assert (await client.ask(request(echo("x")))).status == status


async def test_a_request_in_two_pieces_is_checked_and_counted_once():
    authenticator = Scripted(Identity("a"))
    options = {"authenticator": authenticator, "rate_limit": 0.001}
    async with served(serve_options=options) as (_, url), dial(url) as client:
        await client.send(request(headers={"Content-Length": len(echo("x")), "Expect": "100-continue"}))
        assert (await client.head()).status == 100
        await client.send(echo("x"))
        assert ((await client.reply()).text, authenticator.asked) == ("x", 1)


@pytest.mark.parametrize(
    ("verdict", "error"),
    [
        (PermissionDenied("No."), "PERMISSION_DENIED"),
        (KeyError("secret"), "INTERNAL_ERROR"),
        ("not an identity", "INTERNAL_ERROR"),
        (None, "UNAVAILABLE.*read_timeout"),
    ],
)
async def test_a_failing_authenticator_lets_nobody_in(connect, verdict, error):
    options = {"serve_options": {"authenticator": Scripted(verdict)}}
    async with served(limits={"read_timeout": 0.3 if verdict is None else 30}, **options) as (_, url):
        with refused(error) as caught:
            async with connect(url) as client:
                await send(client, "quit")
        assert "secret" not in str(caught.value)


async def remember(turn):
    turn.memory.setdefault("said", []).append(turn.text)
    return Ask(f"{turn.memory} {await turn.conversation()}")


async def outcome(client, method, params, task_id):
    try:
        if method in ("SubscribeToTask", "SendStreamingMessage"):
            async with client.stream(method, params) as events:
                return await events.next()
        return await client.call(method, params)
    except Refused as error:
        return error.code, str(error).replace(task_id, "ID")


def attempts(task_id):
    config = {"taskId": task_id, "id": "hook"}
    return [
        ("GetTask", {"id": task_id}),
        ("SubscribeToTask", {"id": task_id}),
        ("CancelTask", {"id": task_id}),
        ("SendMessage", message("x", taskId=task_id)),
        ("SendMessage", message("x", taskId=task_id, contextId="wrong")),
        ("SendStreamingMessage", message("x", taskId=task_id)),
        ("CreateTaskPushNotificationConfig", config | {"url": "https://other.invalid/"}),
        ("GetTaskPushNotificationConfig", config),
        ("ListTaskPushNotificationConfigs", {"taskId": task_id}),
        ("DeleteTaskPushNotificationConfig", config),
    ]


OTHERS = {
    "caller": ("b-token", {}),
    "held-tenant": ("acme-token", {}),
    "named-tenant": ("a-token", {"tenant": "t"}),
}


@pytest.mark.parametrize("is_live", [True, False])
@pytest.mark.parametrize("other", OTHERS)
async def test_another_caller_or_tenant_learns_nothing(connect, other, is_live):
    binding, (token, tenant) = connect.binding, OTHERS[other]
    if binding == "0.3" and tenant:
        pytest.skip("0.3 cannot name a tenant")
    key = {"Idempotency-Key": "shared"}
    options = {"authenticator": Tokens(tenants={"*": {"alice": "a-token"}})} if tenant else GUARDED
    async with (
        served(remember, serve_options=options, push_sender=Inbox()) as (_, url),
        connect(url, bearer("a-token")) as owner,
        connect(url, bearer(token)) as intruder,
    ):
        task = (await owner.call("SendMessage", message("private", contextId="talk"), key))["task"]
        config = {"taskId": task["id"], "id": "hook", "url": HOOK}
        await owner.call("CreateTaskPushNotificationConfig", config)
        if not is_live:
            task = await owner.call("CancelTask", {"id": task["id"]})
        unknown = task["id"][:-1] + "x"
        for (method, params), (_, blind) in zip(attempts(task["id"]), attempts(unknown), strict=True):
            found = await outcome(intruder, method, params | tenant, task["id"])
            assert found == await outcome(intruder, method, blind | tenant, unknown)
            assert found[1].startswith("TASK_NOT_FOUND")
        if binding != "0.3":
            for query in ({}, {"contextId": "talk"}):
                page = await intruder.call("ListTasks", query | tenant)
                assert (page["tasks"], page["totalSize"]) == ([], 0)
        own = message("hello", contextId="talk", referenceTaskIds=[task["id"]]) | tenant
        theirs = (await intruder.call("SendMessage", own, key))["task"]
        assert (
            theirs["id"] != task["id"] and "hello" in str(theirs["status"]) and "private" not in str(theirs)
        )
        assert await owner.call("GetTask", {"id": task["id"]}) == task
        assert (
            await owner.call("GetTaskPushNotificationConfig", {"taskId": task["id"], "id": "hook"}) == config
        )
        assert "private" in str((await send(owner, "again", contextId="talk"))["status"])


async def test_a_caller_of_one_tenant_cannot_name_another(connect_1_0):
    async with (
        served(whoami, serve_options=GUARDED) as (_, url),
        connect_1_0(url, bearer("acme-token")) as client,
    ):
        assert text(await client.call("SendMessage", message("x") | {"tenant": "acme"})) == "acme/alice"
        with refused("PERMISSION_DENIED"):
            await client.call("ListTasks", {"tenant": "other"})


async def test_a_caller_of_no_tenant_cannot_pass_for_its_namesake_in_one(connect_1_0):
    async with served(serve_options=GUARDED) as (_, url), connect_1_0(url, bearer("a-token")) as client:
        with refused("PERMISSION_DENIED"):
            await client.call("ListTasks", {"tenant": "acme"})


@pytest.mark.parametrize(
    "options",
    [
        {"public": True},
        {"public_url": "https://agent.test"},
        {"trusted_proxies": ["127.0.0.1"]},
        {"authenticator": Scripted(Identity(""))},
    ],
)
async def test_strangers_get_no_list_and_no_extended_card(connect_1_0, options):
    async with served(WITH_EXTENDED_CARD, serve_options=options) as (_, url), connect_1_0(url) as client:
        task = await send(client, "quit")
        assert state(await client.call("GetTask", {"id": task["id"]})) == "COMPLETED"
        for method in ("ListTasks", "GetExtendedAgentCard"):
            with refused("PERMISSION_DENIED"):
                await client.call(method, {})


async def test_the_rate_limit_is_for_each_caller(connect):
    options = GUARDED | {"rate_limit": 0.01, "rate_burst": 3}
    async with served(serve_options=options) as (_, url):
        async with connect(url, bearer("a-token")) as client:
            with refused("RATE_LIMITED.*rate_limit=0.01") as caught:
                for _ in range(4):
                    await send(client, "quit")
        if caught.value.status is not None:
            assert caught.value.status == 429 and 80 <= int(caught.value.headers["retry-after"]) <= 100
        async with connect(url, bearer("b-token")) as client:
            assert state(await send(client, "quit")) == "COMPLETED"


async def test_anonymous_callers_are_limited_by_address():
    options = {"rate_limit": 0.01, "trusted_proxies": ["127.0.0.1"]}
    addresses = ["192.0.2.1", "192.0.2.2", "192.0.2.9, 192.0.2.1", "2001:db8::1", "2001:db8::2"]
    async with served(serve_options=options) as (_, url):
        replies = [
            await fetch(url, request(echo("x"), headers={"X-Forwarded-For": each})) for each in addresses
        ]
    assert [reply.status for reply in replies] == [200, 200, 429, 200, 429]


async def test_a_short_token_cannot_be_found_by_trying():
    tokens = Tokens({"short": "secret", "long": "a-token-that-is-long-enough"})
    options = {"authenticator": tokens, "trusted_proxies": ["127.0.0.1"]}
    async with served(serve_options=options) as (_, url), dial(url) as client:

        async def status(token, address="192.0.2.1"):
            headers = bearer(token) | {"X-Forwarded-For": address}
            return (await client.ask(request(method="GET", path="/tasks", headers=headers))).status

        assert [await status(f"wrong{number}") for number in range(100)] == [401] * 100
        assert await status("wrong") == await status("secret") == 429
        assert await status("a-token-that-is-long-enough") == await status("secret", "192.0.2.2") == 200


def test_the_rate_refills_and_quiet_callers_are_forgotten():
    limit = RateLimit(10, None)
    for now, allowed in ((1e6, 10), (1e6 + 0.35, 3), (2e6, 10)):
        for _ in range(allowed):
            limit.spend("a", now)
        with pytest.raises(RateLimited) as caught:
            limit.spend("a", now)
        assert 0 < float(caught.value.metadata["retryAfter"]) <= 0.1
    for caller in range(20_000):
        limit.spend(caller, 3e6 + caller)
    assert len(limit._paid_off_at) < 2000


@pytest.mark.parametrize("callers", [{}, {"a": ""}, {"a": "x y"}, {"a": 5}, {"": "x"}, {"a": "x", "b": "x"}])
def test_bad_tokens_are_refused_at_the_start(callers):
    with pytest.raises(ConfigError):
        Tokens(callers)


def test_credentials_do_not_print():
    assert "secret" not in repr(Credentials({"authorization": "Bearer secret"}))
