"""Research that takes more topics while it works."""

from a2a_actors import Agent, Turn


async def search(topic: str) -> str:
    """Stands for a slow search."""
    return f"Notes on {topic}."


async def research(turn: Turn) -> str:
    topics, notes = turn.text.split(), []
    while topics:
        notes.append(await turn.step("search", search, topics.pop(0)))
        topics = [message.text for message in await turn.inbox()] + topics
    return " ".join(notes)


agent = Agent(research, name="Research", description="Reads up", durable=True, inbox=True, loop="asyncio")
