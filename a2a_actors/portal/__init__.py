"""The one bridge between trio, asyncio and plain threads. It knows nothing of A2A.

A `Side` is an event loop as other threads see it. Get one with:

    async with open_asyncio_side() as side: ...   # on trio; from .asyncio_side, which imports asyncio
    side = await lasting_asyncio_side()           # on trio; likewise, but shared, and open until trio ends
    async with open_trio_side() as side: ...      # on asyncio; a plain `with` in blocking code
    side = trio_side()                            # on trio, or in anything that trio started through here

and use it from trio, asyncio or a thread alike:

    await side.run(function, *args)               # or side.run_blocking(...)
    async with side.enter(make_manager) as value  # or a plain `with`; one far task enters and leaves it
    async with side.follow(make_manager) as feed  # likewise, for a manager that yields an async iterable
    side.post(function, *args)                    # a plain call with no answer: the cheapest crossing

What holds for all of them:

- Calls from one thread start in the order in which they were made.
- What the far function posts back is handled before its caller gets the result.
- The far function runs in a copy of the caller's context variables. A posted one gets none.
- A cancelled caller cancels the far function, and waits for its clean-up before it goes on.
- However many calls come before a loop gets to them, it is woken once.
- A call to a loop that has stopped raises `SideClosed`.

Nothing here takes a lock: what two threads share is a flag or a collection with atomic operations.
"""

from .channel import Feed
from .future import Handoff, SideClosed
from .job import Held, Job
from .loop import Side, TrioSide, calling_trio_side, open_trio_side, trio_side
from .threads import Threads, enter_in_thread
from .waits import ThreadCancelled, check_cancelled, wait, wait_blocking

__all__ = [
    "Feed",
    "Handoff",
    "Held",
    "Job",
    "Side",
    "SideClosed",
    "ThreadCancelled",
    "Threads",
    "TrioSide",
    "calling_trio_side",
    "check_cancelled",
    "enter_in_thread",
    "open_trio_side",
    "trio_side",
    "wait",
    "wait_blocking",
]
