"""Reports as text. What a caller or an agent wrote is put on one line or indented, so it forges no row."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime

from ...admin.reports import ScopeCount, StepReport, TaskReport, TaskRow
from ...protocol.codec import encode
from ...protocol.types import Part
from ..client.tasks import describe_part
from ..client.terminal import escape_controls, one_line

_WIDEST_NAME = 36
_WIDEST_TEXT = 60
_UNITS = ((86400, "d"), (3600, "h"), (60, "m"), (1, "s"))


def task_table(rows: Iterable[TaskRow]) -> str:
    return _table(
        ("ID", "TENANT", "CALLER", "STATE", "WAITS FOR", "SINCE", "REPLICA", "STATUS"),
        [
            (
                row.id,
                _cut(row.tenant, _WIDEST_NAME),
                _cut(row.caller, _WIDEST_NAME),
                str(row.state),
                _waiting(row),
                f"{_span(row.since, datetime.now(UTC))} ago",
                row.replica,
                _cut(row.status_text, _WIDEST_TEXT),
            )
            for row in rows
        ],
    )


def count_table(counts: Iterable[ScopeCount]) -> str:
    return _table(("TASKS", "TENANT", "CALLER"), [(f"{c.tasks:,}", c.tenant, c.caller) for c in counts])


def task_report(report: TaskReport) -> str:
    row, task = report.row, report.task
    facts = {
        "Task": row.id,
        "Tenant": row.tenant,
        "Caller": row.caller,
        "Context": row.context_id,
        "State": f"{row.state} since {_time(row.since)}",
        "Waits for": _waiting(row),
        "Replica": row.replica,
        "Restarts": str(report.interruptions or ""),
        "Metadata": encode(task.metadata).decode() if task.metadata else "",
    }
    sections = {
        "Messages": [f"{message.role.name.lower()}: {_summary(message.parts)}" for message in task.history],
        "Artifacts": [one_line(f"{a.name or a.artifact_id}: {_summary(a.parts)}") for a in task.artifacts],
        "Timeline": [*_timeline(report)],
        "Webhooks": [
            one_line(f"{hook.id}: {hook.url} has had {hook.delivered} of {report.events} events")
            for hook in report.webhooks
        ],
        "Held because": report.held_because.splitlines(),
        "Traceback": report.traceback.splitlines(),
    }
    lines = [f"{name:<11}{one_line(value)}" for name, value in facts.items() if value]
    for heading, content in sections.items():
        if content:
            lines += "", heading, *(f"  {escape_controls(line)}" for line in content)
    return "\n".join(lines)


def _timeline(report: TaskReport) -> Iterator[str]:
    for number, turn in enumerate(report.turns, 1):
        took = f" after {_span(turn.started, turn.ended)}" if turn.ended else ""
        yield f"{_time(turn.started)}  turn {number}: {turn.state}{took}"
        yield from (f"{_time(step.started)}    {one_line(_step(step))}" for step in turn.steps)


def _step(step: StepReport) -> str:
    took = _span(step.started, step.ended) if step.ended else "not ended"
    attempts = f", {step.attempts} attempts" if step.attempts > 1 else ""
    result = "" if step.result is None else f", gave {_cut(encode(step.result).decode(), _WIDEST_TEXT)}"
    return f"{step.name}: {took}{attempts}" + (f", raised {step.error}" if step.error else result)


def _waiting(row: TaskRow) -> str:
    if row.stuck:
        return f"{row.waits_for} ({row.stuck})"
    if row.wakes_at:
        return f"{row.waits_for} ({_span(datetime.now(UTC), row.wakes_at)} left)"
    return row.waits_for


def _summary(parts: Iterable[Part]) -> str:
    return one_line(" ".join(map(describe_part, parts)))


def _time(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M:%S}"


def _span(start: datetime, end: datetime) -> str:
    seconds = max((end - start).total_seconds(), 0)
    return next(
        (f"{seconds // size:.0f}{unit}" for size, unit in _UNITS if seconds >= size), f"{seconds:.2f}s"
    )


def _cut(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    cells = [[one_line(cell) or "-" for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
