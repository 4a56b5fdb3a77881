"""The ASGI mount and gRPC, each against a2a-sdk on the same server library."""

import sys

from bench import workloads
from bench.dialects import Client
from bench.servers import OURS, PYTHON_SDK, free_port
from bench.targets import Target


def _grpc(port: int) -> Client:
    from bench.grpc_dialect import Grpc  # slow to import

    return Grpc(port)


MOUNTED = OURS.variant("ours-asgi", program=(sys.executable, "-m", "bench.mounted"), agent=None)
OURS_GRPC = OURS.variant("ours-grpc", "--grpc-port", "0", client=_grpc)
SDK_GRPC = PYTHON_SDK.variant("python-sdk-grpc", "--grpc-port", str(free_port()), client=_grpc)

TARGETS = [Target(workloads.SEND, MOUNTED, PYTHON_SDK, 3), Target(workloads.SEND, OURS_GRPC, SDK_GRPC, 3)]
