"""What `--metrics` costs: at most 5%."""

from bench.harness.servers import OURS
from bench.harness.targets import Target
from bench.workloads import core as workloads

WITH_METRICS = OURS.variant("ours-metrics", "--metrics")

TARGETS = [Target(workload, WITH_METRICS, OURS, 0.95) for workload in (workloads.SEND, workloads.TOKENS)]
