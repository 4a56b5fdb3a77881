"""The agent whose tasks are in the files under formats/."""

import msgspec
import trio

from a2a_actors import Agent, Ask, Turn


class Trip(msgspec.Struct):
    city: str


async def book(turn: Turn):
    turn.memory["turns"] = turn.memory.get("turns", 0) + 1
    match turn.text.split():
        case ["book", city]:
            return Ask("Which day?", state=Trip(city), then=confirm)
        case ["spell", word, *hang]:
            async with turn.artifact("letters") as out:
                for letter in word:
                    await out.write(letter)
                if hang:
                    await trio.sleep_forever()
            return None
    return f"turn {turn.memory['turns']}"


async def confirm(turn: Turn[Trip]):
    return f"{turn.state.city} on {turn.text}"


agent = Agent(book, name="Trips", description="Books trips", behaviours=[confirm])
