"""The simulated agent. Each message has a script, and each run of one is recorded."""

from dataclasses import dataclass, field

import trio

from a2a_actors import Agent, Ask, Done, Turn, Wait

ENDINGS = ("done", "done", "ask", "ask", "ask", "wait", "raise", "hang")


@dataclass
class Script:
    ending: str
    pauses: list  # one after each chunk
    timeout: float | None  # of the rest that follows
    child: float  # how long a child task outlives the behaviour
    cleanup: float  # how long it shields itself once cancelled


@dataclass
class Run:
    replica: object
    written: list = field(default_factory=list)
    alive: int = 0  # the behaviour and its child
    returned_at: float | None = None


def choose_script(random):
    pace = random.choice((0, 0.01, 0.1, 0.4))
    return Script(
        ending=random.choice(ENDINGS),
        pauses=[random.choice((0, pace)) for _ in range(random.choice((0, 1, 3, 3, 8)))],
        timeout=random.choice((None, None, 0.3, 1.5)),
        child=random.choice((0, 0, 0, 0.2, 0.8)),
        cleanup=random.choice((0, 0, 0.2, 0.8)),
    )


def scripted_agent(is_serial):
    return Agent(perform, name="Scripted", description="Does as told", memory=list, serial_contexts=is_serial)


async def perform(turn: Turn[str]):
    replica, name = turn.resources, turn.text
    model = replica.world.model
    script, run = model.scripts[name], Run(replica)
    model.began(name, run, turn)
    turn.memory.append(name)
    if script.child:
        turn.nursery.start_soon(live, run, script, outlive, turn, run, script)
    await live(run, script, write, turn, run, script)
    run.returned_at = trio.current_time()
    if script.ending == "raise":
        raise RuntimeError("as scripted")
    if script.ending == "done":
        return Done(name)
    return (Ask if script.ending == "ask" else Wait)(name, state=name, timeout=script.timeout)


async def live(run, script, function, *args):
    run.alive += 1
    try:
        await function(*args)
    except trio.Cancelled:
        with trio.CancelScope(shield=True):
            await trio.sleep(script.cleanup)
        raise
    finally:
        run.alive -= 1


async def write(turn, run, script):
    async with turn.artifact() as out:
        for number, pause in enumerate(script.pauses):
            run.written.append(f"{turn.text}.{number} ")
            await out.write(run.written[-1])
            if pause:
                await trio.sleep(pause)
    if script.ending == "hang":
        await trio.sleep_forever()


async def outlive(turn, run, script):
    await trio.sleep(sum(script.pauses) + script.child)
    run.written.append(f"{turn.text}.child ")
    await turn.artifact().write(run.written[-1], last=True)
