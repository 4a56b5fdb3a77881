"""A few hundred seeds hold, a seed replays exactly, and the checks catch bugs that are planted for them."""

import os
import subprocess
import sys

import pytest
from msgspec import structs

from a2a_actors.actors.context import ContextActor
from a2a_actors.actors.push.dispatcher import Dispatcher
from a2a_actors.actors.subscriber import Batch, Flow, Subscriber
from a2a_actors.actors.task.actor import TaskActor
from a2a_actors.actors.task.log import BufferedLog
from a2a_actors.actors.task.machine import TaskMachine
from a2a_actors.protocol.log import TaskLog, encode_events, state_of
from tests.simulation.world import simulate
from tests.support import ROOT


@pytest.mark.parametrize("first", range(0, 300, 50))
def test_every_promise_holds(first):
    for seed in range(first, first + 50):
        assert simulate(seed).violation is None, f"python -m tests.simulation --replay {seed}"


def test_a_seed_replays_exactly_in_another_process():
    seed = max(range(10), key=lambda seed: len(simulate(seed).trace))
    command = [sys.executable, "-m", "tests.simulation", "--replay", str(seed)]
    replay = subprocess.check_output(command, cwd=ROOT, env={**os.environ, "PYTHONHASHSEED": "1"}, text=True)
    assert replay.endswith(simulate(seed).story() + "\n")


def lose_a_wake_up(patch):
    """A subscriber whose sink has drained waits for the next event, and does not fetch what it missed."""
    receive = Subscriber._receive

    def without_fetch(self, message):
        if message is Flow.DRAINED:
            self._is_full = False
        else:
            receive(self, message)

    patch(Subscriber, "_receive", without_fetch)


def publish_before_storing(patch):
    after_messages = TaskActor._after_messages

    def eagerly(self):
        log = self._machine and self._machine.log
        if log and log.pending and log.entries and self._fanout:
            events = encode_events(TaskLog(log.task_id, log.context_id, log.pending))
            for subscriber in self._fanout.subscribers:
                subscriber.tell(Batch(len(log.entries) + 1, tuple(events), state_of(log.pending)))
        after_messages(self)

    patch(TaskActor, "_after_messages", eagerly)


def leak_the_context_lock(patch):
    """A turn that ends leaves the line, and keeps the lock if it has it."""
    withdraw = ContextActor._withdraw
    patch(ContextActor, "_withdraw", lambda self, task: self._holder is not task and withdraw(self, task))


def run_an_interrupted_turn_again(patch):
    recover = TaskMachine._recover
    patch(TaskMachine, "_recover", lambda self, is_ours: recover(self, True))


def resend_a_commit_that_landed_unseen(patch):
    absorb = BufferedLog.absorb

    def keeping_all(self, stored):
        pending, change = list(self.pending), self.change
        absorb(self, stored)
        if pending and not change:
            self.pending[:] = pending

    patch(BufferedLog, "absorb", keeping_all)


def skip_the_snapshot_for_a_webhook(patch):
    """After a failed delivery it goes on with the next event."""
    notification = Dispatcher._notification

    def skipping(self, webhook):
        position = webhook.position + webhook.has_missed
        return notification(self, structs.replace(webhook, position=position, has_missed=False))

    patch(Dispatcher, "_notification", skipping)


def leak_a_finished_task(patch):
    patch(TaskActor, "_exit", lambda self: None)


@pytest.mark.parametrize(
    ("plant", "promise"),
    [
        (lose_a_wake_up, "a caller waits for ever"),
        (publish_before_storing, "shown is not what is stored"),
        (leak_the_context_lock, "an outcome has no cause"),
        (run_an_interrupted_turn_again, "a turn runs twice"),
        (resend_a_commit_that_landed_unseen, "a chunk is lost or repeated"),
        (skip_the_snapshot_for_a_webhook, "a webhook has a gap"),
        (leak_a_finished_task, "an actor is left"),
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, plant, promise):
    plant(monkeypatch.setattr)
    violations = filter(None, (simulate(seed).violation for seed in range(300)))
    assert promise in (violation[0] for violation in violations)
