"""Logs what holds up an event loop, from a thread that needs nothing of that loop.

Each tick, the thread posts a call to the loop. While that call has not run, it looks at the loop's stack. The
loop runs each task only a few times before it gets to the call, so a task that is on the stack tick after
tick is in one long step. Stalls are counted in ticks and not in seconds, so a process that was suspended
loses one tick however long it slept.
"""

import inspect
import logging
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from types import FrameType
from typing import TypeAlias

logger = logging.getLogger("a2a_actors")

# Has the loop call a function, from any thread. Those of one loop are equal.
Post: TypeAlias = Callable[[Callable[[], None]], None]
# The log ids of the turn that a stack runs for, or none.
IdsOf: TypeAlias = Callable[[Sequence[FrameType]], Mapping[str, str]]

_TICK = 0.25
_TICKS_OF_A_STALL = 4
# Contention for the GIL comes and goes, so it has ended only after this many ticks without it.
_TICKS_OF_CALM = 40
# The functions in which trio and asyncio run their tasks. What called them is no part of a step.
_LOOP_FUNCTIONS = ("unrolled_run", "_run_once")
# A debugger pauses on purpose, and an import happens once.
_EXCUSED_MODULES = ("bdb", "pdb", "pydevd", "_pydev", "debugpy", "importlib._bootstrap")
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_FRAMES_SHOWN = 12

_users_lock = threading.Lock()


@contextmanager
def watching(post: Post, ids_of: IdsOf) -> Iterator[None]:
    """Watch a loop for the length of the block. All who watch one loop share a thread."""
    with _users_lock:
        running = (each for each in threading.enumerate() if isinstance(each, _Watchdog) and each.users)
        if (watchdog := next((each for each in running if each.post == post), None)) is None:
            watchdog = _Watchdog(post, ids_of)
            watchdog.start()
        watchdog.users += 1
    try:
        yield
    finally:
        with _users_lock:
            watchdog.users -= 1
            if not watchdog.users:
                watchdog.stop()


class _Watchdog(threading.Thread):
    def __init__(self, post: Post, ids_of: IdsOf) -> None:
        super().__init__(name="a2a_actors watchdog", daemon=True)
        self.users = 0
        self.post, self._ids_of = post, ids_of
        self._loop_thread = 0
        self._loop_cpu_clock: int | None = None
        self._has_answered = False
        self._step: FrameType | None = None  # the outermost frame of the task that was last seen running
        self._step_ticks = self._contended_ticks = self._calm_ticks = 0
        self._has_reported_contention = False
        self._stopping = threading.Event()
        post(self._answer)  # before any turn, so that the loop's thread is known by the first stall

    def stop(self) -> None:
        self._stopping.set()
        self.join(1)  # It may be inside a log handler that blocks.

    def _answer(self) -> None:
        """Runs on the loop."""
        if not self._loop_thread:
            self._loop_thread = threading.get_ident()
            if hasattr(time, "pthread_getcpuclockid"):
                self._loop_cpu_clock = time.pthread_getcpuclockid(self._loop_thread)
        self._has_answered = True

    def run(self) -> None:
        while True:
            began, cpu_before = time.monotonic(), self._cpu_of_other_threads()
            if self._stopping.wait(_TICK):
                return
            elapsed = time.monotonic() - began
            # If this thread had to queue for the GIL while others computed, so does the loop, at any line.
            is_contended = elapsed > 1.2 * _TICK and self._cpu_of_other_threads() - cpu_before > elapsed / 10
            self._note_contention(is_contended)
            if self._has_answered:
                self._has_answered, self._step = False, None
                self.post(self._answer)
            elif is_contended:
                self._look_at_threads()
            else:
                self._look_at_loop()

    def _cpu_of_other_threads(self) -> float:
        """With the loop's own, on a system that cannot tell them apart."""
        if self._loop_cpu_clock is not None:
            with suppress(OSError):  # The loop's thread may have ended.
                return time.process_time() - time.clock_gettime(self._loop_cpu_clock)
        return time.process_time()

    def _note_contention(self, is_contended: bool) -> None:
        self._calm_ticks = 0 if is_contended else self._calm_ticks + 1
        if self._calm_ticks == _TICKS_OF_CALM:
            self._contended_ticks, self._has_reported_contention = 0, False

    def _look_at_loop(self) -> None:
        stack = _stack_from(sys._current_frames().get(self._loop_thread))
        coroutines = [frame for frame in stack if frame.f_code.co_flags & _ASYNC]
        if not coroutines or any(map(_is_excused, stack)):
            self._step = None
            return
        if coroutines[-1] is not self._step:
            self._step, self._step_ticks = coroutines[-1], 0
        self._step_ticks += 1
        if self._step_ticks == _TICKS_OF_A_STALL:
            logger.warning(
                "The event loop has been blocked for %g s at %s, and nothing else runs on it meanwhile. Make "
                "the behaviour a plain `def`, which runs in a thread, or `await` something in place of the "
                "call that blocks.\n%s",
                _TICKS_OF_A_STALL * _TICK,
                _place(coroutines[0]),
                _formatted(stack[: stack.index(coroutines[-1]) + 1]),
                extra=self._ids_of(stack),
            )

    def _look_at_threads(self) -> None:
        self._contended_ticks += 1
        if self._has_reported_contention or self._contended_ticks < _TICKS_OF_A_STALL:
            return
        frames = [frame for ident, frame in sys._current_frames().items() if ident != self._loop_thread]
        stacks = [stack for stack in map(_stack_from, frames) if self._ids_of(stack)]
        if stacks:
            self._has_reported_contention = True
            ((place, count),) = Counter(_place(stack[0]) for stack in stacks).most_common(1)
            logger.warning(
                "The event loop is slow because threads that compute hold the GIL. Of %d turns in threads, "
                "%d are at %s. Move such work to a process pool, or lower the Agent's max_threads.",
                len(stacks),
                count,
                place,
            )


def _stack_from(frame: FrameType | None) -> list[FrameType]:
    """The innermost frame first."""
    stack = []
    while frame is not None and frame.f_code.co_name not in _LOOP_FUNCTIONS:
        stack.append(frame)
        frame = frame.f_back
    return stack


def _is_excused(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(_EXCUSED_MODULES)


def _place(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}"


def _formatted(stack: Sequence[FrameType]) -> str:
    summary = traceback.StackSummary.extract((frame, frame.f_lineno) for frame in stack[:_FRAMES_SHOWN])
    return "".join(reversed(summary.format())).rstrip()
