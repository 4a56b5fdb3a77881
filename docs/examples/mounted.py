"""An agent inside a FastAPI app: uvicorn mounted:app"""

from fastapi import FastAPI

from a2a_actors import Agent, AsgiApp, Turn


async def shout(turn: Turn) -> str:
    return turn.text.upper()


agent_app = AsgiApp(Agent(shout, name="Shout", description="Says it louder"))

app = FastAPI(lifespan=agent_app.lifespan)
app.mount("/agent", agent_app)


@app.get("/louder")
async def louder(text: str) -> str:
    return (await agent_app.runtime.send(text)).text
