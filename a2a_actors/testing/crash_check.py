"""Crashes an agent at every step and every write in turn, and compares each run with a clean one."""

import inspect
import re
from collections import Counter
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NamedTuple, TypeVar, cast, final

import msgspec

from ..actors.logs import CALLING_TURNS
from ..behaviour.agent import Agent
from ..behaviour.durable.output import ATTEMPT
from ..protocol import codec
from ..protocol.errors import ConfigError
from ..protocol.types import Part
from .crash_points import CrashPoint, WatchedStore, statuses_in
from .driver import Driver
from .sandbox import BASE_URL

F = TypeVar("F", bound=Callable[..., Any])

# What the runtime makes anew for each run: callback URLs, task and context ids, and idempotency keys.
_RUNTIME_IDS = re.compile(
    rf"{re.escape(BASE_URL)}[\w./-]+|\b[0-9a-f]{{8}}(-[0-9a-f]{{4}}){{3}}-[0-9a-f]{{12}}\b|\b[0-9a-f]{{24}}\b"
)
_LONGEST_VALUE = 500
_OUTSIDE_A_STEP = (
    "Code outside steps runs again after each crash and each wait. Move the effect into a step: "
    'await turn.step("name", function, ...).'
)
_UNSTEADY_VALUE = (
    "Most likely a value differs between runs, such as the time, a random number or a global variable. "
    "Get it from a step, so that a replay is handed the same one. A step must also return what it makes, "
    "since a change to its arguments is lost on replay."
)
_UNSTEADY_TEST = (
    "Runs can be compared only if they agree. If the time or a random number is read outside a step, move it "
    "into one, and give it a fixed value in the test. If a fake keeps state from one run to the next, pass a "
    "function that makes the agent and its fakes anew."
)


class _Effect(NamedTuple):
    value: object
    step: str  # its name, or empty outside any
    key: tuple[str, str]  # the task's id and the step's key


@final
class Effects:
    """What an agent has done to the outside world, as the fakes of a test note it."""

    def __init__(self) -> None:
        self._effects: list[_Effect] = []
        self._store: WatchedStore | None = None

    @property
    def recorded(self) -> list[Any]:
        return [effect.value for effect in self._effects]

    def record(self, value: object) -> None:
        """Call this in a fake, from any thread. Values are compared by their `repr`."""
        turns, attempt, store = CALLING_TURNS.get(), ATTEMPT.get(), self._store
        task_id = attempt.output.info.message.task_id if attempt else turns[-1].task_id if turns else ""
        # A killed process would not have got here, but a simulated one still runs its `finally` blocks.
        if not (store and store.is_cut_off and task_id in store.owners):
            name, key = (attempt.name, attempt.key) if attempt else ("", "")
            self._effects.append(_Effect(value, name, (task_id, key)))

    def watch(self, function: F) -> F:
        """Wrap a function, async or plain, so that each call is recorded as `(its name, *its arguments)`."""

        @wraps(function)
        def plain(*args: Any, **kwargs: Any) -> Any:
            self.record((getattr(function, "__name__", "call"), *args, *kwargs.items()))
            return function(*args, **kwargs)

        @wraps(function)
        async def asynchronous(*args: Any, **kwargs: Any) -> Any:
            return await plain(*args, **kwargs)

        return cast(F, asynchronous if inspect.iscoroutinefunction(function) else plain)


