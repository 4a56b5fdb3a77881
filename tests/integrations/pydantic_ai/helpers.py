"""A scripted model, which notes what it is sent."""

import inspect
import json

import pydantic_ai
from pydantic_ai.messages import ModelResponse
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from a2a_actors import agent_from_pydantic_ai
from tests.support import running


def call(tool, call_id=None, **arguments):
    return DeltaToolCall(tool, json.dumps(arguments), tool_call_id=call_id)


class Script(FunctionModel):
    """Each run gets the responses in order. Each is a list of texts, calls, errors and functions to await."""

    def __init__(self, *responses):
        super().__init__(self._respond, stream_function=self._stream)
        self.responses, self.requests, self.instructions = responses, [], []

    def _next(self, messages, info):
        self.requests.append(list(messages))
        self.instructions.append(info.instructions)
        this_run = [each for each in messages if each.run_id == messages[-1].run_id]
        return self.responses[sum(isinstance(each, ModelResponse) for each in this_run)]

    def _respond(self, messages, info):
        return ModelResponse(
            [
                pydantic_ai.TextPart(each)
                if isinstance(each, str)
                else pydantic_ai.ToolCallPart(each.name, each.json_args)
                for each in self._next(messages, info)
            ]
        )

    async def _stream(self, messages, info):
        for at, each in enumerate(self._next(messages, info)):
            if isinstance(each, Exception):
                raise each
            if inspect.iscoroutinefunction(each):
                await each()
            else:
                yield each if isinstance(each, str) else {at: each}

    @property
    def last_heard(self):
        return [part.content for part in self.requests[-1][-1].parts]


def serving(agent, *, store=None, limits=None, **options):
    return running(
        agent_from_pydantic_ai(agent, **options), limits=limits, **({"store": store} if store else {})
    )


def approved_tool(ledger):
    """A question takes the turn out of memory, so whatever came before this tool's call is replayed."""

    def pay(amount: int = 1) -> str:
        ledger.append(f"pay {amount}")
        return "paid"

    return pydantic_ai.Tool(pay, requires_approval=True)
