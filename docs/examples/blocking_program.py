"""An agent, its server and its client, with no `async` anywhere."""

from a2a_actors import Agent, BlockingTurn, connect_blocking, open_blocking_runtime


def count(turn: BlockingTurn) -> None:
    turn.status("Counting")
    with turn.artifact() as out:
        for number in range(int(turn.text)):
            turn.sleep(0.01)
            out.write(f"{number} ")


agent = Agent(count, name="Counter", description="Counts slowly")

if __name__ == "__main__":
    with open_blocking_runtime(agent) as runtime, runtime.serving(port=0) as url:
        print(runtime.send("2").text)
        with connect_blocking(url) as remote, remote.stream("3") as events:
            for event in events:
                print(event.text, end="")
