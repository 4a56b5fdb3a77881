"""The SQLite store and push notifications, against a2a-sdk."""

from bench.harness.servers import OURS, PYTHON_SDK
from bench.harness.targets import HOLD, Target
from bench.workloads import core as workloads

TARGETS = [
    Target(workloads.DURABLE_SEND, OURS, PYTHON_SDK, 40),
    Target(workloads.DURABLE_TOKENS, OURS, PYTHON_SDK, HOLD * 22),
    *(Target(workload, OURS, PYTHON_SDK, 3) for workload in workloads.PUSH),
]
