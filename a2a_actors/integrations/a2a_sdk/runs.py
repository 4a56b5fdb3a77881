"""Fits calls of `execute` to turns. All of this runs on the agent's asyncio loop.

A turn ends when it settles its task, but under the SDK `execute` goes on as long as it likes: it cleans up
after `complete()`, or waits for a login after `requires_auth()`. So a call may outlive its turn, by
`turn_timeout` at most. What it enqueues for a parked task goes into that task's next turn.
"""

import asyncio
import contextvars
import logging
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import Any, final

import msgspec
from a2a.server.agent_execution import AgentExecutor

from ...behaviour.hosts.host import Lifespan, open_lifespan
from ...behaviour.outcomes import Fail, NeedAuth, Outcome, Pause
from ...behaviour.turn import Turn
from ...portal import trio_portal
from ...protocol.errors import A2AError, TurnEnded
from ...protocol.ids import new_id
from ...protocol.types import JsonObject, Task, TaskState, TaskStatus
from ...runtime.embedded import Runtime
from ...runtime.lifespan import HOSTING_RUNTIME
from ..handles import AsyncioRuntime
from .installed import cancel_context, execute_context, sdk
from .writer import EventWriter, Settled, stored_task, task_before

logger = logging.getLogger("a2a_actors")

# How long a settled state waits for `execute` to return, so that events just behind it share its turn.
_SETTLING_TIME = 0.1
# How long `execute` has to notice what `cancel` did. That of CrewAI polls a flag, and leaves its work running
# if it is cancelled first.
_NOTICING_TIME = 0.25
_RETRY_PAUSE = 1
_GOING_ON = "The agent went on after asking for authorization."


@final
class Runs:
    """The tasks of one runtime that have a call of `execute` under way."""

    def __init__(self, executor: AgentExecutor, resources: object, runtime: Callable[[], Runtime]) -> None:
        self.executor = executor
        self.resources = resources  # of the user's own lifespan
        self.by_task: dict[str, _Run] = {}
        self._get_runtime = runtime
        self._portal = trio_portal()

    @property
    def runtime(self) -> AsyncioRuntime:
        return AsyncioRuntime(self._get_runtime(), self._portal)


@asynccontextmanager
async def open_runs(executor: AgentExecutor, lifespan: Lifespan | None) -> AsyncIterator[Runs]:
    async with open_lifespan(lifespan, "asyncio") if lifespan else nullcontext() as resources:
        runs = Runs(executor, resources, HOSTING_RUNTIME.get())
        try:
            yield runs
        finally:
            if calls := [call for run in runs.by_task.values() for call in run.calls]:
                limits = runs.runtime.limits
                await asyncio.wait(calls, timeout=limits.shutdown_grace)
                for run in list(runs.by_task.values()):
                    run.stop()
                await asyncio.wait(calls, timeout=limits.executor_drain_timeout)


async def run_executor(turn: Turn) -> Outcome:
    runs: Runs = turn.resources
    turn.resources = runs.resources
    if turn.task_id not in runs.by_task:
        runs.by_task[turn.task_id] = _Run(runs, turn.task_id)
    return await runs.by_task[turn.task_id].take_turn(turn)


