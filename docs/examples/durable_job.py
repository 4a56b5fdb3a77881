"""Starts a job elsewhere, and waits for that system to call back."""

from a2a_actors import Agent, Fail, Turn

DAY = 24 * 3600


async def submit(scene: str, notify_url: str) -> None:
    """Stands for a request to a render farm."""
    print(f"When {scene} is done: curl -d renders/1.mp4 -H 'Content-Type: text/plain' {notify_url}")


async def render(turn: Turn) -> str | Fail:
    callback = await turn.callback("render")
    await turn.step("submit", submit, turn.text, callback.url, retries=3)
    try:
        result = await callback.wait(timeout=DAY)
    except TimeoutError:
        return Fail("The farm did not answer within a day.")
    return f"{turn.text} is at {result.text}"


agent = Agent(render, name="Render", description="Renders scenes", durable=True, loop="asyncio")
