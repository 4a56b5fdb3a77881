"""A refund that waits up to a week for approval, through any number of restarts.

a2a-actors serve docs/examples/approval.py --store sqlite:///refunds.db
a2a-actors send localhost:8000 --data '{"order": "A-17", "cents": 4200}'
a2a-actors send localhost:8000 --task TASK_ID yes
"""

from dataclasses import dataclass

from a2a_actors import Agent, Ask, Reject, Turn

WEEK = 7 * 24 * 3600


@dataclass
class Refund:
    order: str
    cents: int

    def __str__(self) -> str:
        return f"{self.cents / 100:.2f} for order {self.order}"


def ask_about(refund: Refund) -> Ask:
    return Ask(f"Refund {refund}? Answer yes or no.", state=refund, then=decide, timeout=WEEK)


async def request(turn: Turn) -> Ask:
    return ask_about(turn.data(Refund))


async def decide(turn: Turn[Refund]) -> str | Reject | Ask:
    match turn.text.strip().lower():
        case "yes":
            return f"Refunded {turn.state}."  # pay here: a turn never runs twice
        case "no":
            return Reject("The refund was declined.")
        case _:
            return ask_about(turn.state)


# The store holds the name "decide", so the function can be renamed while tasks are parked.
agent = Agent(
    request, name="Refunds", description="Refunds orders once approved", behaviours={"decide": decide}
)
