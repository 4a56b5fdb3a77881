"""An asyncio behaviour, which crosses between threads, against a2a-sdk."""

from bench import workloads
from bench.servers import OURS, PYTHON_SDK
from bench.targets import Target

ON_ASYNCIO = OURS.variant("ours-asyncio", agent="bench/probe_asyncio.py:agent")

TARGETS = [
    Target(workloads.SEND, ON_ASYNCIO, PYTHON_SDK, 4),
    Target(workloads.TOKENS, ON_ASYNCIO, PYTHON_SDK, 1.5),
]
