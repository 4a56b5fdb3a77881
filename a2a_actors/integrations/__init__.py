"""Fits the runtime and the client to code that is not on trio. Importing this loads no optional library."""

from ..behaviour.hosts.blocking import BlockingArtifactWriter, BlockingTurn
from ..portal import ThreadCancelled
from .a2a_sdk import agent_from_executor
from .asgi import AsgiApp
from .handles import (
    AsyncioHandle,
    AsyncioRemote,
    AsyncioRuntime,
    BlockingHandle,
    BlockingRemote,
    BlockingRuntime,
    connect_asyncio,
    connect_blocking,
    open_asyncio_runtime,
    open_blocking_runtime,
)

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
