"""An agent that writes to standard output in every way and at every time that it can."""

import atexit
import os
import subprocess
import sys
from pathlib import Path

import trio

from a2a_actors import Agent, Ask, Fail, NeedAuth, Part

print("noise at import")
atexit.register(print, "noise at exit")

FILES = [
    Part(raw=b"\x89PNG", media_type="image/png"),
    Part(raw=b"RIFF", media_type="audio/wav"),
    Part(raw=b"\x00\xff", media_type="application/pdf", filename="a b/c.pdf"),
    Part(url="https://files.example/x.csv", filename="x.csv"),
]


async def behave(turn):
    command, _, argument = turn.text.partition(" ")
    match command:
        case "noise":
            print("noise from print", end="")
            os.write(1, b"noise from a descriptor")
            subprocess.run([sys.executable, "-c", "print('noise from a child', end='')"], check=True)
            return f"read {sys.stdin.read()!r}"
        case "book":
            return Ask("Which day?", then=booked)
        case "again":
            return Ask("Again?")
        case "login":
            return NeedAuth("Log in")
        case "files":
            return FILES
        case "work":  # until the file exists
            await turn.status("Digging")
            try:
                while not Path(argument).exists():
                    await trio.sleep(0.02)
            except trio.Cancelled:
                Path(f"{argument}.cancelled").touch()
                raise
            return "dug"
    return Fail("No such command")


async def booked(turn):
    return f"Booked for {turn.text} after {len(await turn.conversation())} messages"


agent = Agent(behave, name="Noisy one", description="Prints a lot", behaviours={"booked": booked})
