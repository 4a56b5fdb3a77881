"""`python -m bench.webhooks`: plot what dead webhooks do to the healthy ones of the same task."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # so that it also runs by its path
    from bench.harness.environment import run_inside

    run_inside("bench.harness.dead_webhooks")