@final
class _Run:
    """The calls of `execute` for one task, and the turn that takes their events, if there is one now."""

    def __init__(self, runs: Runs, task_id: str) -> None:
        self.calls: set[asyncio.Task[None]] = set()
        self._runs = runs
        self._task_id = task_id
        self._queue = sdk.Queue(self._receive)
        self._writer: EventWriter | None = None
        self._error: BaseException | None = None
        self._is_over = False  # Events are dropped, as the SDK drops them after a final state.
        self._can_wake = False
        self._has_changed = asyncio.Event()
        self._is_unblocked = asyncio.Event()  # there is a turn, or there will be none
        self._between_turns: set[asyncio.Task[None]] = set()

    async def take_turn(self, turn: Turn) -> Outcome:
        self._end_chores()
        before = task_before(turn)
        writer = self._writer = EventWriter(turn, before, self._has_changed.set)
        self._is_unblocked.set()
        if before and turn._info.continuation.is_resumed and turn.text == _GOING_ON:
            writer.fallback = Settled(NeedAuth, before.status.message)
        else:
            call = asyncio.create_task(self._execute(turn, before, tuple(self.calls)))
            self.calls.add(call)
            call.add_done_callback(self._on_return)
        try:
            await self._until_settled(writer, turn._info.limits.max_running_turns)
        except asyncio.CancelledError:
            self._is_over = True
            metadata = turn._info.cancel_metadata
            try:
                if self.calls and not writer.is_finished:
                    await self._cancel(
                        turn, await stored_task(turn), msgspec.json.decode(metadata or b"null")
                    )
            finally:
                self.stop()
            if self.calls:
                await asyncio.wait(self.calls)
            raise
        finally:
            self._writer = None
            self._forget_if_idle()
        if self._error is not None:
            self.stop()
            raise self._error
        outcome = writer.outcome()
        self._rest(turn, outcome)
        return outcome

    async def _until_settled(self, writer: EventWriter, most_runs: int) -> None:
        while self.calls and self._error is None:
            # Past the limit a call keeps its turn, so that those which outlive theirs cannot pile up.
            may_leave = writer.settled is not None and len(self._runs.by_task) <= most_runs
            self._has_changed.clear()
            try:
                async with asyncio.timeout(_SETTLING_TIME if may_leave else None):
                    await self._has_changed.wait()
            except TimeoutError:
                return

    async def _execute(
        self, turn: Turn, before: Task | None, earlier: tuple[asyncio.Task[None], ...]
    ) -> None:
        if earlier:
            # An earlier call may still be saving what this one will read. Or it may be waiting for this one.
            await asyncio.wait(earlier, timeout=turn._info.limits.executor_drain_timeout)
            if self._drops_events:
                return
        try:
            await self._runs.executor.execute(execute_context(turn, before), self._queue)
        except (Exception, SystemExit) as error:
            writer = await self._wait_for_writer() if self._writer or self._can_wake else None
            if writer is None:
                logger.exception("The executor raised after it had settled task %s.", self._task_id)
            elif isinstance(error, Exception) and (reason := sdk.reason_for_caller(error)) is not None:
                writer.settle(Settled(Fail, reason))
            else:
                self._error = error

    def _on_return(self, call: asyncio.Task[None]) -> None:
        self.calls.discard(call)
        if call.cancelled() and self._writer and not self._drops_events:
            self._error = RuntimeError("The executor was cancelled, and not by the runtime.")
        self._has_changed.set()
        self._forget_if_idle()

    async def _receive(self, event: Any) -> None:
        if (writer := await self._wait_for_writer()) is None:
            await asyncio.sleep(0)  # so that a loop of writes can still be cancelled
            return
        with suppress(TurnEnded):  # its cancellation is on the way
            await writer.write(event)

    @property
    def _drops_events(self) -> bool:
        return self._is_over or (self._writer is not None and self._writer.is_finished)

    async def _wait_for_writer(self) -> EventWriter | None:
        while self._writer is None and not self._is_over:
            if self._can_wake:
                self._can_wake = False
                self._start_chore(self._wake())
            await self._is_unblocked.wait()
        return None if self._drops_events else self._writer

    async def _cancel(self, turn: Turn, task: Task, metadata: JsonObject | None) -> None:
        """In the SDK's order: `cancel` finds the work still running. Each gets half of the time."""
        # The SDK calls it before the task ends, and executors do nothing for one that has ended.
        task = msgspec.structs.replace(task, status=TaskStatus(state=TaskState.WORKING))
        half = turn._info.limits.executor_drain_timeout / 2
        try:
            async with asyncio.timeout(half):
                await self._runs.executor.cancel(cancel_context(turn, task, metadata), self._queue)
        except Exception as error:
            # Many executors have no cancel logic, and need none.
            if not (isinstance(error, NotImplementedError) or sdk.means_no_cancel(error)):
                logger.exception("The executor's cancel failed for task %s.", self._task_id)
        else:
            if self.calls:
                await asyncio.wait(self.calls, timeout=min(_NOTICING_TIME, half / 2))

    def stop(self) -> None:
        self._close()
        self._end_chores()
        for call in self.calls:
            call.cancel()

    def _close(self) -> None:
        self._is_over = True
        self._is_unblocked.set()

    def _forget_if_idle(self) -> None:
        if not self.calls and self._writer is None and self._runs.by_task.get(self._task_id) is self:
            del self._runs.by_task[self._task_id]
            self.stop()

    # Between turns

    def _rest(self, turn: Turn, outcome: Outcome) -> None:
        if not self.calls:
            return
        self._start_chore(self._expire(turn._info.limits.turn_timeout))
        if isinstance(outcome, Pause):
            self._is_unblocked.clear()
            self._can_wake = isinstance(outcome, NeedAuth)  # A question is for its caller alone to answer.
            self._start_chore(self._stop_with_task(turn))
        else:
            self._close()

    def _start_chore(self, chore: Coroutine[Any, Any, None]) -> None:
        # In an empty context, or the runtime would take it for a turn that waits on its own task.
        self._between_turns.add(asyncio.create_task(chore, context=contextvars.Context()))

    def _end_chores(self) -> None:
        self._can_wake = False
        while self._between_turns:
            self._between_turns.pop().cancel()

    async def _expire(self, timeout: float) -> None:
        await asyncio.sleep(timeout)
        logger.warning("The executor outlived its turn of task %s by turn_timeout.", self._task_id)
        self.stop()

    async def _wake(self) -> None:
        key = new_id()
        while True:
            with suppress(A2AError):  # If the task has ended instead, `_stop_with_task` ends this too.
                await self._runs.runtime.resume(self._task_id, _GOING_ON, key=key)
                return
            await asyncio.sleep(_RETRY_PAUSE)

    async def _stop_with_task(self, turn: Turn) -> None:
        """A parked task can be cancelled, time out or go on in another process, and no turn would tell us."""
        runtime = self._runs.runtime.acting_as(turn.caller, tenant=turn.tenant)
        while True:
            with suppress(A2AError):
                async with runtime.subscribe(self._task_id) as events:
                    async for _ in events:
                        pass
            with suppress(A2AError):
                if (task := await runtime.get(self._task_id)).state.is_finished:
                    break
            await asyncio.sleep(_RETRY_PAUSE)
        self._close()
        await asyncio.shield(self._cancel(turn, task, None))  # The last call's return ends this chore.
        self.stop()
