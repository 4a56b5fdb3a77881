"""Holds a History against the promises on durability and replicas. No rule depends on speed."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise
from math import inf

from tests.chaos.history import (
    CANCELED,
    COMPLETED,
    FAILED,
    FINISHED,
    PARKED,
    SETTLED,
    SUBMITTED,
    labels_of,
    state_of,
    status_of,
    task_id_of,
)


@dataclass
class StoredTurn:
    task_id: str
    context_id: str
    label: str
    accepted_by: int  # the event's number
    previous: str  # the label of the task's turn before
    ending: dict | None = None  # the status
    given: str = ""  # the memory and state, as the artifact's name
    text: str = ""

    @property
    def state(self):
        return self.ending and self.ending["state"]

    @property
    def chunks(self):
        """(index, time) of each."""
        return [tuple(map(int, chunk.split(":"))) for chunk in self.text.split()]


def turns_of(history):
    turns = []
    for task_id, record in history.records.items():
        labels, previous = iter(labels_of(record.task)), "-"
        for number, event in enumerate(record.log, 1):
            if state_of(event) == SUBMITTED:
                turns.append(StoredTurn(task_id, record.task["contextId"], next(labels), number, previous))
                previous = turns[-1].label
            elif state_of(event) in SETTLED:
                turns[-1].ending = turns[-1].ending or status_of(event)
            elif "artifactUpdate" in event:
                artifact = event["artifactUpdate"]["artifact"]
                turns[-1].given = artifact.get("name", turns[-1].given)
                turns[-1].text += _text(artifact)
    return turns


def violations(history):
    """A line for each broken promise, which begins with the promise's name."""
    turns = turns_of(history)
    return [
        *(f"surprise: {surprise}" for surprise in history.surprises),
        *_one_terminal_state(history),
        *_one_order_of_events(history),
        *_streams_have_no_gaps(history),
        *_webhooks_have_no_gaps(history),
        *(f"final state by webhook: {name} never got it" for name in webhooks_behind(history)),
        *_messages_are_kept_once(history, turns),
        *_turns_run_once(history, turns),
        *_contexts_run_in_order(history, turns),
    ]


def _text(artifact):
    return "".join(part["text"] for part in artifact["parts"])


def _view(task):
    return task["status"], {artifact["artifactId"]: _text(artifact) for artifact in task.get("artifacts", ())}


def _views(log):
    """The task as it stood after each event, worked out apart from the product's own fold."""
    status, texts, views = None, {}, []
    for event in log:
        status = status_of(event) or status
        if artifact := event.get("artifactUpdate", {}).get("artifact"):
            texts = {**texts, artifact["artifactId"]: texts.get(artifact["artifactId"], "") + _text(artifact)}
        views.append((status, texts))
    return views


def _one_terminal_state(history):
    for task_id, record in history.records.items():
        ends = [number for number, event in enumerate(record.log, 1) if state_of(event) in FINISHED]
        if ends != [len(record.log)] or _views(record.log)[-1] != _view(record.task):
            yield f"one terminal state: {task_id} is {record.task['status']} after {record.log[-1]}"


def _one_order_of_events(history):
    """Whatever anyone saw is in the log, under the same number."""
    views = {task_id: _views(record.log) for task_id, record in history.records.items()}
    for seen in (*(stream.events for stream in history.streams), *history.deliveries.values()):
        for number, event in seen:
            task_id = task_id_of(event)
            if number > len(views.get(task_id, ())):
                yield f"no lost event: number {number} was {event}"
            elif "task" in event:
                if _view(event["task"]) != views[task_id][number - 1]:
                    yield f"one order of events: the snapshot at {number} was {event}"
            elif event != history.records[task_id].log[number - 1]:
                yield f"one order of events: number {number} was {event}"
    for task in history.snapshots:
        if _view(task) not in views.get(task["id"], ()):
            yield f"no lost event: a caller saw {task}"


def _streams_have_no_gaps(history):
    for stream in filter(lambda stream: stream.events, history.streams):
        numbers, first = [number for number, _ in stream.events], stream.events[0][1]
        start = stream.resumed_at or numbers[0]
        if "task" not in first or numbers != [*range(start, start + len(numbers))]:
            yield f"no gap: a stream of {task_id_of(first)} after {stream.resumed_at} had {numbers}"


def _webhooks_have_no_gaps(history):
    for name, deliveries in history.deliveries.items():
        reached = deliveries[0][0]
        for number, event in deliveries:
            if number > reached + 1 and "task" not in event:
                yield f"no gap: webhook {name} got {number} after {reached}"
            reached = max(reached, number)


def webhooks_behind(history):
    task_of = {label: id for id, record in history.records.items() for label in labels_of(record.task)}
    for name, task_id in history.watched.items():
        record = history.records.get(task_id or task_of.get(name))
        if record and len(record.log) not in (number for number, _ in history.deliveries.get(name, ())):
            yield name


def _messages_are_kept_once(history, turns):
    holders = defaultdict(list)
    for turn in turns:
        holders[turn.label].append(turn.task_id)
    for send in history.sends:
        tasks = holders[send.label]
        if len({*tasks, *send.task_ids}) > 1 or len(tasks) > 1:
            yield f"one run per key: {send} is in {tasks}"
        elif send.task_ids and not tasks:
            yield f"no lost event: {send} is in no task"
        elif tasks and set(send.attempts) == {"refused"}:
            yield f"a refusal changes nothing: {send} is in {tasks}"


def _turns_run_once(history, turns):
    runs, sends = Counter(history.runs), {send.label: send for send in history.sends}
    yield from (
        f"no turn runs twice: {label} ran {times} times" for label, times in runs.items() if times > 1
    )
    yield from (f"no turn runs unstored: {label}" for label in runs.keys() - {turn.label for turn in turns})
    for turn in turns:
        indexes = [index for index, _ in turn.chunks]
        wanted = sends[turn.label].chunks if turn.state in (COMPLETED, PARKED) else len(indexes)
        if indexes != [*range(wanted)]:
            yield f"each chunk once: {turn}"
        if turn.state != CANCELED and (turn.task_id, turn.accepted_by) not in history.marked_as_started:
            yield f"an accepted turn is run: {turn}"
        if turn.state == FAILED and "runtime stopped" not in turn.ending["message"]["parts"][0]["text"]:
            yield f"only a lost runtime fails a turn: {turn}"


def _contexts_run_in_order(history, turns):
    sends, contexts = {send.label: send for send in history.sends}, defaultdict(list)
    for turn in sorted(filter(lambda turn: turn.text, turns), key=lambda turn: turn.chunks[0][1]):
        contexts[turn.context_id].append(turn)
    for in_order in contexts.values():
        for earlier, later in pairwise(in_order):
            if earlier.chunks[-1][1] > later.chunks[0][1]:
                yield f"no overlap in a context: {earlier} and {later}"
        saved, last_sent_at = 0, -inf
        for turn in in_order:
            if turn.given != f"{saved} {turn.previous}":
                yield f"memory and state carry over: {turn} came after {saved} saved turns"
            if sends[turn.label].accepted_at < last_sent_at:
                yield f"arrival order: {turn} was overtaken"
            saved += turn.state in (COMPLETED, PARKED)
            last_sent_at = max(last_sent_at, sends[turn.label].sent_at)
