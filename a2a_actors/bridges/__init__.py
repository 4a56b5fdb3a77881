"""Fits the runtime and the client to code that is not on trio. Importing this loads no optional library."""

from ..behaviour.blocking import BlockingArtifactWriter, BlockingTurn
from ..crossing import ThreadCancelled
from .asgi import AsgiApp
from .handles import (
    AsyncioHandle,
    AsyncioRemote,
    AsyncioRuntime,
    BlockingHandle,
    BlockingRemote,
    BlockingRuntime,
)
from .opening import connect_asyncio, connect_blocking, open_asyncio_runtime, open_blocking_runtime
from .sdk import agent_from_executor

__all__ = [
    "AsgiApp",
    "AsyncioHandle",
    "AsyncioRemote",
    "AsyncioRuntime",
    "BlockingArtifactWriter",
    "BlockingHandle",
    "BlockingRemote",
    "BlockingRuntime",
    "BlockingTurn",
    "ThreadCancelled",
    "agent_from_executor",
    "connect_asyncio",
    "connect_blocking",
    "open_asyncio_runtime",
    "open_blocking_runtime",
]
