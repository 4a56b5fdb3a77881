"""`python -m bench`: measure the workloads and hold the results against their targets."""

from bench.environment import run_inside

run_inside("bench.cli")
