"""What each binding, and authentication, costs beside plain JSON-RPC."""

from functools import partial

from bench import workloads
from bench.bindings import JsonRpc03, Rest, WebSocket
from bench.dialects import JsonRpc
from bench.dribble import SEND_AMONG_DRIBBLERS
from bench.servers import OURS
from bench.targets import Target

REST = OURS.variant("ours-rest", client=Rest)
V03 = OURS.variant("ours-0.3", client=JsonRpc03)
WEBSOCKET = OURS.variant("ours-websocket", client=WebSocket)
BEARER = OURS.variant(
    "ours-bearer",
    "--tokens",
    "bench/tokens.toml",
    client=partial(JsonRpc, headers={"Authorization": "Bearer not-a-secret"}),
)

TARGETS = [
    *(
        Target(workload, server, OURS, 1 / most_cost)
        for workload in (workloads.SEND, workloads.TOKENS, workloads.FANOUT)
        for server, most_cost in ((REST, 1.25), (V03, 1.5))
    ),
    Target(workloads.SEND, WEBSOCKET, OURS, 1),
    Target(workloads.SEND, BEARER, OURS, 1 / 1.1),
    Target(SEND_AMONG_DRIBBLERS, OURS, None, 250, figure="p99_ms"),
]
