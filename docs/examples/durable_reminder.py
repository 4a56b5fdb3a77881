"""A reminder, written with no async at all."""

from a2a_actors import Agent, BlockingTurn

DAY = 24 * 3600


def send_email(to: str, text: str) -> None:
    """Stands for your mail service."""
    print(f"To {to}: {text}")


def remind(turn: BlockingTurn) -> str:
    turn.status("I will remind you tomorrow.")
    turn.sleep(DAY)
    turn.step("email", send_email, turn.caller, turn.text, retries=5)
    return "Reminded."


agent = Agent(remind, name="Reminder", description="Reminds you tomorrow", durable=True)
