"""An agent with metrics, traces and logs, all set up from Python.

pip install ".[otel,prometheus]"
python docs/examples/observed.py
"""

import logging

import trio
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

from a2a_actors import Agent, PrometheusMetrics, Turn, add_task_ids, open_runtime

logger = logging.getLogger("shout")
tracer = trace.get_tracer("shout")


async def shout(turn: Turn) -> str:
    with tracer.start_as_current_span("raise the voice"):  # a child of the turn's span
        logger.info("Shouting %d characters.", len(turn.text))  # with the task's id
        return turn.text.upper()


agent = Agent(shout, name="Shout", description="Says it louder")


async def main() -> None:
    handler = logging.StreamHandler()
    handler.addFilter(add_task_ids)
    logging.basicConfig(level="INFO", handlers=[handler], format="%(task_id)s %(name)s: %(message)s")

    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter()))
    trace.set_tracer_provider(provider)

    metrics = PrometheusMetrics()
    async with open_runtime(agent, metrics=metrics, tracing=True) as runtime:
        await runtime.send("hello")
        print(metrics.page().decode())  # or: await serve(runtime, metrics_page=metrics.page)


if __name__ == "__main__":
    trio.run(main)
