"""Our client against our server, on each binding: tokens, tenants, TLS and signed cards."""

import ssl

import pytest
import trustme
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec import structs

import a2a_actors as a2a
from a2a_actors.client import AgentConfig, ConnectionFailed, connect
from a2a_actors.client.transports.registry import TRANSPORTS
from a2a_actors.protocol.codec import encode
from tests.client.mocks import mock_agent, text_of
from tests.support import agent_of, served

TOKENS = a2a.Tokens({"alice": "a-token", "bob": "b-token"}, tenants={"acme": {"carol": "c-token"}})
HIDDEN = a2a.AgentSkill(id="hidden", name="Hidden", description="For some", tags=("hidden",))

each_binding = pytest.mark.parametrize("binding", TRANSPORTS)


async def whoami(turn):
    return f"{turn.tenant}/{turn.caller}"


def calling(url, token, binding, **options):
    return connect(AgentConfig("a", url, binding=binding).with_bearer_token(token), **options)


def key_pair():
    key, pem = Ed25519PrivateKey.generate(), serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    public = key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo)
    return a2a.CardSigner(private, key_id="k"), {"k": public}


@each_binding
async def test_bearer_tokens(binding):
    async with served(whoami, serve_options={"authenticator": TOKENS}) as (_, url):
        async with calling(url, "a-token", binding) as alice, calling(url, "b-token", binding) as bob:
            task = await alice.send("x")
            assert (task.text, await text_of(bob.stream("x"))) == ("/alice", "/bob")
            with pytest.raises(a2a.TaskNotFound):
                await bob.get(task.id)
        for opening in calling(url, "wrong", binding), connect(url, binding=binding):
            async with opening as stranger:
                with pytest.raises(a2a.Unauthenticated) as raised:
                    await stranger.send("x")
            assert "token" in raised.value.remote_message


@each_binding
async def test_tenants(binding):
    async with served(whoami, serve_options={"authenticator": TOKENS}) as (_, url):
        async with calling(url, "c-token", binding) as carol:
            assert (await carol.send("x")).text == "acme/carol"
        if binding != "jsonrpc-0.3":
            async with calling(url, "c-token", binding, tenant="other") as carol:
                with pytest.raises(a2a.PermissionDenied):
                    await carol.send("x")
    async with served(whoami) as (runtime, url), connect(url, binding=binding, tenant="a b/c") as remote:
        if binding == "jsonrpc-0.3":
            with pytest.raises(a2a.InvalidParams, match="no tenants"):
                await remote.send("x")
            return
        task = await remote.send("x")
        assert (await remote.get(task.id)).text == "a b/c/"
        with pytest.raises(a2a.TaskNotFound):
            await runtime.get(task.id)


@each_binding
async def test_a_rate_limit(binding):
    async with served(serve_options={"rate_limit": 0.001, "rate_burst": 2}) as (_, url):
        config = AgentConfig("a", url, binding=binding, limits=a2a.ClientLimits(max_retries=0))
        async with connect(config) as remote:
            with pytest.raises(a2a.RateLimited) as raised:
                for _ in range(3):
                    await remote.send("echo x")
    assert raised.value.retry_after > 500


@each_binding
async def test_tls_and_client_certificates(binding):
    authority = trustme.CA()
    server = a2a.PemContext(ssl.PROTOCOL_TLS_SERVER)
    known, unknown = a2a.PemContext(ssl.PROTOCOL_TLS_CLIENT), a2a.PemContext(ssl.PROTOCOL_TLS_CLIENT)
    server.verify_mode = ssl.CERT_REQUIRED
    for context in server, known, unknown:
        authority.configure_trust(context)
    authority.issue_cert("127.0.0.1").configure_cert(server)
    authority.issue_cert("alice.test").configure_cert(known)
    options = {"tls": server, "authenticator": a2a.ClientCertificates()}
    async with served(whoami, serve_options=options) as (_, url):
        async with connect(url, binding=binding, ssl_context=known) as remote:
            assert await text_of(remote.stream("x" * 200_000)) == "/alice.test"
        for context, words in (None, "certificate is not trusted"), (unknown, "client certificate"):
            async with connect(url, card=remote.card, binding=binding, ssl_context=context) as refused:
                with pytest.raises(ConnectionFailed, match=words):
                    await refused.get("t")


@each_binding
async def test_the_extended_card_and_its_signature(binding):
    signer, keys = key_pair()
    options = {"authenticator": TOKENS, "card_signer": signer}
    async with served(agent_of(whoami, extended_skills=[HIDDEN]), serve_options=options) as (_, url):
        async with calling(url, "a-token", binding, card_keys=keys) as remote:
            assert HIDDEN in (await remote.extended_card()).skills
            assert HIDDEN not in (await remote.refresh_card()).skills
        other_signer, other_keys = key_pair()
        resigned = other_signer.sign(remote.card)
        async with calling(url, "a-token", binding, card=resigned, card_keys=other_keys) as remote:
            with pytest.raises(a2a.InvalidSignature):
                await remote.extended_card()


async def test_an_unsigned_or_altered_card_is_refused():
    signer, keys = key_pair()
    async with served() as (_, url), connect(url) as remote:
        unsigned = remote.card
    showing = signed = signer.sign(unsigned)
    async with mock_agent(serve_card=lambda request: request.reply(encode(showing))) as (url, _):
        async with connect(url, card_keys=keys) as remote:
            showing = structs.replace(signed, name="Another")
            with pytest.raises(a2a.InvalidSignature):
                await remote.refresh_card()
            assert remote.card == signed
        for each, trusted in (showing, keys), (unsigned, keys), (signed, key_pair()[1]), (signed, {}):
            showing = each
            for given in None, each:
                with pytest.raises(a2a.InvalidSignature):
                    async with connect(url, card=given, card_keys=trusted):
                        pass
