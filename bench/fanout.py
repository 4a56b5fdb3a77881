"""`python -m bench.fanout`: sweep 1 to 10,000 subscribers, embedded and over sockets, and plot the result."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # so that it also runs by its path
    from bench.harness.environment import run_inside

    run_inside("bench.harness.sweep")
