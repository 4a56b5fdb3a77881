import httpx2
import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from a2a_actors import ConfigError, Identity, TaskPushNotificationConfig, Tokens, serve
from a2a_actors.actors.inspection import actor_tree
from a2a_actors.protocol.codec import encode
from a2a_actors.protocol.ids import Scope
from a2a_actors.server.console.inspector import Inspector
from a2a_actors.server.security.origins import OriginPolicy
from a2a_actors.testing import WebhookRecorder
from tests.server.console.desk import agent as desk
from tests.support import running, served

KEY = "key-0123456789-0123456789"
WITH_KEY = {"X-Console-Key": KEY}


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
        assert (await http.get(f"{url}/inspect/api/actors")).status_code == 401
        assert "Probe" not in (await http.get(f"{url}/inspect")).text
        headers = {"Authorization": "Bearer ann-token", "Origin": "http://localhost:1"}
        reply = await http.get(f"{url}/inspect/api/actors", headers=headers)
    assert own.id in reply.text and "1 task of other callers" in reply.text
    assert other.id not in reply.text and other.context_id not in reply.text
    assert "access-control-allow-origin" not in reply.headers


@pytest.mark.parametrize("path", ["/inspect", "/inspect/api/actors", "/inspect/api/tasks"])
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
        Inspector(options, OriginPolicy("0.0.0.0", options), None, {})


@pytest.mark.parametrize("key", [KEY, None])
async def test_a_caller_behind_a_proxy_that_adds_no_header_gets_no_traceback_and_no_retry(key):
    options = {"inspect": True, "inspect_key": key}
    async with served(desk, serve_options=options) as (runtime, url), httpx2.AsyncClient() as http:
        failed = await runtime.send(f"steps proxied {key}")
        for headers in ({}, {"X-Console-Key": ""}, {"X-Console-Key": KEY[:-1]}, {"X-Console-Key": b"\xe9"}):
            for method, name, status in (
                ("GET", "tasks", 200),
                ("GET", "events", 200),
                ("GET", "report", 403),
                ("POST", "retry", 403),
                ("POST", "cancel", 403),
            ):
                reply = await http.request(
                    method, f"{url}/inspect/api/{name}?task={failed.id}", headers=headers
                )
                assert (reply.status_code, "secret-cause" in reply.text) == (status, False)
        reply = await http.get(f"{url}/inspect/api/report?task={failed.id}", headers=WITH_KEY)
        assert ("secret-cause" in reply.text) == (key is not None)


async def test_even_the_key_shows_no_task_of_another_caller_or_tenant():
    options = {"inspect": True, "inspect_key": KEY, "authenticator": Tokens({"ann": "ann-token"})}
    headers = {"Authorization": "Bearer ann-token", **WITH_KEY}
    async with served(serve_options=options) as (runtime, url), httpx2.AsyncClient(headers=headers) as http:
        own, bobs = [await runtime.acting_as(name).send("ask") for name in ("ann", "bob")]
        tenants = await runtime.acting_as("ann", tenant="acme").send("ask")
        assert [row["id"] for row in (await http.get(f"{url}/inspect/api/tasks")).json()["tasks"]] == [own.id]
        assert (await http.get(f"{url}/inspect/api/tasks?caller=bob")).json()["tasks"] == []
        for method, name in (("GET", "events"), ("GET", "report"), ("POST", "retry"), ("POST", "cancel")):
            for query, status in ((bobs.id, 404), (tenants.id, 404), (f"{tenants.id}&tenant=acme", 403)):
                reply = await http.request(method, f"{url}/inspect/api/{name}?task={query}")
                assert reply.status_code == status
        del http.headers["Authorization"]
        assert (await http.get(f"{url}/inspect/api/report?task={own.id}")).status_code == 401


async def test_strangers_get_no_list():
    class Anyone:
        security_schemes = {}

        async def authenticate(self, credentials):
            return Identity("")

    options = {"inspect": True, "inspect_key": KEY, "authenticator": Anyone()}
    async with served(serve_options=options) as (_, url), httpx2.AsyncClient(headers=WITH_KEY) as http:
        assert (await http.get(f"{url}/inspect/api/tasks")).status_code == 403


async def test_bad_requests_are_refused_by_name():
    options = {"inspect": True, "inspect_key": KEY}
    async with served(serve_options=options) as (_, url), httpx2.AsyncClient(headers=WITH_KEY) as http:
        for path, status, cause in (
            ("tasks?state=lost", 400, "state must be"),
            ("tasks?within=-1", 400, "within must be"),
            ("tasks?page=x", 400, "pageToken"),
            ("tasks?agent=/none", 400, "prefix"),
            ("events?task=%00", 400, "NUL"),
            ("events?task=%ff", 404, "TASK_NOT_FOUND"),
            ("retry?task=1", 405, "POST"),
        ):
            reply = await http.get(f"{url}/inspect/api/{path}")
            assert (reply.status_code, cause in reply.text) == (status, True), path


async def test_a_key_that_could_be_guessed_is_refused():
    async with running() as runtime:
        with pytest.raises(ConfigError, match="20 or more"):
            await serve(runtime, port=0, inspect=True, inspect_key="")
