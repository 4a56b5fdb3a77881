from itertools import product

from a2a_actors.protocol.lifecycle import MOVES, NEW, Phase, Trigger, next_stage
from a2a_actors.protocol.types import TaskState

STAGES = {NEW, *MOVES.values(), *(stage for stage, _ in MOVES)}


def test_every_pair_of_stage_and_trigger():
    for (phase, state), trigger in product(STAGES, Trigger):
        if phase is Phase.FINISHED:
            allowed = False
        elif trigger is Trigger.MESSAGE:
            allowed = phase is Phase.NEW or state.is_parked
        elif trigger is Trigger.RESUME:
            allowed = phase is Phase.RESTING and state is not TaskState.INPUT_REQUIRED
        elif trigger is Trigger.WAKE:
            allowed = phase is Phase.RESTING
        elif trigger in (Trigger.FAIL, Trigger.CANCEL):
            allowed = phase is not Phase.NEW
        else:
            allowed = phase is Phase.RUNNING
        assert (next_stage(phase, state, trigger) is not None) == allowed, (phase, state, trigger)


def test_phases_and_states_agree_on_what_is_finished():
    assert all((stage.phase is Phase.FINISHED) == stage.state.is_finished for stage in STAGES)
    assert {stage.state for stage in STAGES} == set(TaskState)
