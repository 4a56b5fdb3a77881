"""The store contract as tests. pytest is needed to run them, and not to import this."""

from importlib import import_module

from .commits import CommitRules
from .files import FileRules
from .push import PushRules
from .reads import ReadRules


class StoreContract(CommitRules, ReadRules, PushRules, FileRules):
    """Checks a `Store`, under pytest and pytest-trio, on the real clock.

    Subclass it as `TestSomething`, with a fixture `store` that gives each test an empty store.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        import_module("pytest").mark.trio(cls)
