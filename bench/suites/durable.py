"""The SQLite store and push notifications, against a2a-sdk."""

from bench import workloads
from bench.servers import OURS, PYTHON_SDK
from bench.targets import Target

TARGETS = [
    Target(workloads.DURABLE_SEND, OURS, PYTHON_SDK, 25),
    Target(workloads.DURABLE_TOKENS, OURS, PYTHON_SDK, 15),
    *(Target(workload, OURS, PYTHON_SDK, 3) for workload in workloads.PUSH),
]
