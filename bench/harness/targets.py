"""Targets, and the verdict of measured samples on them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from bench.harness.measure import Sample, Workload
from bench.harness.servers import Server

HOLD = 0.85
"""The share of a ratio already reached that a run must keep."""

Cell = tuple[str, str]
"""A workload's name and a server's."""


@dataclass(frozen=True)
class Target:
    """On `workload`, `server` is at least `bound` times as good as `against`.

    With nothing to be against, `bound` is the worst that the figure itself may be.
    """

    workload: Workload
    server: Server
    against: Server | None
    bound: float
    figure: Literal["value", "p99_ms"] = "value"

    @property
    def servers(self) -> list[Server]:
        return [self.server, self.against] if self.against else [self.server]

    @property
    def lower_is_better(self) -> bool:
        return self.figure == "p99_ms" or self.workload.lower_is_better

    @property
    def label(self) -> str:
        figure = " p99" if self.figure == "p99_ms" else ""
        return f"{self.workload.name}{figure}: {' vs '.join(server.name for server in self.servers)}"


@dataclass(frozen=True)
class Verdict:
    label: str
    reached: float
    bound: float
    at_most: bool
    met: bool


def judge(target: Target, samples: Mapping[Cell, Sample]) -> Verdict | None:
    """None unless every side of the target was measured."""
    cells = [(target.workload.name, server.name) for server in target.servers]
    if not all(cell in samples for cell in cells):
        return None
    own, *other = (getattr(samples[cell], target.figure) for cell in cells)
    if other:
        reached, at_most = other[0] / own if target.lower_is_better else own / other[0], False
    else:
        reached, at_most = own, target.lower_is_better
    met = reached <= target.bound if at_most else reached >= target.bound
    return Verdict(target.label, reached, target.bound, at_most, met)
