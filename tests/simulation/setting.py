"""What a seed decides before its run starts. Times are short, because idle seconds cost polls."""

from dataclasses import dataclass

from a2a_actors import HandlerLimits

BUSY_FOR = 3  # seconds in which callers and faults start
LONGEST_STALL = 3

_USUAL = HandlerLimits(
    turn_timeout=3,
    context_wait_timeout=60,
    executor_drain_timeout=0.5,
    shutdown_grace=0.3,
    subscribe_reattach_interval=0.5,
    subscribe_max_idle=2,
    subscribe_replay_catchup=0.6,
    heartbeat_interval=2,
    push_delivery_timeout=0.5,
    push_delivery_budget=1.5,
    store_timeout=0.6,
    lease_duration=2,
)
_TIGHT = {
    "max_running_turns": (1, 2, 3),
    "max_waiting_turns_per_context": (1, 2),
    "max_cancellation_tokens": (1, 2),
    "max_context_locks": (1,),
    "max_token_age": (0.05, 0.5),
    "context_wait_timeout": (0.5,),
    "turn_timeout": (0.4,),
    "shutdown_grace": (0,),
    "subscribe_replay_limit": (1, 3),
    "subscribe_replay_catchup": (0,),
    "max_push_configs_per_task": (1,),
    "max_total_push_configs": (2,),
    "max_push_connections": (1,),
    "push_delivery_budget": (0.2,),
}


@dataclass(frozen=True)
class Setting:
    limits: HandlerLimits
    replicas: int
    is_shared: bool
    has_hints: bool
    is_serial: bool
    latency: float
    requests: int
    outages: int
    stops: int  # crashes and shutdowns
    stalls: int  # of the loop, as when a behaviour blocks it
    clock_jumps: int
    hooks_fail: bool
    is_noisy: bool

    @property
    def is_calm(self):
        return not (self.outages or self.stops or self.stalls)


def choose_setting(random):
    is_shared = random.random() < 0.75
    tightness = random.choice((0, 0.15, 0.5))
    tight = {name: random.choice(values) for name, values in _TIGHT.items() if random.random() < tightness}
    if is_noisy := random.random() < 0.1:
        tight["max_running_turns"] = 16  # the least of which a caller cannot take all
    return Setting(
        limits=_USUAL.replace(**tight),
        replicas=random.choice((1, 2, 2, 3)) if is_shared else 1,
        is_shared=is_shared,
        has_hints=random.random() < 0.5,
        is_serial=random.random() < 0.9,
        latency=random.choice((0.002, 0.02, 0.06)),
        requests=random.randint(4, 24),
        outages=random.choice((0, 0, 1, 2, 4)),
        stops=random.choice((0, 0, 1, 2)) if is_shared else 0,
        stalls=random.choice((0, 0, 0, 1, 3)),
        clock_jumps=random.choice((0, 0, 2)),
        hooks_fail=random.random() < 0.5,
        is_noisy=is_noisy,
    )
