"""The MCP server: one tool for each agent, with the name, schema and text of `AgentTool`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.metadata import version
from itertools import count
from typing import Any, TextIO, final

import anyio
import msgspec
import trio
from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from ...client.config import TOOL_PREFIX
from ...client.tool import AgentTool, tool_schema
from ...client.transports.limits import ClientLimits
from ...net.errors import ConnectionFailed
from ...protocol.types import Task, TaskState
from ...runtime.handle import AgentHandle
from .content import result_of
from .link import AgentLink
from .watched import WatchedAgent

# How long a listing waits for a card. A silent agent must not make the host give up on the others.
_CARD_TIMEOUT = 5
# The official clients fail a call that asks more often than this, and the task's id would be lost with it.
_MOST_QUESTIONS = 10
_NOT_ANSWERED = "The user was shown this question and did not answer it. Do not answer in their place."
_MAX_OUTPUT_BYTES = ClientLimits().max_output_bytes


class _Question(msgspec.Struct, frozen=True):
    """What is remembered while the user is asked. Since MCP 2026-07-28 the host keeps it for us."""

    task_id: str
    number: int


async def serve_tools(links: Sequence[AgentLink], stdin: TextIO, stdout: TextIO, max_wait: float) -> None:
    """Serve one host until it closes `stdin`."""
    tools = _Tools(links, max_wait)
    server = Server(
        "a2a-actors", version=version("a2a-actors"), on_list_tools=tools.list, on_call_tool=tools.call
    )
    async with stdio_server(_CancellableFile(stdin), anyio.wrap_file(stdout)) as (incoming, outgoing):
        await server.run(incoming, outgoing, server.create_initialization_options())


@final
class _CancellableFile(anyio.AsyncFile[str]):
    """A read of anyio's cannot be cancelled, so a signal would wait for the host's next line."""

    async def readline(self) -> str:
        return await trio.to_thread.run_sync(self.wrapped.readline, abandon_on_cancel=True)


@final
class _Tools:
    def __init__(self, links: Sequence[AgentLink], max_wait: float) -> None:
        self._links = {TOOL_PREFIX + link.name: link for link in links}
        self._max_wait = max_wait

    async def list(self, _context: ServerRequestContext, _params: object) -> types.ListToolsResult:
        async def try_to_open(link: AgentLink) -> None:
            with suppress(ConnectionFailed):
                await link.open()

        with trio.move_on_after(_CARD_TIMEOUT):
            async with trio.open_nursery() as nursery:
                for link in self._links.values():
                    nursery.start_soon(try_to_open, link)
        tools = [
            types.Tool(name=name, description=_description(link), input_schema=tool_schema())
            for name, link in self._links.items()
        ]
        return types.ListToolsResult(tools=tools)

    async def call(
        self, context: ServerRequestContext, params: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        if (link := self._links.get(params.name)) is None:
            raise MCPError(
                types.INVALID_PARAMS, f"There is no such tool. Choose from {', '.join(self._links)}."
            )
        try:
            call = _Call(context, link.name, await link.open(), self._max_wait)
        except ConnectionFailed as error:
            return types.CallToolResult(content=[types.TextContent(text=str(error))], is_error=True)
        try:
            return await call.run(params)
        except BaseException:  # A cancellation may come in a group.
            # Unlike the plain tool, this also cancels a task that it only waits for or asks about. A long
            # task spans many calls, and a user who stops any of them means the task.
            await call.agent._cancel_quietly(call.agent.task_ref.task_id)
            raise


def _description(link: AgentLink) -> str:
    if link.agent is None:
        return f"Calls the agent {link.name}. It could not be reached just now; a call tries again."
    return AgentTool(link.agent, link.name, _MAX_OUTPUT_BYTES).description


@final
class _Call:
    """One request of the host, through any questions that the user answers on the way."""

    def __init__(self, context: ServerRequestContext, name: str, agent: AgentHandle, max_wait: float) -> None:
        self.agent = WatchedAgent(agent, max_wait, self._report)
        self._tool = AgentTool(self.agent, name, _MAX_OUTPUT_BYTES)
        self._context = context
        self._steps = count(1)

    async def run(
        self, params: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        if params.request_state is None:
            return await self._send(params.arguments or {}, asked=0)
        # The host repeats the first arguments beside the answer. Sending those would run the message twice.
        try:
            question = msgspec.json.decode(params.request_state, type=_Question)
        except msgspec.DecodeError:
            raise MCPError(types.INVALID_PARAMS, "requestState is not one that this server gave.") from None
        return await self._answer(question, (params.input_responses or {}).get("answer"))

    async def _send(
        self, arguments: Mapping[str, Any], asked: int
    ) -> types.CallToolResult | types.InputRequiredResult:
        text = await self._tool.call(arguments)
        task = self.agent.task
        # A request for authorization is never put in a form, because MCP forbids asking for secrets there.
        if task and task.state is TaskState.INPUT_REQUIRED and asked < _MOST_QUESTIONS and self._has_forms:
            question, form = _Question(task.id, asked + 1), self._form(task)
            if self._context.protocol_version in MODERN_PROTOCOL_VERSIONS:
                return types.InputRequiredResult(
                    input_requests={"answer": types.ElicitRequest(params=form)},
                    request_state=msgspec.json.encode(question).decode(),
                )
            with suppress(MCPError):  # The host could not ask, so the model gets the question.
                reply = await self._context.session.elicit_form(
                    form.message, form.requested_schema, self._context.request_id
                )
                return await self._answer(question, reply)
        return result_of(text, task)

    async def _answer(
        self, question: _Question, reply: object
    ) -> types.CallToolResult | types.InputRequiredResult:
        match reply:
            case types.ElicitResult(action="accept", content={"answer": str(answer)}) if answer:
                return await self._send({"task_id": question.task_id, "message": answer}, question.number)
        result = result_of(await self._tool.call({"task_id": question.task_id}), self.agent.task)
        result.content.append(types.TextContent(text=_NOT_ANSWERED))
        return result

    @property
    def _has_forms(self) -> bool:
        wanted = types.ElicitationCapability(form=types.FormElicitationCapability())
        return self._context.session.check_client_capability(types.ClientCapabilities(elicitation=wanted))

    def _form(self, task: Task) -> types.ElicitRequestFormParams:
        return types.ElicitRequestFormParams(
            message=f"{self._tool.name} asks: {task.text or 'How should it go on?'}",
            requested_schema={
                "type": "object",
                "properties": {"answer": {"type": "string", "title": "Answer", "minLength": 1}},
                "required": ["answer"],
            },
        )

    async def _report(self, note: str) -> None:
        await self._context.session.report_progress(next(self._steps), message=note)
