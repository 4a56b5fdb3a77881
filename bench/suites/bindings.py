"""What each binding, and authentication, costs beside plain JSON-RPC."""

from functools import partial

from bench.clients.bindings import JsonRpc03, Rest, WebSocket
from bench.clients.jsonrpc import JsonRpc
from bench.harness.servers import OURS
from bench.harness.targets import Target
from bench.workloads import core as workloads
from bench.workloads.dribble import SEND_AMONG_DRIBBLERS

REST = OURS.variant("ours-rest", client=Rest)
V03 = OURS.variant("ours-0.3", client=JsonRpc03)
WEBSOCKET = OURS.variant("ours-websocket", client=WebSocket)
BEARER = OURS.variant(
    "ours-bearer",
    "--tokens",
    "bench/agents/tokens.toml",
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
