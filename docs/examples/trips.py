from dataclasses import dataclass, field

from a2a_actors import Agent, Ask, Turn


@dataclass
class Trip:
    city: str


@dataclass
class Diary:
    booked: list[str] = field(default_factory=list)


async def book(turn: Turn) -> Ask:
    return Ask("Which day?", state=Trip(city=turn.text), then=confirm, timeout=3600)


async def confirm(turn: Turn[Trip, Diary]) -> str:
    turn.memory.booked.append(f"{turn.state.city} on {turn.text}")
    return "Booked: " + ", ".join(turn.memory.booked)


agent = Agent(book, name="Trips", description="Books trips", behaviours=[confirm], memory=Diary)
