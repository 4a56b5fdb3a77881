"""The ASGI mount and gRPC, each against a2a-sdk on the same server library."""

import sys

from bench.clients.jsonrpc import Client
from bench.harness.servers import OURS, PYTHON_SDK, free_port
from bench.harness.targets import Target
from bench.workloads import core as workloads


def _grpc(port: int) -> Client:
    from bench.clients.grpc import Grpc  # slow to import

    return Grpc(port)


MOUNTED = OURS.variant("ours-asgi", program=(sys.executable, "-m", "bench.agents.mounted"), agent=None)
OURS_GRPC = OURS.variant("ours-grpc", "--grpc-port", "0", client=_grpc)
SDK_GRPC = PYTHON_SDK.variant("python-sdk-grpc", "--grpc-port", str(free_port()), client=_grpc)

TARGETS = [Target(workloads.SEND, MOUNTED, PYTHON_SDK, 3), Target(workloads.SEND, OURS_GRPC, SDK_GRPC, 3)]
