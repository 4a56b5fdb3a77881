"""What the tests of several bindings say and read."""

import json

import pytest
import trio

from a2a_actors import AgentSkill, Tokens
from bench.probe import probe
from tests.server.drivers import Refused
from tests.server.raw import message
from tests.support import agent_of, eventually

CARD = "/.well-known/agent-card.json"
HOOK = "https://hook.invalid/a"
TOKENS = Tokens({"alice": "a-token", "bob": "b-token"}, tenants={"acme": {"alice": "acme-token"}})
HIDDEN = AgentSkill(id="hidden", name="Hidden", description="For some", tags=("hidden",))
WITH_EXTENDED_CARD = agent_of(probe, extended_skills=[HIDDEN])


async def whoami(turn):
    return f"{turn.tenant}/{turn.caller}"


class Scripted:
    """An authenticator whose `verdict` is an identity, an exception, or None for no answer at all."""

    security_schemes = {}

    def __init__(self, verdict):
        self.verdict, self.asked = verdict, 0

    async def authenticate(self, credentials):
        self.asked += 1
        if self.verdict is None:
            await trio.sleep_forever()
        if isinstance(self.verdict, Exception):
            raise self.verdict
        return self.verdict


class Inbox:
    """A push sender that calls nobody."""

    def __init__(self):
        self.bodies = []

    async def send(self, request):
        self.bodies.append(json.loads(request.body))
        return 200


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def refused(pattern):
    return pytest.raises(Refused, match=pattern)


async def send(client, text, **fields):
    return (await client.call("SendMessage", message(text, **fields)))["task"]


async def start(client, text, **fields):
    params = message(text, **fields) | {"configuration": {"returnImmediately": True}}
    return (await client.call("SendMessage", params))["task"]


def state(item):
    """Of a task or an event, in short."""
    holder = item.get("statusUpdate") or item.get("task") or item
    return holder["status"]["state"].removeprefix("TASK_STATE_")


def text(*items):
    """Of tasks and events, run together."""
    artifacts = []
    for item in items:
        update = item.get("artifactUpdate")
        artifacts += [update["artifact"]] if update else item.get("task", item).get("artifacts", [])
    return "".join(part["text"] for artifact in artifacts for part in artifact["parts"])


def chunk_numbers(answer):
    return [int(piece.partition("@")[0]) for piece in answer.split("#")[1:]]


def load_of(runtime):
    """The counts of the site that serves a runtime."""
    return runtime.service.system.servers[-1]


async def left_nothing(runtime):
    def is_clean():
        left = runtime.statistics()
        return not (left.connections or left.actors["subscriber"] or load_of(runtime).requests_in_flight)

    await eventually(is_clean)
