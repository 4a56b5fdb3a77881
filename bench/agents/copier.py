"""Returns a copy of each file that it is sent, and otherwise echoes."""

from a2a_actors import Agent, Turn


async def copy(turn: Turn) -> str | None:
    for part in turn.files:
        async with turn.open(part) as source, turn.file(part.filename, media_type=part.media_type) as out:
            async for block in source:
                await out.write(block)
    return turn.text or None


agent = Agent(copy, name="Copier", description="Copies files")
