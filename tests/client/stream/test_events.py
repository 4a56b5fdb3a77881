"""The pure parts: parsing server-sent events, and adding events and snapshots up."""

import tracemalloc
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from a2a_actors import Artifact, Part, Task, TaskState, TaskStatus
from a2a_actors.client.stream.fold import TaskBuilder
from a2a_actors.client.transports.sse import EventParser

STREAM = (
    "\ufeffdata: 0\n\n: comment\r\n\r\nid: 7\r\ndata: a\r\ndata:  b\u2028\r\n\r\n"
    "event: ping\ndata: x\n\nretry: 1\rdata:c\r\rdata: unfinished\n"
).encode()


def working(*parts):
    artifacts = (Artifact(artifact_id="a", parts=parts),) if parts else ()
    return Task(id="t", status=TaskStatus(state=TaskState.WORKING), artifacts=artifacts)


def test_events_are_the_same_wherever_the_bytes_are_cut():
    for first in range(len(STREAM)):
        for second in range(first, len(STREAM)):
            parser = EventParser(100)
            pieces = STREAM[:first], STREAM[first:second], STREAM[second:]
            events = [event for piece in pieces for event in parser.feed(piece)]
            assert events == [(None, b"0"), ("7", "a\n b\u2028".encode()), (None, b"c")]


@given(st.text("ab|", min_size=1, max_size=12), st.data())
def test_a_snapshot_gives_what_was_missed_however_it_is_cut(content, data):
    def cut(text):
        """| stands for a data part."""
        marks = {0, len(text), *data.draw(st.sets(st.integers(0, len(text))))}
        marks |= {at + side for at, each in enumerate(text) if each == "|" for side in (0, 1)}
        pieces = [text[start:end] for start, end in pairwise(sorted(marks))]
        return [Part(data=1) if piece == "|" else Part(text=piece) for piece in pieces]

    def spelled(parts):
        return "".join("|" if part.is_data else part.text for part in parts)

    seen = data.draw(st.integers(0, len(content)))
    builder = TaskBuilder(working(*cut(content[:seen])), 10**6)
    missed = builder.catch_up(working(*cut(content)))
    assert "".join(spelled(event.artifact_update.artifact.parts) for event in missed) == content[seen:]
    assert spelled(builder.task().parts) == content


def test_a_chunk_does_not_copy_the_answer():
    builder, chunk = TaskBuilder(working(), 10**9), Artifact(artifact_id="a", parts=(Part(text="x" * 100),))
    for _ in range(100_000):
        builder.add_chunk(chunk, append=True)
    tracemalloc.start()
    builder.add_chunk(chunk, append=True)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10_000
    assert builder.task().parts == (Part(text="x" * 100 * 100_001),)
