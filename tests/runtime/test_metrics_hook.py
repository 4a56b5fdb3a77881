import pytest

from tests.support import running


class Recorder:
    def __init__(self):
        self.counted, self.observed = [], []

    def count(self, name, label):
        self.counted.append(f"{name}.{label}")

    def observe(self, name, label, seconds):
        self.observed.append((name, label, seconds))


async def test_metrics_hear_what_statistics_count(autojump_clock):
    metrics = Recorder()
    async with running(metrics=metrics) as runtime:
        await runtime.send("sleep 2000")
        await runtime.send("crash")
        counters = runtime.statistics().counters
    assert counters == {name: metrics.counted.count(name) for name in metrics.counted}
    assert counters == {
        "requests.SendMessage": 2,
        "outcomes.completed": 1,
        "outcomes.failed": 1,
        "errors.behaviour": 1,
    }
    assert ("turn", "completed", pytest.approx(2)) in metrics.observed


async def test_metrics_that_raise_harm_no_task():
    async with running(metrics=type("Broken", (), {"count": None, "observe": None})()) as runtime:
        assert (await runtime.send("echo fine")).text == "fine"
