"""The in-memory runtime over JSON-RPC, against both official SDKs."""

from bench.harness.servers import JS_SDK, OURS, PYTHON_SDK
from bench.harness.targets import Target
from bench.workloads import core as workloads

TARGETS = [
    *(
        Target(workload, OURS, peer, bound)
        for workload, times_python, times_js in [
            (workloads.SEND, 8, 1.4),
            (workloads.GET, 2, 1.8),
            (workloads.BURST, 40, 150),
            (workloads.TOKENS, 3, 2.5),
            (workloads.FANOUT, 100, 12),
            (workloads.FANOUT_PACED, 6, 1.5),
            (workloads.PARKED, 14, 4),
            (workloads.IDLE, 8, 4),
        ]
        for peer, bound in [(PYTHON_SDK, times_python), (JS_SDK, times_js)]
    ),
    Target(workloads.FANOUT_PACED, OURS, JS_SDK, 1, figure="p99_ms"),
    Target(workloads.SCALING, OURS, None, 12),
]
