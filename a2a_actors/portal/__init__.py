"""The one bridge between trio, asyncio and plain threads. It knows nothing of A2A.

A `Portal` is an event loop as other threads see it. Get one with:

    async with open_asyncio_portal() as portal: ...   # on trio; from .asyncio_loop, which imports asyncio
    portal = await shared_asyncio_portal()           # on trio; likewise, but shared, and open until trio ends
    async with open_trio_portal() as portal: ...      # on asyncio; a plain `with` in blocking code
    portal = trio_portal()                            # on trio, or in anything that trio started through here

and use it from trio, asyncio or a thread alike:

    await portal.run(function, *args)               # or portal.run_blocking(...)
    async with portal.enter(make_manager) as value  # or a plain `with`; one task there enters and leaves it
    async with portal.follow(make_manager) as channel  # likewise, for a manager that yields an async iterable
    portal.post(function, *args)                    # a plain call with no answer: the cheapest kind

What holds for all of them:

- Calls from one thread start in the order in which they were made.
- What the called function posts back is handled before its caller gets the result.
- The called function runs in a copy of the caller's context variables. A posted one gets none.
- A cancelled caller cancels the called function, and waits for its clean-up before it goes on.
- However many calls come before a loop gets to them, it is woken once.
- A call to a loop that has stopped raises `PortalClosed`.

Nothing here takes a lock: what two threads share is a flag or a collection with atomic operations.
"""

from .channel import ThreadChannel
from .future import Future, PortalClosed
from .job import ContextProxy, Job
from .loop import Portal, TrioPortal, open_trio_portal, trio_portal, use_trio_portal
from .threads import Threads, enter_in_thread
from .waits import ThreadCancelled, check_cancelled, wait, wait_blocking

__all__ = [
    "ContextProxy",
    "Future",
    "Job",
    "Portal",
    "PortalClosed",
    "ThreadCancelled",
    "ThreadChannel",
    "Threads",
    "TrioPortal",
    "check_cancelled",
    "enter_in_thread",
    "open_trio_portal",
    "trio_portal",
    "use_trio_portal",
    "wait",
    "wait_blocking",
]
