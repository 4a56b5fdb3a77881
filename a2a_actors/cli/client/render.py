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
        self._last_artifact_id = ""
        self._answer: list[str] = []

    def show_task(self, task: Task) -> None:
        for artifact in task.artifacts:
            self._show_chunk(artifact, append=False)
        self.show_status(task.status)

    def show_event(self, event: Event) -> None:
        if event.task is not None:
            self.show_task(event.task)
        elif (chunk := event.artifact_update) is not None:
            self._show_chunk(chunk.artifact, append=chunk.append)
            if chunk.last_chunk and not self._terminal.as_json:
                self._terminal.end_line()
                self._terminal.spin("Working")
        elif event.status_update is not None:
            self.show_status(event.status_update.status)
        elif event.message is not None:
            self._show_message(event.message.parts)

    def show_status(self, status: TaskStatus) -> None:
        state, parts = status.state, status.message.parts if status.message else ()
        if state not in SETTLED:
            if status.text and not self._terminal.as_json:
                self._terminal.progress(status.text)
            else:
                self._terminal.spin(str(state).capitalize())
        elif state is TaskState.COMPLETED or state.is_parked:
            # Many agents say their answer twice: as an artifact, and again as the last status.
            if not (status.text and len(parts) == 1 and status.text == "".join(self._answer)):
                self._show_message(parts)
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

    def _show_chunk(self, artifact: Artifact, *, append: bool) -> None:
        if not (append and artifact.artifact_id == self._last_artifact_id):
            self._terminal.end_line()
            self._answer = []
        if not append and artifact.artifact_id in self._artifact_ids and not self._terminal.as_json:
            self._terminal.note("The agent has replaced its earlier output:")
        self._artifact_ids.add(artifact.artifact_id)
        self._last_artifact_id = artifact.artifact_id
        for part in artifact.parts:
            self._show_part(part)

    def _show_message(self, parts: Iterable[Part]) -> None:
        for part in parts:
            self._terminal.end_line()
            self._show_part(part)
        self._terminal.end_line()

    def _show_part(self, part: Part) -> None:
        terminal = self._terminal
        if part.raw is not None and self._session.folder is not None:
            terminal.note(f"Saved {save(part, self._session.folder)} ({len(part.raw):,} bytes).")
        elif terminal.as_json:
            return
        elif part.text is not None:
            self._answer.append(part.text)
            terminal.write(part.text)
        elif part.raw is not None:
            terminal.note(
                f"Got the file {safe_name(part)} ({len(part.raw):,} bytes). --save FOLDER keeps it."
            )
        elif part.url is not None:
            terminal.line(part.url)  # never fetched: it could lead anywhere
        else:
            terminal.end_line()
            terminal.json(part.data)
