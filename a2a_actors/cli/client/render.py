"""Shows a task, whole or event by event."""

import shlex
from collections.abc import Iterable
from typing import final

from ...protocol.types import SETTLED, Artifact, Event, Part, Task, TaskState, TaskStatus
from .attachments import safe_name, save
from .command import Session


@final
class Transcript:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._terminal = session.terminal
        self._artifact_ids: set[str] = set()
        self._answer: list[str] = []

    def show_task(self, task: Task) -> None:
        for artifact in task.artifacts:
            self._show_chunk(artifact, "\n" * bool(self._answer) + artifact.text, append=False)
        self.show_status(task.status)

    def show_event(self, event: Event) -> None:
        if event.task is not None:
            self.show_task(event.task)
        elif (chunk := event.artifact_update) is not None:
            self._show_chunk(chunk.artifact, event.text, append=chunk.append)
            if chunk.last_chunk and not self._terminal.as_json:
                self._terminal.end_line()
                self._terminal.spin("Working")
        elif event.status_update is not None:
            self.show_status(event.status_update.status)
        elif event.message is not None:
            self._write(event.text)
            self._show_others(event.message.parts)

    def show_status(self, status: TaskStatus) -> None:
        state, parts = status.state, status.message.parts if status.message else ()
        if state not in SETTLED:
            if status.text and not self._terminal.as_json:
                self._terminal.progress(status.text)
            else:
                self._terminal.spin(str(state).capitalize())
        elif state is TaskState.COMPLETED and self._answer:
            # Beside an answer, the last status is a remark, and often the same words again.
            if status.text.strip() not in "".join(self._answer) and not self._terminal.as_json:
                self._terminal.note(status.text)
            self._show_others(parts)
        elif state is TaskState.COMPLETED or state.is_parked:
            if status.text != "".join(self._answer):
                self._terminal.end_line()
                self._write(status.text)
            self._answer = []
            self._terminal.end_line()
            self._show_others(parts)
        else:
            said = f": {status.text}" if status.text else "."
            self._terminal.error(
                f"The task {'failed' if state is TaskState.FAILED else f'was {state}'}{said}"
            )

    def suggest_next(self, task: Task) -> None:
        agent, task_id = shlex.quote(self._session.agent), shlex.quote(task.id)
        if task.state.is_parked:
            self._terminal.note(f"To answer: a2a-actors send {agent} --task {task_id} ANSWER")
        elif not task.state.is_finished:
            self._terminal.note(f"The task is {task.state}. To follow it: a2a-actors watch {agent} {task_id}")

    def _show_chunk(self, artifact: Artifact, text: str, *, append: bool) -> None:
        """`text` is what it adds to the answer."""
        is_replaced = (
            not append and artifact.artifact_id in self._artifact_ids and text == "\n" + artifact.text
        )
        if is_replaced and not self._terminal.as_json:
            self._terminal.note("The agent has replaced its earlier output:")
        self._artifact_ids.add(artifact.artifact_id)
        if text.startswith("\n") and text != artifact.text:
            self._terminal.end_line()  # A last chunk or a data part may have ended the line already.
            text = text[1:]
        self._write(text)
        self._show_others(artifact.parts)

    def _write(self, text: str) -> None:
        if text and not self._terminal.as_json:
            self._answer.append(text)
            self._terminal.write(text)

    def _show_others(self, parts: Iterable[Part]) -> None:
        for part in parts:
            if part.text is None and not part.is_thought:
                self._show_part(part)

    def _show_part(self, part: Part) -> None:
        terminal = self._terminal
        if part.raw is not None and self._session.folder is not None:
            terminal.note(f"Saved {save(part, self._session.folder)} ({len(part.raw):,} bytes).")
        elif terminal.as_json:
            return
        elif part.raw is not None:
            terminal.note(
                f"Got the file {safe_name(part)} ({len(part.raw):,} bytes). --save FOLDER keeps it."
            )
        elif part.url is not None:
            terminal.line(part.url)  # never fetched: it could lead anywhere
        else:
            terminal.end_line()
            terminal.json(part.data)
