import trio

from a2a_actors import Agent, Reject, Turn


async def count(turn: Turn) -> Reject | None:
    if not turn.text.isdecimal():
        return Reject("Send a number.")
    await turn.status("Counting")
    async with turn.artifact("countdown") as out:
        for number in range(int(turn.text), 0, -1):
            await out.write(f"{number} ")
            await trio.sleep(0.1)
    return None


agent = Agent(count, name="Countdown", description="Counts down from a number")