class _Run:
    """One run of the script, and all that can be seen of it afterwards."""

    def __init__(
        self,
        driver: Driver,
        script: Callable[[Driver], object],
        effects: Effects,
        crash_at: CrashPoint | None,
    ) -> None:
        self.error: Exception | None = None
        self.held = ""
        self.results: dict[str, str] = {}
        self.has_unknown_outcome = False
        self._log = effects._effects = []
        self._store = effects._store = driver._sandbox.store
        self._store.crash_at = crash_at
        driver._sandbox.on_crash = self._forget_unfinished_steps
        with driver:
            try:
                script(driver)
            except Exception as error:
                self.error = error
            self._read_results(driver)
        effects._store = None
        self.crash_points = self._store.passed
        self.effects = Counter((_shown(effect.value), effect.step) for effect in self._log)

    def _forget_unfinished_steps(self) -> None:
        """A step that is under way at a crash is meant to run again, so what it has done does not count."""
        store = self._store
        self.has_unknown_outcome |= bool(store.once_steps - store.finished_steps)
        stays = store.finished_steps | store.once_steps
        self._log[:] = [e for e in self._log if not e.step or e.key in stays or e.key[0] not in store.owners]

    def _read_results(self, driver: Driver) -> None:
        for number, stored in enumerate(driver._call(partial(driver._sandbox.tasks, 0)), 1):
            task, self.held = driver._read(stored), self.held or driver._why_held(stored)
            context = driver._call(partial(self._store.context, stored.scope, stored.context_id))
            seen = {
                "state": str(task.state),
                # Parallel branches may write in any order, with or without a crash.
                "output": sorted(((each.name, *_values(each.parts)) for each in task.artifacts), key=repr),
                "last message": _values(task.status.message.parts) if task.status.message else [],
                "statuses": sorted(statuses_in(stored.entries)),
                "history": sorted((_values(message.parts) for message in task.history), key=repr),
                "memory": context.memory.decode(errors="replace"),
            }
            self.results |= {f"The {name} of task {number}": _shown(value) for name, value in seen.items()}

    def difference_from(self, clean: "_Run") -> tuple[str, str] | None:
        """What differs, and the likely fix."""
        if self.held and not clean.held:
            return f"The task was held. {self.held}", _UNSTEADY_VALUE
        changed = [*(self.effects - clean.effects), *(clean.effects - self.effects)]
        if self.has_unknown_outcome:
            # The agent is right to go another way after StepOutcomeUnknown, but not to repeat itself.
            changed = [effect for effect in changed if self.effects[effect] > clean.effects[effect] > 0]
        if isinstance(self.error, TimeoutError) and not clean.error:
            return f"The script raised {self.error!r}.", "If the agent is only slow, pass a greater patience."
        for value, step in changed:
            now, before = self.effects[value, step], clean.effects[value, step]
            where = f"in the step {step!r}" if step else "outside any step"
            return (
                f"The effect {value[:_LONGEST_VALUE]}, {where}, happened {now} time(s) instead of {before}.",
                _UNSTEADY_VALUE if step else _OUTSIDE_A_STEP,
            )
        if self.has_unknown_outcome:
            return None
        for name in clean.results | self.results:
            if (got := self.results.get(name, "missing")) != (wanted := clean.results.get(name, "missing")):
                return (
                    f"{name} is {got[:_LONGEST_VALUE]} instead of {wanted[:_LONGEST_VALUE]}.",
                    _UNSTEADY_VALUE,
                )
        return (f"The script raised {self.error!r}.", _UNSTEADY_VALUE) if self.error else None


def check_crashes(
    agent: Agent | Callable[[], Agent],
    script: Callable[[Driver], object],
    *,
    effects: Effects | None = None,
    **driver_options: Any,
) -> list[str]:
    """Run `script(driver)` with no crash, and then once for each place to crash at. Returns those places.

    Raises AssertionError unless each run ends with the same tasks, memory and `effects` as the first. A step
    that was under way at the crash may run again. `agent` may be a function that makes one for each run.
    """
    effects = effects or Effects()

    def run(crash_at: CrashPoint | None) -> _Run:
        subject = agent if isinstance(agent, Agent) else agent()
        if not subject.durable:
            raise ConfigError("check_crashes needs an agent that outlives them: Agent(..., durable=True).")
        return _Run(Driver(subject, **driver_options), script, effects, crash_at)

    clean = run(None)
    if clean.held:
        raise AssertionError(f"With no crash, the task was held. {clean.held}\n{_UNSTEADY_VALUE}")
    if clean.error is not None:
        raise clean.error
    if not clean.crash_points:
        raise AssertionError("The script ran no turn. Begin it with driver.send(...).")
    if difference := (again := run(None)).difference_from(clean):
        problem = f"A second run with no crash differs from the first. {difference[0]}\n{_UNSTEADY_TEST}"
        raise AssertionError(problem) from again.error
    for number, point in enumerate(clean.crash_points, 1):
        if difference := (crashed := run(point)).difference_from(clean):
            heading = f"Crash {number} of {len(clean.crash_points)}, {point}, changed the outcome."
            raise AssertionError("\n".join([heading, *difference])) from crashed.error
    effects._effects = clean._log
    return [str(point) for point in clean.crash_points]


def _values(parts: tuple[Part, ...]) -> list[object]:
    """Text is run together, since it does not matter where chunks were cut."""
    others = [msgspec.json.decode(codec.encode(part)) for part in parts if part.text is None]
    return ["".join(part.text or "" for part in parts), *others]


def _shown(value: object) -> str:
    return re.sub(r" at 0x[0-9a-f]+", "", _RUNTIME_IDS.sub("<id>", repr(value)))
