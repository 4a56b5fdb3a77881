import httpx2
import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from a2a_actors import ConfigError, TaskPushNotificationConfig, Tokens, serve
from a2a_actors.actors.inspection import actor_tree
from a2a_actors.protocol.codec import encode
from a2a_actors.protocol.ids import Scope
from a2a_actors.server.console.inspector import inspector_pages
from a2a_actors.server.security.origins import OriginPolicy
from a2a_actors.testing import WebhookRecorder
from tests.support import running, served


def nodes(node, kind):
    return [node] * (node.kind == kind) + [found for child in node.children for found in nodes(child, kind)]


async def test_the_tree_shows_every_kind_with_its_depth_and_deadline(autojump_clock):
    async with running(push_sender=WebhookRecorder(*[400] * 9)) as runtime:
        await runtime.send("ask")
        push = TaskPushNotificationConfig(id="hook", url="https://hooks.example/secret")
        first = await runtime.send("sleep 9000", context_id="c", wait=False, push=push)
        second = await runtime.send("echo hi", context_id="c", wait=False)
        async with runtime.subscribe(first.id):
            await trio.sleep(0.5)
            tree = await actor_tree(runtime.service.system, Scope())
    assert {task.name: task.deadline for task in nodes(tree, "task")} == {
        first.id: ("turn_timeout", 3599.5),
        second.id: ("context_wait_timeout", runtime.limits.context_wait_timeout - 0.5),
    }
    assert [each.detail for each in nodes(tree, "context")] == ["awaited", "held"]
    assert [(each.name, each.deadline) for each in nodes(tree, "push")] == [("hook", ("retry", 0.5))]
    assert len(nodes(tree, "subscriber")) == 1
    assert [(each.detail, each.deadline[0]) for each in nodes(tree, "more")] == [
        ("1 idle task", "max_token_age")
    ]
    assert b"secret" not in encode(tree)


async def test_the_tree_stays_small_with_ten_thousand_actors(autojump_clock):
    async with running(limits={"shutdown_grace": 0}) as runtime:
        for number in range(5000):
            await runtime.send("sleep 1000", context_id=str(number), wait=False)
        await wait_all_tasks_blocked()
        assert sum(runtime.statistics().actors.values()) == 10_000
        tree = await actor_tree(runtime.service.system, Scope())
    assert len(encode(tree)) < 20_000
    assert [each.detail for each in nodes(tree, "more")] == ["4,950 more busy tasks"]


async def test_the_tree_needs_credentials_and_names_only_the_callers_tasks():
    options = {"inspect": True, "authenticator": Tokens({"ann": "ann-token"}), "cors_origins": ["*"]}
    async with served(serve_options=options) as (runtime, url), httpx2.AsyncClient() as http:
        own, other = [
            await runtime.acting_as(name).send("sleep 60000", wait=False) for name in ("ann", "bob")
        ]
        assert (await http.get(f"{url}/inspect/actors")).status_code == 401
        assert "Probe" not in (await http.get(f"{url}/inspect")).text
        headers = {"Authorization": "Bearer ann-token", "Origin": "http://localhost:1"}
        reply = await http.get(f"{url}/inspect/actors", headers=headers)
    assert own.id in reply.text and "1 task of other callers" in reply.text
    assert other.id not in reply.text and other.context_id not in reply.text
    assert "access-control-allow-origin" not in reply.headers


@pytest.mark.parametrize("path", ["/inspect", "/inspect/actors"])
async def test_it_is_for_this_machine_and_only_when_asked_for(path):
    async with served(serve_options={"inspect": True}) as (_, url), httpx2.AsyncClient() as http:
        assert "default-src 'none'" in (await http.get(url + path)).headers["content-security-policy"]
        for header in (
            {"Host": "rebound.example"},
            {"Origin": "https://a.example"},
            {"X-Forwarded-For": "::1"},
        ):
            assert (await http.get(url + path, headers=header)).status_code == 403
        async with served() as (_, plain):
            assert (await http.get(plain + path)).status_code == 404


@pytest.mark.parametrize(
    "options",
    [
        {"public": True},
        {"public_url": "https://agent.example"},
        {"public_url": "http://localhost:9"},
        {"allowed_hosts": ["agent.example"]},
        {"trusted_proxies": ["127.0.0.1"]},
    ],
)
async def test_it_is_refused_on_a_server_that_others_reach(options):
    async with running() as runtime:
        with pytest.raises(ConfigError, match="this machine only"):
            await serve(runtime, port=0, inspect=True, **options)


def test_it_is_refused_beyond_loopback_even_with_authentication():
    options = {"inspect": True, "authenticator": Tokens({"ann": "ann-token"})}
    with pytest.raises(ConfigError, match="this machine only"):
        inspector_pages(options, OriginPolicy("0.0.0.0", options), None, [])
