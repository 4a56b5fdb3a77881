"""A durable agent that a test can break and mend."""

import trio

from a2a_actors import Agent, Ask, Wait

QUICK = {"shutdown_grace": 0, "store_timeout": 30, "subscribe_reattach_interval": 0.05}


class Shop:
    """The first word of a message says what to do."""

    def __init__(self):
        self.is_broken = True
        self.bank_is_open = None
        self.price = 10
        self.calls = []
        self.hanging = 0
        self.agent = Agent(self.answer, name="Shop", description="Sells", durable=True, inbox=True)

    async def quote(self, item):
        self.calls.append("quote")
        return {"item": item}

    async def reserve(self):
        self.calls.append("reserve")
        return "reserved"

    async def charge(self, price):
        self.calls.append("charge")
        if self.bank_is_open is not None:
            await self.bank_is_open.wait()
        if self.is_broken:
            raise ValueError("the bank's secret")
        return price

    async def answer(self, turn):
        command, _, rest = turn.text.partition(" ")
        turn.memory["last"] = turn.text
        if command == "buy":
            await turn.step("quote", self.quote, rest)
            await turn.step("reserve", self.reserve)
            return f"paid {await turn.step('charge', self.charge, 10)}"
        if command == "haggle":  # A change of the price makes the replay disagree with its record.
            await turn.step("offer", self.quote, self.price)
            return (await turn.ask("Deal?")).text
        if command == "steer":
            heard = [message.text for message in await turn.inbox(wait=True)]
            await turn.step("charge", self.charge, 10)
            return " ".join([*heard, *(message.text for message in await turn.inbox())])
        if command == "callback":
            return (await (await turn.callback("paid")).wait()).text
        if command == "sleep":
            await turn.sleep(3600)
        if command == "hang":
            self.hanging += 1
            try:
                await trio.sleep_forever()
            finally:
                self.hanging -= 1
        if command == "long":
            async with turn.artifact() as answer:
                for _ in range(300):
                    await answer.write(rest)
        return {"ask": Ask("Which?"), "wait": Wait()}.get(command, turn.text)


async def row_of(admin, task_id, **wanted):
    """The task's row, once it has the wanted fields."""
    with trio.fail_after(30):
        while True:
            row = (await admin.show(task_id)).row
            if all(getattr(row, name) == value for name, value in wanted.items()):
                return row
            await trio.sleep(0.02)
