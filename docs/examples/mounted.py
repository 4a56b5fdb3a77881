"""An agent inside a FastAPI app.

pip install fastapi uvicorn
uvicorn --app-dir docs/examples mounted:app
a2a-actors send localhost:8000/agent/.well-known/agent-card.json hello
"""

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
