"""Three releases of one agent. A task of the first may still be waiting when another is deployed."""

from a2a_actors import Agent, Turn


async def price(item: str, currency: str) -> str:
    return f"40 {currency}"


async def check_stock(item: str) -> bool:
    return True


async def first(turn: Turn) -> str:
    quote = await turn.step("price", price, turn.text, "USD")
    answer = await turn.ask(f"Buy it for {quote}?")
    return "Bought." if answer.text == "yes" else "Not bought."


async def with_a_new_step(turn: Turn) -> str:
    if not await turn.step("stock", check_stock, turn.text):  # old tasks run it when they wake
        return "Sold out."
    return await first(turn)


async def in_euros(turn: Turn) -> str:
    quote = await turn.step("price in euros", price, turn.text, "EUR")  # other arguments, so another name
    answer = await turn.ask(f"Buy it for {quote}?")
    return "Bought." if answer.text == "yes" else "Not bought."


agent = Agent(first, name="Shop", description="Sells things", durable=True, loop="asyncio")
