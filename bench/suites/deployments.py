"""An install with no extras, TLS, and two workers."""

from functools import partial

from bench.clients.jsonrpc import JsonRpc
from bench.harness.environment import BENCH, CHECKOUT
from bench.harness.servers import OURS, PYTHON_SDK
from bench.harness.targets import HOLD, Target
from bench.workloads import core as workloads

NO_EXTRAS = OURS.variant(
    "ours-no-extras", env={"PYTHONPATH": f"{BENCH / 'agents/without_extras'}:{CHECKOUT}"}
)
TLS = OURS.variant("ours-tls", tls=True, client=partial(JsonRpc, tls=True))
WORKERS = OURS.variant("ours-2-workers", "--workers", "2")

TARGETS = [
    Target(workloads.SEND, NO_EXTRAS, PYTHON_SDK, HOLD * 6.5),
    Target(workloads.GET, NO_EXTRAS, PYTHON_SDK, HOLD * 1.7),
    *(Target(workload, TLS, OURS, 0.67) for workload in (workloads.SEND, workloads.TOKENS)),
    Target(workloads.DURABLE_SEND, WORKERS, OURS, 0.67),
]
