import runpy
import subprocess
import sys

import pytest

from a2a_actors.testing import converse
from tests.support import ROOT

EXAMPLES = ROOT / "docs" / "examples"


@pytest.mark.parametrize(
    ("example", "messages", "answer"),
    [
        ("shout", ["hello"], "HELLO"),
        ("countdown", ["3"], "3 2 1 "),
        ("countdown", ["three"], "Send a number."),
        ("trips", ["Rome", "Monday", "Oslo", "Friday"], "Booked: Rome on Monday, Oslo on Friday"),
    ],
)
def test_agents(example, messages, answer):
    agent = runpy.run_path(EXAMPLES / f"{example}.py")["agent"]
    assert converse(agent, *messages)[-1].text == answer


@pytest.mark.parametrize("example", ["embedded", "outside_job", "calling"])
def test_importing_a_program_does_not_run_it(example, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    assert "main" in runpy.run_path(EXAMPLES / f"{example}.py")
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("arguments", "output"),
    [
        (["embedded.py"], "completed 3 2 1 \n2 1 "),
        (["outside_job.py"], "Scene 4 is at renders/4.mp4\n"),
        (["webhook.py"], "statusUpdate\nThe task is completed.\n"),
        (["-m", "pytest", "-q", "-c", "/dev/null", "-p", "no:cacheprovider", "test_my_agent.py"], "3 passed"),
    ],
)
def test_programs(arguments, output):
    result = subprocess.run(
        [sys.executable, *arguments], cwd=EXAMPLES, capture_output=True, text=True, timeout=120
    )
    assert output in result.stdout, result.stderr
