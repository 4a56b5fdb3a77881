"""What `--metrics` costs: at most 5%."""

from bench import workloads
from bench.servers import OURS
from bench.targets import Target

WITH_METRICS = OURS.variant("ours-metrics", "--metrics")

TARGETS = [Target(workload, WITH_METRICS, OURS, 0.95) for workload in (workloads.SEND, workloads.TOKENS)]
