"""A span for each operation. A runtime without tracing has a plain `Service`, and runs none of this."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar, TypeVarTuple, final

from ..actors.subscriber import Subscriber
from ..actors.task.messages import Request
from ..protocol.log import TaskLog
from ..protocol.requests import Operation, SendMessageRequest
from .caller import Call
from .service import Service

if TYPE_CHECKING:
    from ..observability.otel import Tracer

T = TypeVar("T")
Args = TypeVarTuple("Args")


async def in_span(tracer: "Tracer", method: str, operate: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
    with tracer.request(method, ()):
        return await operate(*args)


@final
class TracedService(Service):
    tracer: "Tracer"

    async def handle(self, operation: Operation, request: Any, call: Call) -> bytes | Subscriber:
        with self.tracer.request(operation.method, call.trace) as span:
            result = await super().handle(operation, request, call)
            if isinstance(result, Subscriber):
                span.goes_on = True
                result.when_ended(span.end)
            return result

    async def resume(self, request: SendMessageRequest, key: str) -> TaskLog:
        return await in_span(self.tracer, "Resume", super().resume, request, key)

    # Every operation on a task passes one of these two.

    def _check_task_id(self, task_id: str) -> None:
        super()._check_task_id(task_id)
        self.tracer.request_is_about(task_id)

    async def _answer(self, task_id: str, request: Request) -> Any:
        self.tracer.request_is_about(task_id)
        return await super()._answer(task_id, request)
