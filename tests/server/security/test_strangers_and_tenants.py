"""A caller gets only the tenants that it is granted, and strangers cannot meet by choosing the same id."""

import uuid

import pytest

from a2a_actors import ClientCertificates, ConfigError, Credentials, Identity, Tokens
from tests.server.helpers import Scripted, bearer, refused, send, text, whoami
from tests.server.raw import message
from tests.support import served

PUBLIC = {"public": True}
GRANTS = Tokens(
    {"plain": "plain-token", "both": "both-token"},
    tenants={
        "a": {"one": "one-token", "two": "two-token", "both": "both-token"},
        "b": {"two": "two-token"},
        "*": {"gateway": "gateway-token"},
    },
)


async def named(client, tenant):
    return text(await client.call("SendMessage", message("x") | ({"tenant": tenant} if tenant else {})))


async def test_strangers_cannot_use_ids_that_others_may_choose(connect):
    async with served(whoami, serve_options=PUBLIC) as (runtime, url), connect(url) as client:
        for guessable in ("default", "1", str(uuid.UUID(int=1)), "550E8400-e29b-41d4-a716-446655440000"):
            with refused("INVALID_PARAMS.*contextId.*random UUID"):
                await send(client, "x", contextId=guessable)
            with refused("INVALID_PARAMS.*Idempotency-Key.*random UUID"):
                await client.call("SendMessage", message("x"), {"Idempotency-Key": guessable})
        assert not (await runtime.list()).tasks
        ours = (await send(client, "x"))["contextId"]
        for fine in (ours, str(uuid.uuid4()).upper(), uuid.uuid4().hex, f"chat-{uuid.uuid4()}"):
            sent = await client.call("SendMessage", message("x", contextId=fine), {"Idempotency-Key": fine})
            assert sent["task"]["contextId"] == fine


async def test_a_stranger_can_answer_a_task_whose_context_has_a_plain_name(connect):
    async with served(serve_options=PUBLIC) as (runtime, url), connect(url) as client:
        parked = await runtime.send("ask", context_id="plain")
        assert (await send(client, "yes", taskId=parked.id, contextId="plain"))["id"] == parked.id


@pytest.mark.parametrize(
    "options",
    [PUBLIC, {"authenticator": Tokens({"alice": "a-token"})}, {"authenticator": Scripted(Identity("alice"))}],
)
async def test_a_tenant_that_nothing_grants_is_refused(connect_1_0, options):
    async with (
        served(whoami, serve_options=options) as (_, url),
        connect_1_0(url, bearer("a-token")) as client,
    ):
        with refused("PERMISSION_DENIED"):
            await named(client, "acme")
    async with (
        served(whoami, serve_options=options | {"any_tenant": True}) as (_, url),
        connect_1_0(url, bearer("a-token")) as client,
    ):
        assert (await named(client, "acme")).startswith("acme/")


async def test_one_several_or_any_tenant(connect_1_0):
    # What each caller gets when it names no tenant, a, b and c. A dash is a refusal.
    expected = {
        "plain": ["", "-", "-", "-"],
        "one": ["a", "a", "-", "-"],
        "two": ["-", "a", "b", "-"],
        "both": ["", "a", "-", "-"],
        "gateway": ["", "a", "b", "c"],
    }
    async with served(whoami, serve_options={"authenticator": GRANTS, "any_tenant": True}) as (_, url):
        for caller, outcomes in expected.items():
            async with connect_1_0(url, bearer(f"{caller}-token")) as client:
                for tenant, outcome in zip(["", *"abc"], outcomes, strict=True):
                    if outcome == "-":
                        with refused("PERMISSION_DENIED"):
                            await named(client, tenant)
                    else:
                        assert await named(client, tenant) == f"{outcome}/{caller}"


async def test_certificates_are_granted_tenants_by_name():
    authenticator = ClientCertificates(tenants={"a": ["one", "two"], "b": ["two"], "*": ["gateway"]})
    for name, granted in {"one": ("a",), "two": ("a", "b"), "gateway": None, "other": ("",)}.items():
        shown = Credentials({}, certificate={"subject": ((("commonName", name),),)})
        assert (await authenticator.authenticate(shown)).granted_tenants == granted


def test_a_string_is_no_list_of_names():
    with pytest.raises(ConfigError, match="list"):
        ClientCertificates(tenants={"a": "one"})
    with pytest.raises(TypeError, match="tuple"):
        Identity("alice", tenants="acme")
