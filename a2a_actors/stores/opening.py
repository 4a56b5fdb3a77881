"""Opens the store that a URL names."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ..limits import HandlerLimits
from ..protocol.errors import ConfigError
from .contract import Store
from .memory import MemoryStore


@asynccontextmanager
async def open_store(url: str, limits: HandlerLimits) -> AsyncIterator[Store]:
    if url != "memory":
        raise ConfigError("store must be 'memory' or a Store object.")
    yield MemoryStore(limits)
