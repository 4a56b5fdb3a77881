"""Each module here lists `TARGETS`. The command knows the workloads and servers that those name."""

import importlib
import pkgutil

from bench.harness.targets import Target


def all_targets() -> list[Target]:
    names = [f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__)]
    return [target for name in names for target in importlib.import_module(name).TARGETS]
