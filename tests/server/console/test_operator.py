from contextlib import asynccontextmanager

import httpx2
import trio

from a2a_actors import open_admin
from a2a_actors.server.console.operator import OperatorConsole
from a2a_actors.server.console.views import VIEWS
from a2a_actors.server.listener import serve_console
from tests.support import running

KEY = "key-0123456789-0123456789"
WITH_KEY = {"X-Console-Key": KEY}


@asynccontextmanager
async def console(store):
    """As (a client of the console, a task of ann's)."""
    async with running(store=store) as runtime:
        task = await runtime.acting_as("ann").send("ask")
    async with open_admin(store) as admin, trio.open_nursery() as nursery:
        url = await nursery.start(serve_console, OperatorConsole(admin, "Probe", KEY), 0)
        async with httpx2.AsyncClient(base_url=url) as http:
            yield http, task
        nursery.cancel_scope.cancel()


async def test_every_view_is_closed_to_other_users_other_pages_rebound_names_and_proxies(tmp_path):
    methods = {"site": "GET", **{name: view.method for name, view in VIEWS.items()}}
    async with console(f"sqlite:///{tmp_path}/agent.db") as (http, task):
        for headers in (
            {},
            {"X-Console-Key": KEY.upper()},
            {**WITH_KEY, "Origin": "http://127.0.0.1:1"},
            {**WITH_KEY, "Host": "rebound.example"},
            {**WITH_KEY, "X-Forwarded-For": "192.0.2.1"},
        ):
            for name, method in methods.items():
                reply = await http.request(method, f"/inspect/api/{name}?task={task.id}", headers=headers)
                assert reply.status_code == 403, (name, headers)
        [row] = (await http.get("/inspect/api/tasks", headers=WITH_KEY)).json()["tasks"]
    assert (row["caller"], row["waitsFor"]) == ("ann", "answer")


async def test_its_port_serves_no_binding(tmp_path):
    async with console(f"sqlite:///{tmp_path}/agent.db") as (http, _):
        for path in ("/", "/tasks", "/message:send", "/files", "/ws", "/.well-known/agent-card.json"):
            for method in ("GET", "POST"):
                assert "Only the console is here" in (await http.request(method, path)).text


async def test_it_reads_and_cancels_on_postgres(postgres_url):
    async with console(postgres_url) as (http, task):
        http.headers.update(WITH_KEY)
        for name in ("tasks", "events", "report", "cancel"):
            reply = await http.request(VIEWS[name].method, f"/inspect/api/{name}?task={task.id}&caller=ann")
            assert reply.is_success and task.id in reply.text, name
        refused = await http.post(f"/inspect/api/retry?task={task.id}")
    assert "is canceled" in refused.text
