"""python -m tests.simulation: run many seeds, or replay one with its trace."""

import sys
import time

import click

from tests.simulation.durable.world import DurableWorld
from tests.simulation.world import World, simulate


@click.command()
@click.option("--seeds", default=1000, show_default=True, help="How many seeds to run.")
@click.option("--first", default=0, show_default=True, help="The first of them.")
@click.option("--replay", type=int, help="Run this seed alone, and print all that happens.")
@click.option("--durable", is_flag=True, help="With durable agents.")
def main(seeds, first, replay, durable):
    kind, command = (
        (DurableWorld if durable else World),
        "python -m tests.simulation" + " --durable" * durable,
    )
    if replay is not None:
        world = simulate(replay, kind)
        print(world.setting, *world.model.scripts.items(), world.story(), sep="\n")
        sys.exit(world.violation is not None)
    failed = turns = 0
    for seed in range(first, first + seeds):
        world = simulate(seed, kind)
        turns += len(world.model.turns)
        if world.violation:
            failed += 1
            print(f"{world.violation[0]}: {command} --replay {seed}", flush=True)
    print(f"{seeds} seeds, {turns} turns, {failed} failed, {time.process_time():.0f} s of CPU time")
    sys.exit(failed > 0)


if __name__ == "__main__":
    main()
