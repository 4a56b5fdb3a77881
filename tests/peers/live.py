"""The probe agent on each official SDK, as a process of its own.

A peer that is not installed skips its tests, or fails them if A2A_REQUIRE_PEERS is set.
"""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from importlib.util import find_spec

import pytest

from tests.support import ROOT


def _command(peer):
    if peer == "python-sdk":
        is_there = all(
            map(find_spec, ("a2a", "grpc", "httptools", "httpx2", "sqlalchemy", "uvicorn", "uvloop"))
        )
        command, remedy = (
            [sys.executable, "-m", "bench.peers.python_sdk"],
            "pip install -r bench/requirements.txt",
        )
    elif peer == "python-sdk-0.3":
        return [python_of_sdk_0_3(), "tests/peers/sdk_0_3_server.py"]
    else:
        is_there = shutil.which("node") and (ROOT / "bench/peers/node_modules/@a2a-js/sdk").is_dir()
        command, remedy = ["node", "bench/peers/js_sdk.mjs"], "npm install --prefix bench/peers"
    _require(is_there, peer, remedy)
    return command


def python_of_sdk_0_3():
    python = os.environ.get("A2A_SDK_0_3_PYTHON")
    venv = "a virtualenv with this package, 'a2a-sdk[http-server]<0.4' and uvicorn"
    _require(python, "python-sdk-0.3", f"A2A_SDK_0_3_PYTHON, the python of {venv}")
    return python


def _require(is_there, peer, remedy):
    if not is_there:
        (pytest.fail if os.environ.get("A2A_REQUIRE_PEERS") else pytest.skip)(f"{peer} needs: {remedy}")


def live_peer(peer, *flags):
    return live_server([*_command(peer), *flags])


@contextmanager
def live_server(command):
    """Runs a command that takes `--port`, and yields its URL."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    with subprocess.Popen([*command, "--port", str(address[1])], cwd=ROOT) as process:
        try:
            deadline = time.monotonic() + 60
            while not _is_listening(address):
                assert process.poll() is None and time.monotonic() < deadline, f"{command} did not start"
                time.sleep(0.05)
            yield f"http://127.0.0.1:{address[1]}"
        finally:
            process.kill()


def _is_listening(address):
    with socket.socket() as probe:
        return probe.connect_ex(address) == 0
