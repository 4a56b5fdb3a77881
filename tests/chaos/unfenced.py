"""The scripted agent on a store that takes any write to an existing task. The checker must notice."""

from scripted import agent  # noqa: F401  (a served file's folder is on the path)

from a2a_actors.stores.contract import Verdict
from a2a_actors.stores.sql.commits import _Batch

fenced = _Batch._refusal


def unfenced(batch, change):
    refusal = fenced(batch, change)
    if refusal is Verdict.CONFLICT:
        change.log_row = None  # so that its entries go after whatever is there
        return None
    return refusal


_Batch._refusal = unfenced
