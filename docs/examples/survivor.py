import time

from a2a_actors import Agent, Turn


def bake(number: int) -> str:
    time.sleep(1)  # stands for a model call
    return f"Loaf {number} is baked\n"


async def bakery(turn: Turn) -> None:
    async with turn.artifact() as out:
        for number in range(1, 7):
            await out.write(await turn.step("bake", bake, number))


agent = Agent(bakery, name="Survivor", description="Outlives kill -9", durable=True)
