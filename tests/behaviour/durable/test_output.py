"""Output appears once, in the task and for a client that applies every event."""

import pytest
import trio

from a2a_actors import StepFailed
from tests.behaviour.durable.helpers import applied, fleet_of, until_working


async def write_slowly(out, chunks):
    for chunk in chunks:
        await out.write(chunk)
        await trio.sleep(1)


async def take_notes(turn):
    await write_slowly(turn.artifact("notes"), ["x", {"y": 1}, "z"])


async def story(turn):
    await turn.status("Thinking")
    async with turn.artifact("answer") as out:
        await write_slowly(out, ["Once ", "upon "])
        await turn.step("model", write_slowly, out, ["a ", "time"])
        await turn.status("Nearly")
        await turn.step("tool", take_notes, turn)
        await write_slowly(out, ["."])


@pytest.mark.parametrize("seconds", [0.5 + each for each in range(8)])
@pytest.mark.parametrize("stop", ["crash", "deploy"])
async def test_a_replay_sends_nothing_that_was_sent(autojump_clock, stop, seconds):
    async with fleet_of(story, shutdown_grace=0.2) as fleet:
        clean = await fleet.runtime.send("go")
        task_id = await until_working(fleet.runtime, seconds=seconds)
        task = await (await getattr(fleet, stop)()).wait(task_id)
        assert await applied(fleet.runtime, task_id) == await applied(fleet.runtime, clean.id)
    assert [each.parts for each in task.artifacts] == [each.parts for each in clean.artifacts]
    assert [message.text for message in task.history] == [message.text for message in clean.history]


@pytest.mark.parametrize(
    ("again", "sent"),
    [(["Hel", "lo"], "Hello"), (["H", "ello"], "Hello"), (["Hi"], "HelHi"), (["H"], "HelH")],
)
async def test_a_step_that_is_run_again_goes_on_or_replaces_its_output(autojump_clock, again, sent):
    async def behaviour(turn):
        async def model():
            async with turn.artifact() as out:
                await write_slowly(out, ["Hel", "p"] if turn.attempt == 1 else again)

        await turn.step("model", model)

    async with fleet_of(behaviour) as fleet:
        task_id = await until_working(fleet.runtime)
        task = await (await fleet.crash()).wait(task_id)
        assert await applied(fleet.runtime, task_id) == (["".join(again)], sent)
    assert [artifact.text for artifact in task.artifacts] == ["".join(again)]


async def test_what_a_failed_attempt_wrote_is_taken_back(autojump_clock):
    tries = []

    async def behaviour(turn):
        async def model(out, succeeds_at):
            tries.append(succeeds_at)
            await (out or turn.artifact()).write(f"try {tries.count(succeeds_at)}")
            await trio.sleep(1)
            if tries.count(succeeds_at) < succeeds_at:
                raise ConnectionError

        async with turn.artifact() as out:
            await out.write("Answer: ")
            await turn.step("model", model, out, 2, retries=1)
            for target in (out, None):
                with pytest.raises(StepFailed):
                    await turn.step("hopeless", model, target, 9)
            await out.write(".")

    async with fleet_of(behaviour) as fleet:
        task = await fleet.runtime.send("go")
        assert (await applied(fleet.runtime, task.id))[0] == ["Answer: try 2."]
    assert [artifact.text for artifact in task.artifacts] == ["Answer: try 2."]


async def test_a_behaviour_without_steps_starts_again_and_its_output_is_replaced(autojump_clock):
    async def behaviour(turn):
        await write_slowly(turn.artifact(f"draft {turn.attempt}"), [f"run {turn.attempt}", "."])

    async with fleet_of(behaviour) as fleet:
        task_id = await until_working(fleet.runtime)
        task = await (await fleet.crash()).wait(task_id)
        assert (await applied(fleet.runtime, task_id))[0] == ["run 2."]
    assert [artifact.text for artifact in task.artifacts] == ["run 2."]


async def test_an_artifact_stays_open_across_a_question(autojump_clock):
    async def behaviour(turn):
        async with turn.artifact() as out:
            await out.write("Dear ")
            await out.write((await turn.ask("To whom?")).text)

    async with fleet_of(behaviour) as fleet:
        task = await fleet.runtime.send("go")
        task = await (await fleet.crash()).send("Ann", task_id=task.id)
        assert await applied(fleet.runtime, task.id) == (["Dear Ann"], "Dear Ann")


async def test_an_artifact_that_is_rewritten_does_not_go_back_in_a_replay(autojump_clock):
    async def behaviour(turn):
        for version in ("one", "two", "three"):
            await turn.artifact(artifact_id="plan").write(version, last=True)
            await trio.sleep(1)

    async with fleet_of(behaviour) as fleet:
        task_id = await until_working(fleet.runtime, seconds=1.5)
        await (await fleet.crash()).wait(task_id)
        assert await applied(fleet.runtime, task_id) == (["three"], "onetwothree")
