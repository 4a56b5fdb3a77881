"""An operator's hold on a whole SQL store, live or stopped. It runs no turns and needs no agent code."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from itertools import count
from typing import TYPE_CHECKING, final

from msgspec import json

from ..behaviour.agent import Agent
from ..behaviour.turn import Turn
from ..limits import HandlerLimits
from ..protocol.errors import A2AError, InvalidParams, TaskNotFound, Unavailable
from ..runtime.embedded import Runtime
from ..runtime.lifespan import open_runtime
from ..stores.search import Selection
from ..stores.urls import open_existing
from .describe import exported_task
from .reports import Erased, Exported, ExportedBlock, ExportedFile, ExportedMemory, ScopeCount
from .task_admin import TaskAdmin

if TYPE_CHECKING:
    from ..stores.sql.store import SqlStore

# An operator would rather wait than fail. The agent's own limits are not known here.
_LIMITS = HandlerLimits(store_timeout=30, max_task_size=2**40, max_id_length=2**20)


@final
class Admin(TaskAdmin):
    """Made by `open_admin`."""

    def __init__(self, runtime: Runtime, store: "SqlStore") -> None:
        super().__init__(runtime)
        self._sql = store

    async def agent_name(self) -> str | None:
        """None if no agent has claimed the store."""
        with _store_errors():
            return await self._sql.agent_name()

    async def rename_agent(self, name: str) -> str | None:
        """Give the store to the agent of this name. Returns the name that it had, if any."""
        if not name.strip():
            raise InvalidParams("An agent's name cannot be empty.")
        with _store_errors():
            return await self._sql.rename_agent(name)

    async def count(
        self, *, caller: str | None = None, tenant: str | None = None, context_id: str | None = None
    ) -> tuple[ScopeCount, ...]:
        """Whose tasks `export` and `erase` would take, and how many of each. The most come first."""
        with _store_errors():
            counts = await self._sql.user_data.count_tasks(_selection(caller, tenant, context_id))
        rows = (ScopeCount(scope.tenant, scope.caller, tasks) for scope, tasks in counts.items())
        return tuple(sorted(rows, key=lambda row: (-row.tasks, row.tenant, row.caller)))

    async def export(
        self, *, caller: str | None = None, tenant: str | None = None, context_id: str | None = None
    ) -> AsyncIterator[Exported]:
        """Tasks, then the memory of contexts, then files. It holds one of them at a time."""
        selection, data, files = _selection(caller, tenant, context_id), self._sql.user_data, self._sql.files
        with _store_errors():
            for task_id in await data.task_ids(selection):
                with suppress(TaskNotFound):  # It has been deleted meanwhile.
                    yield exported_task(*await self._read(task_id))
            async for scope, context, memory in data.memories(selection):
                yield ExportedMemory(scope.tenant, scope.caller, context, json.decode(memory))
            for file_id in await data.file_ids(selection):
                if file := await files.get(file_id):
                    owner = file.scope.tenant, file.scope.caller
                    yield ExportedFile(*owner, file_id, file.name, file.media_type, file.size)
                    for number in count():
                        if (block := await files.block(file_id, number)) is None:
                            break
                        yield ExportedBlock(file_id, block)

    async def erase(
        self,
        *,
        caller: str | None = None,
        tenant: str | None = None,
        context_id: str | None = None,
        vacuum: bool | None = None,
    ) -> Erased:
        """Delete all that matches every name given, and stop its turns. If it fails, repeat it.

        On SQLite, only a vacuum removes the last stray bytes, and others' writes wait while it runs. With
        None, a store is vacuumed if it is small enough for them to wait that out.
        """
        selection = _selection(caller, tenant, context_id)
        with _store_errors():
            tasks = await self._sql.user_data.erase(selection)
        with _store_errors(f"{tasks:,} tasks are erased, but their bytes are not wiped yet"):
            return Erased(tasks, await self._sql.user_data.wipe(vacuum=vacuum))


def _selection(caller: str | None, tenant: str | None, context_id: str | None) -> Selection:
    if caller is tenant is context_id is None:
        raise InvalidParams("Name a caller, a tenant or a context.")
    return Selection(tenant=tenant, caller=caller, context_id=context_id)


@contextmanager
def _store_errors(what: str = "The store failed") -> Iterator[None]:
    try:
        yield
    except A2AError:
        raise
    except Exception as error:
        raise Unavailable(f"{what}: {str(error).rstrip('.')}. Try again.") from error


async def _never_runs(turn: Turn) -> None:
    raise AssertionError("An admin runs no turns.")


@asynccontextmanager
async def open_admin(store: str, *, upgrade: bool = False) -> AsyncIterator[Admin]:
    """Operate the SQLite or PostgreSQL store at this URL. The replicas that serve it notice what is done.

    A store of an older format is refused without `upgrade`, since upgrading stops the runtimes that use it.
    """
    # What is stored for a durable agent suits any other too.
    stand_in = Agent(_never_runs, name="Admin", description="Stands in for the store's agent", durable=True)
    async with (
        open_existing(store, _LIMITS, upgrade=upgrade) as opened,
        open_runtime(stand_in, store=opened, limits=_LIMITS, run_turns=False) as runtime,
    ):
        yield Admin(runtime, opened)
