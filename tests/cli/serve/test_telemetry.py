import subprocess
import sys

import pytest

from tests.support import PROBE


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--trace", "OTEL_EXPORTER_OTLP_ENDPOINT"), ("--inspect --workers 2", "Leave out --workers")],
)
def test_what_cannot_work_is_refused_with_its_cause(tmp_path, monkeypatch, flags, cause):
    for name in ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"):
        monkeypatch.delenv(name, raising=False)
    command = [sys.executable, "-m", "a2a_actors", "serve", PROBE, "--port", "0", *flags.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert done.stderr.startswith("Error: ") and cause in done.stderr
