"""The agent that the page is tested against. A message is a command and its argument."""

import base64
import json
from itertools import count

import trio

from a2a_actors import Agent, Part, Turn

HOSTILE = (
    '<img src="/leak" onerror="window.ran=1"><script>window.ran=1</script>'
    "<link rel=stylesheet href=/leak>'\"`${window.ran=1}&amp;\u202e🙂"
)
PIXEL = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
)
SVG = b'<svg xmlns="http://www.w3.org/2000/svg" onload="window.ran=1"><image href="/leak"/></svg>'

_runs = count(1)
_broken = set()


async def _number(label: str) -> str:
    return f"{label} run {next(_runs)}"


async def _fails_once(text: str) -> str:
    if text not in _broken:
        _broken.add(text)
        raise ValueError(f"secret-cause {text}")
    return "mended"


async def desk(turn: Turn):
    command, _, rest = turn.text.partition(" ")
    match command:
        case "echo":
            return rest
        case "ask":
            answer = await turn.ask(rest, timeout=1 if rest == "quick?" else None)
            return f"Got {answer.text}"
        case "steps":
            first = await turn.step(f"fetch {rest}", _number, rest)
            await turn.step("charge", _fails_once, rest)
            return first
        case "drift":  # A replay gives its step another argument, which holds the task.
            await turn.step(rest, _number, str(next(_runs)))
            await turn.ask("go on?")
        case "count":
            async with turn.artifact() as artifact:
                for number in range(int(rest)):
                    await artifact.write(f"#{number}")
            await turn.status("counted")
            await trio.sleep_forever()
        case "steer":
            await turn.status("listening")
            return f"Steered by {(await turn.inbox(wait=True))[0].text}"
        case "large":
            return rest * (5_000_000 // len(rest))
        case "parts":
            async with turn.artifact() as artifact:
                for chunk in ([Part(text="Total: 1"), Part(text="2 it")], "em", "s"):
                    await artifact.write(chunk)
        case "files":
            return [
                Part(raw=PIXEL, filename="dot.png", media_type="image/png"),
                Part(raw=SVG, filename=HOSTILE, media_type="image/svg+xml"),
                Part(url="http://127.0.0.1:1/leak.png", media_type="image/png"),
                Part(url="javascript:window.ran=1", media_type=HOSTILE),
            ]
        case "hostile":
            await turn.status(HOSTILE)
            async with turn.artifact(HOSTILE) as artifact:
                await artifact.write([Part(text=HOSTILE), Part(data={HOSTILE: HOSTILE})])
        case "sizes":
            sizes = {}
            for part in turn.files:
                async with turn.open(part) as file:
                    sizes[part.filename] = file.size
            return json.dumps(sizes)
        case _:
            return turn.message.parts
    return None


agent = Agent(desk, name="Desk", description=HOSTILE, durable=True, inbox=True)
without_inbox = Agent(desk, name=HOSTILE, description="It cannot be steered", durable=True)
