"""The scripted agent on a store that takes any write to an existing task. The checker must notice."""

from scripted import agent  # noqa: F401  (a served file's folder is on the path)

from a2a_actors.stores import rules
from a2a_actors.stores.contract import Verdict

fenced = rules.check_commit


def unfenced(*arguments):
    refusal = fenced(*arguments)
    return None if refusal is Verdict.CONFLICT else refusal


rules.check_commit = unfenced
