"""What every agent here does, ours and theirs. The last word with a # in a message picks the behaviour."""

import asyncio
import re
import threading
from dataclasses import dataclass, field

from a2a_actors import Agent, Ask, Fail, Part

PLAIN = "Hello there."
# A blank or a newline between tokens shows, and so does a repeated token that is taken for a duplicate.
TOKENS = ("Un", "believ", "able", ": ha", "ha", "ha", " ", "na", "ïve 🙂", "\nEnd", ".")
QUESTION = "Which colour?"
REASON = "The oven is cold."
FILE = b"eleven pears"
FILE_URL = "https://files.invalid/pears.pdf"  # never fetched
MEDIA_TYPE = "application/pdf"

is_hanging = threading.Event()
was_stopped = threading.Event()


@dataclass
class Reply:
    """What the user of a client gets to see."""

    text: str
    has_failed: bool = False
    files: list = field(default_factory=list)  # each one's bytes or URL


def command_in(text):
    return "".join(re.findall(r"#(plain|stream|ask|fail|read|draw|recall|hang)\b", text)[-1:])


async def tokens(said, files=()):
    """A scripted model's answer, given all that the user has said and the content or URL of their files."""
    match command_in(said[-1]):
        case "plain":
            yield PLAIN
        case "stream":
            for token in TOKENS:
                yield token
                await asyncio.sleep(0.03)
        case "fail":
            raise RuntimeError(REASON)
        case "read":
            yield "I got it." if any(file in (FILE, FILE_URL) for file in files) else f"I got {files}."
        case "recall":
            yield "I remember." if "#plain" in "".join(said) else "I forget."
        case "hang":
            yield "Wait"
            is_hanging.set()
            try:
                for _ in range(100):  # A framework that cancels between tokens needs some to come.
                    await asyncio.sleep(0.05)
                    yield "."
            except (asyncio.CancelledError, GeneratorExit):
                was_stopped.set()
                raise
        case _:
            yield f"You chose {said[-1]}."


async def whole(pieces):
    return "".join([piece async for piece in pieces])


async def follow_script(turn):
    match command_in(turn.text):
        case "ask":
            return Ask(QUESTION, then=take_answer)
        case "fail":
            return Fail(REASON)
        case "draw":
            return Part(raw=FILE, filename="pears.pdf", media_type=MEDIA_TYPE)
        case "plain":
            return PLAIN
        case "":
            return "Nobody asked."
    said = [message.text for message in await turn.conversation()]
    await turn.status("Thinking")
    await asyncio.sleep(0.3)  # so that heartbeats come too
    await turn.stream(tokens([*said, turn.text], [file.raw or file.url for file in turn.files]))
    return None


async def take_answer(turn):
    return await whole(tokens([turn.text]))


agent = Agent(
    follow_script, name="Scripted", description="Follows the script", behaviours=[take_answer], loop="asyncio"
)
