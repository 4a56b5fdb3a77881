"""Turns samples and verdicts into tables, JSON and a chart. A failure or a miss is never left out."""

import os
import platform
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path

import msgspec
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from bench.harness.measure import Sample
from bench.harness.targets import Verdict


class Result(msgspec.Struct):
    workload: str
    server: str
    unit: str
    runs: list[Sample] = []
    median: Sample | None = None
    error: str | None = None


def number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def write_json(path: Path, **content: object) -> None:
    machine = {"system": platform.platform(), "cores": os.cpu_count(), "python": platform.python_version()}
    document = {"machine": machine, "a2a-sdk": metadata.version("a2a-sdk"), **content}
    path.write_bytes(msgspec.json.format(msgspec.json.encode(document)))


def write(results: Sequence[Result], verdicts: Sequence[Verdict], output: Path, method: str) -> None:
    tables = [_results_table(results), *([_verdicts_table(verdicts)] if verdicts else [])]
    failures = [f"FAILED {each.workload} on {each.server}: {each.error}" for each in results if each.error]
    with (output / "results.md").open("w", encoding="utf-8") as file:
        for console in Console(file=file, width=200), Console(width=max(Console().width, 110)):
            console.print(method, *tables, *map(Text, failures), sep="\n", highlight=False)
    write_json(output / "results.json", method=method, results=results, targets=verdicts)
    _draw(results, verdicts, output / "results.png", method)


def _table(columns: Mapping[str, bool]) -> Table:
    table = Table(box=box.MARKDOWN)
    for name, numeric in columns.items():
        table.add_column(name, justify="right" if numeric else "left")
    return table


def _results_table(results: Sequence[Result]) -> Table:
    table = _table(
        {"Workload": False, "Server": False, "Median": True, "Unit": False}
        | dict.fromkeys(["Spread", "Per wall s", "p50 ms", "p99 ms"], True)
    )
    for result in results:
        if middle := result.median:
            values = [run.value for run in result.runs]
            spread = f"{(max(values) - min(values)) / middle.value:.0%}" if len(values) > 1 else ""
            beside = map(number, [middle.wall_rate, middle.p50_ms, middle.p99_ms])
            table.add_row(result.workload, result.server, number(middle.value), result.unit, spread, *beside)
        else:
            table.add_row(result.workload, result.server, "FAILED", style="red")
    return table


def _wanted(verdict: Verdict) -> str:
    return f"{'≤' if verdict.at_most else '≥'} {verdict.bound:.4g}"


def _verdicts_table(verdicts: Sequence[Verdict]) -> Table:
    table = _table({"Target": False, "Reached": True, "Wanted": True, "Verdict": False})
    for verdict in verdicts:
        word, style = ("met", None) if verdict.met else ("MISSED", "red")
        table.add_row(verdict.label, number(verdict.reached), _wanted(verdict), word, style=style)
    return table


def _draw(results: Sequence[Result], verdicts: Sequence[Verdict], path: Path, method: str) -> None:
    from matplotlib.figure import Figure  # takes most of a second, so only once there is something to draw

    workloads = list(dict.fromkeys(result.workload for result in results))
    servers = list(dict.fromkeys(result.server for result in results))
    figure = Figure(figsize=(13 if verdicts else 7, 0.9 + 0.8 * len(workloads)), layout="constrained")
    figure.suptitle(method)
    grid = figure.add_gridspec(len(workloads), 2 if verdicts else 1)

    for row, workload in enumerate(workloads):
        axes = figure.add_subplot(grid[row, 0])
        shown = [result for result in results if result.workload == workload]
        bars = axes.barh(
            [result.server for result in shown],
            [result.median.value if result.median else 0 for result in shown],
            color=[f"C{servers.index(result.server)}" for result in shown],
        )
        labels = [number(result.median.value) if result.median else "failed" for result in shown]
        axes.bar_label(bars, labels, padding=3, fontsize=8)
        axes.set_title(f"{workload} ({shown[0].unit})", loc="left", fontsize=9, fontweight="bold", pad=2)
        axes.set(
            xticks=[], xmargin=0.15, xlim=(0, None), ylim=(max(len(shown), 3) - 0.5, -0.5), frame_on=False
        )
        axes.tick_params(length=0, labelsize=8)

    if verdicts:
        axes = figure.add_subplot(grid[:, 1])
        margins = [(each.reached / each.bound) ** (-1 if each.at_most else 1) for each in verdicts]
        colours = ["tab:gray" if each.met else "tab:red" for each in verdicts]
        bars = axes.barh([each.label for each in verdicts], margins, color=colours, height=0.6)
        labels = [f"{number(v.reached)} ({_wanted(v)}){'' if v.met else ' MISSED'}" for v in verdicts]
        axes.bar_label(bars, labels, padding=3, fontsize=8, bbox={"color": "white", "pad": 0})
        axes.axvline(1, color="black", linewidth=1, zorder=0)
        axes.set(xlim=(0, 1.4 * max(1, *margins)), xlabel="share of the target reached (1 meets it)")
        axes.invert_yaxis()
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
