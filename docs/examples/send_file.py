"""Sends a file and saves what comes back: python send_file.py URL FILE TARGET"""

import sys
from pathlib import Path

from a2a_actors import connect_blocking

url, file, target = sys.argv[1:]
with connect_blocking(url) as agent:
    task = agent.send(Path(file))
    agent.download(task.files[0], target)
