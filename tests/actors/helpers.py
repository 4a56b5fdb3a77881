import trio

from a2a_actors import MemoryStore


async def collect(stream):
    async with stream as events:
        return [event async for event in events]


def text_of(events):
    """What a reader of these events has in the end: the snapshot's text and every later chunk."""
    first, *rest = events
    return "".join([*(artifact.text for artifact in first.task.artifacts), *(event.text for event in rest)])


def states_of(events):
    return [str(event.status.state) for event in events if event.status]


def actors(runtime, kind):
    return runtime.statistics().actors[kind]


def counted(runtime, name):
    return runtime.statistics().counters.get(name, 0)


def virtual_wall_clock():
    return 1_800_000_000 * 10**9 + int(trio.current_time() * 1e9)


class FaultyStore:
    """One runtime's connection to a store: it takes time, and can fail, hang, or lose its replies."""

    def __init__(self, inner=None, *, latency=0.001):
        self.inner = inner or MemoryStore(shared=True)
        self.shared, self.files = self.inner.shared, self.inner.files
        self.latency = latency
        self.fault = None  # "down", "no writes", "hang" or "lost replies"
        self.calls = []

    async def wait_changed(self):
        await trio.sleep_forever()

    def __getattr__(self, name):
        async def call(*args):
            self.calls.append(name)
            await trio.sleep(self.latency)
            if self.fault == "hang":
                await trio.sleep_forever()
            if self.fault == "down" or (self.fault == "no writes" and name == "commit"):
                raise OSError("the store is down")
            result = await getattr(self.inner, name)(*args)
            if self.fault == "lost replies" and name == "commit":
                raise OSError("the reply was lost")
            return result

        return call
