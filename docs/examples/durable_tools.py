"""A tool loop that asks before it pays."""

from dataclasses import dataclass

from a2a_actors import Agent, Turn

WEEK = 7 * 24 * 3600


@dataclass
class Move:
    tool: str  # empty once the model has its answer
    text: str


async def call_model(transcript: list[str]) -> Move:
    """Stands for your model."""
    plan = [Move("look_up", "A-17"), Move("refund", "A-17"), Move("", transcript[-1])]
    return plan[len(transcript) - 1]


async def look_up(order: str) -> str:
    return f"{order} arrived broken."


async def refund(order: str) -> str:
    return f"{order} is refunded."


TOOLS = {"look_up": look_up, "refund": refund}


async def support(turn: Turn) -> str:
    transcript = [turn.text]
    while (move := await turn.step("model", call_model, transcript, retries=3)).tool:
        pays = move.tool == "refund"
        if pays and (await turn.ask(f"Refund {move.text}?", timeout=WEEK)).text != "yes":
            transcript.append("The refund was declined.")
        else:
            transcript.append(await turn.step(move.tool, TOOLS[move.tool], move.text, once=pays))
    return move.text


agent = Agent(support, name="Support", description="Looks into orders", durable=True, loop="asyncio")
