"""The bodies of uploads and downloads, which pass through a connection a piece at a time."""

from ...actors.supervisor import Supervisor
from ...protocol.errors import A2AError
from ..messages import FileResponse
from .parser import RequestParser
from .responses import CONTINUE, file_head
from .transport import Transport


async def read_some(parser: RequestParser, transport: Transport, supervisor: Supervisor) -> bytes:
    """More of a paused request's body, or nothing at its end. Raises TimeoutError if the peer stalls."""
    while (piece := parser.next_piece()) is None:
        if parser.wants_continue:
            parser.wants_continue = False
            transport.write(CONTINUE)
        with supervisor.scope("read_timeout", supervisor.limits.read_timeout) as scope:
            data = await transport.receive()
        if scope.cancelled_caught:
            raise TimeoutError
        if not data:
            raise ConnectionAbortedError
        parser.feed(data)
    return piece


async def send_file(
    response: FileResponse, transport: Transport, supervisor: Supervisor, *, closes: bool
) -> None:
    transport.write(file_head(response, closes=closes))
    await transport.flush(supervisor)
    try:
        async for block in response.blocks:
            transport.write(block)
            await transport.flush(supervisor)
    except A2AError:
        # Once the head has gone, only a cut tells the peer that the file is not whole.
        raise ConnectionAbortedError from None
