"""Our client against a2a-sdk's, both calling our server. Here a rate is per CPU-second of the client."""

import asyncio
import time
from dataclasses import replace
from functools import partial

from bench.clients.http import HOST
from bench.harness.measure import Meter, Sample, Trial, Workload
from bench.harness.servers import OURS
from bench.harness.targets import Target
from bench.workloads.client import Load, run_ours, run_python_sdk

# The same server each time. Its name says who calls it.
OUR_CLIENT = OURS.variant("our-client")
SDK_CLIENT = OURS.variant("python-sdk-client")
CROWDED_CLIENT = OURS.variant("our-client-1000")


async def _measure(load: Load, trial: Trial) -> Sample:
    run = run_python_sdk if trial.server.name == SDK_CLIENT.name else run_ours
    load = replace(load, chunks=load.chunks and trial.effort.scaled(load.chunks))
    if trial.server.name == CROWDED_CLIENT.name:
        # The delay keeps the first stream open until the last has opened.
        load = replace(load, callers=1000, delay_ms=1000)
    meter = Meter(time.process_time)
    url = f"http://{HOST}:{trial.process.port}"
    await asyncio.to_thread(run, url, Load(2, 5, min(load.chunks, 20)), Meter(time.process_time))
    for _ in meter.rounds(trial.effort):
        await asyncio.to_thread(run, url, load, meter)
    return meter.sample()


CALLS = Workload("client-send", "calls/CPU-s", partial(_measure, Load(callers=4, calls=100)))
BURST = Workload("client-burst", "events/CPU-s", partial(_measure, Load(callers=1, calls=5, chunks=2000)))
TOKENS = Workload(
    "client-tokens", "events/CPU-s", partial(_measure, Load(callers=100, chunks=100, gap_ms=20))
)
# So far apart that each event is a read of its own, with 10 streams as with 1,000.
OPEN = Workload("client-open", "events/CPU-s", partial(_measure, Load(callers=10, chunks=20, gap_ms=200)))

TARGETS = [
    Target(CALLS, OUR_CLIENT, SDK_CLIENT, 2),
    Target(BURST, OUR_CLIENT, SDK_CLIENT, 5),
    Target(TOKENS, OUR_CLIENT, SDK_CLIENT, 2.5),
    Target(OPEN, CROWDED_CLIENT, OUR_CLIENT, 0.5),
]
