from a2a_actors import Agent, Turn


async def shout(turn: Turn) -> str:
    return turn.text.upper()


agent = Agent(shout, name="Shout", description="Says it louder")
