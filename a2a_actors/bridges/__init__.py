"""Fits the runtime and the client to code that is not on trio. Importing this loads no optional library."""

from ..behaviour.blocking import BlockingArtifactWriter, BlockingTurn
from ..crossing import ThreadCancelled
from .handles import AsyncioHandle, AsyncioRuntime, BlockingHandle, BlockingRuntime
from .opening import open_asyncio_runtime, open_blocking_runtime
from .sdk import agent_from_executor

__all__ = [
    "AsyncioHandle",
    "AsyncioRuntime",
    "BlockingArtifactWriter",
    "BlockingHandle",
    "BlockingRuntime",
    "BlockingTurn",
    "ThreadCancelled",
    "agent_from_executor",
    "open_asyncio_runtime",
    "open_blocking_runtime",
]
