"""`python -m bench`: measure the workloads and hold the results against their targets."""

from bench.harness.environment import run_inside

run_inside("bench.harness.cli")
