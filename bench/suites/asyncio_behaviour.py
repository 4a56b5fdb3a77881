"""An asyncio behaviour, which crosses between threads, against a2a-sdk."""

from bench.harness.servers import OURS, PYTHON_SDK
from bench.harness.targets import Target
from bench.workloads import core as workloads

ON_ASYNCIO = OURS.variant("ours-asyncio", agent="bench/agents/probe_asyncio.py:agent")

TARGETS = [
    Target(workloads.SEND, ON_ASYNCIO, PYTHON_SDK, 4),
    Target(workloads.TOKENS, ON_ASYNCIO, PYTHON_SDK, 1.5),
]
