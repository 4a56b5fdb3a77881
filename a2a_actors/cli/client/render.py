"""Shows a task, whole or event by event."""

import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import final

from ...net.errors import ConnectionFailed
from ...net.transfers import ForeignUrl
from ...protocol.errors import Unavailable
from ...protocol.types import SETTLED, Artifact, Event, Part, Task, TaskState, TaskStatus
from .attachments import append_to, continues, free_path, safe_name, save, writing
from .command import Session


@final
class Transcript:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._terminal = session.terminal
        self._artifact_ids: set[str] = set()
        self._last_artifact_id = ""
        self._answer: list[str] = []
        self._growing: tuple[Part, Path | None, int] | None = None  # a file's first chunk, path and size
        self._to_download: dict[str, tuple[str, Part]] = {}  # by URL, with its artifact's id

    def show_task(self, task: Task) -> None:
        for artifact in task.artifacts:
            self._show_chunk(artifact, "\n" * bool(self._answer) + artifact.text, append=False)
        self.show_status(task.status)

    def show_event(self, event: Event) -> None:
        if event.task is not None:
            self.show_task(event.task)
        elif (chunk := event.artifact_update) is not None:
            self._show_chunk(chunk.artifact, event.text, append=chunk.append)
            if chunk.last_chunk:
                self._end_file()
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
        if state in SETTLED:
            self._end_file()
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

    async def save_files(self, task_id: str) -> None:
        """Download the files that came as URLs. Call it when the task rests, so as to stall no stream."""
        session, terminal = self._session, self._terminal
        self._end_file()
        while session.folder is not None and self._to_download:
            _, part = self._to_download.pop(next(iter(self._to_download)))
            path = free_path(part, session.folder)
            try:
                with writing(path):
                    await session.remote.download(part, path, progress=terminal.transfer)
            except ForeignUrl:  # It could lead anywhere.
                terminal.note(f"{safe_name(part)} is not at the agent's address, so it was not fetched.")
                if not terminal.as_json:
                    terminal.line(part.url or "")
            except (ConnectionFailed, Unavailable, KeyboardInterrupt):
                command = ["a2a-actors", "get", session.agent, task_id, "--save", str(session.folder)]
                terminal.note(f"To go on with the download: {shlex.join(command)}")
                raise
            else:
                terminal.note(f"Saved {path} ({path.stat().st_size:,} bytes).")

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
        if not append or artifact.artifact_id != self._last_artifact_id:
            self._end_file()
        if not append:
            self._to_download = {u: v for u, v in self._to_download.items() if v[0] != artifact.artifact_id}
        self._artifact_ids.add(artifact.artifact_id)
        self._last_artifact_id = artifact.artifact_id
        if text.startswith("\n") and text != artifact.text:
            self._terminal.end_line()  # A last chunk or a data part may have ended the line already.
            text = text[1:]
        self._write(text)
        self._show_others(artifact.parts, artifact.artifact_id)

    def _write(self, text: str) -> None:
        if text and not self._terminal.as_json:
            self._answer.append(text)
            self._terminal.write(text)

    def _show_others(self, parts: Iterable[Part], artifact_id: str = "") -> None:
        for part in parts:
            if part.text is None and not part.is_thought:
                self._show_part(part, artifact_id)
            if part.raw is None or not artifact_id:
                self._end_file()

    def _show_part(self, part: Part, artifact_id: str) -> None:
        terminal = self._terminal
        if part.raw is not None:
            self._add_to_file(part)
        elif part.url is not None and self._session.folder is not None:
            self._to_download[part.url] = artifact_id, part
        elif terminal.as_json:
            return
        elif part.url is not None:
            terminal.line(part.url)
        else:
            terminal.end_line()
            terminal.json(part.data)

    def _add_to_file(self, part: Part) -> None:
        if self._growing and continues(self._growing[0], part):
            first, path, size = self._growing
            if path is not None:
                append_to(path, part)
        else:
            self._end_file()
            folder = self._session.folder
            first, path, size = part, folder and save(part, folder), 0
        self._growing = first, path, size + len(part.raw or b"")

    def _end_file(self) -> None:
        if self._growing is not None:
            (first, path, size), self._growing = self._growing, None
            if path is not None:
                self._terminal.note(f"Saved {path} ({size:,} bytes).")
            elif not self._terminal.as_json:
                self._terminal.note(
                    f"Got the file {safe_name(first)} ({size:,} bytes). --save FOLDER keeps it."
                )
