"""`python -m bench.steps`: durable steps beside DBOS and LangGraph, and the memory of sleeping turns."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # so that it also runs by its path
    from bench.harness.environment import BENCH, run_inside

    run_inside("bench.engines.compare", BENCH / "engines" / "requirements.txt")
