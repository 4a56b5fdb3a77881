"""The in-memory runtime over JSON-RPC, against both official SDKs."""

from bench.harness.servers import JS_SDK, OURS, PYTHON_SDK
from bench.harness.targets import HOLD, Target
from bench.workloads import core as workloads

TARGETS = [
    *(
        Target(workload, OURS, peer, bound)
        for workload, times_python, times_js in [
            (workloads.SEND, 10, 2.5),
            (workloads.SEND_CONNECTING, 7, 2.5),
            (workloads.SEND_DOCUMENT, 4, 4),
            (workloads.GET, 4, 3.5),
            (workloads.BURST, HOLD * 94, HOLD * 370),
            (workloads.TOKENS, HOLD * 4.8, HOLD * 3.9),
            (workloads.FANOUT, HOLD * 480, HOLD * 52),
            (workloads.FANOUT_PACED, HOLD * 15, HOLD * 2.5),
            (workloads.PARKED, HOLD * 25, HOLD * 7),
            (workloads.IDLE, HOLD * 13, HOLD * 6.7),
        ]
        for peer, bound in [(PYTHON_SDK, times_python), (JS_SDK, times_js)]
    ),
    Target(workloads.TOKENS, OURS, JS_SDK, 0.5, figure="p99_ms"),
    Target(workloads.FANOUT_PACED, OURS, JS_SDK, 1, figure="p99_ms"),
    Target(workloads.SCALING, OURS, None, 12),
]
