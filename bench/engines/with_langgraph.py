"""LangGraph in threads, with `durability="sync"`, so that each step is stored before the next."""

import os
import sqlite3
from typing import Any, TypedDict
from uuid import uuid4

from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, StateGraph
from psycopg.rows import dict_row
from psycopg_pool import ConnectionPool

from bench.engines.trial import AT_ONCE, run_in_threads, store_url


class State(TypedDict):
    number: int
    steps: int


def add_one(state: State) -> dict[str, int]:
    return {"number": state["number"] + 1}


def open_saver(url: str) -> Any:
    if url.startswith("sqlite"):
        return SqliteSaver(sqlite3.connect(url.removeprefix("sqlite:///"), check_same_thread=False))
    options = {"autocommit": True, "row_factory": dict_row}
    pool: Any = ConnectionPool(url, min_size=4, max_size=AT_ONCE, kwargs=options, open=True)
    return PostgresSaver(pool)


def main() -> None:
    os.environ["LANGSMITH_TRACING"] = "false"
    saver = open_saver(store_url())
    saver.setup()
    builder = StateGraph(State).add_node(add_one).add_edge(START, "add_one")
    builder.add_conditional_edges("add_one", lambda s: END if s["number"] == s["steps"] else "add_one")
    graph = builder.compile(checkpointer=saver)

    def count(steps: int) -> int:
        config: Any = {"configurable": {"thread_id": uuid4().hex}, "recursion_limit": steps + 1}
        return int(graph.invoke({"number": 0, "steps": steps}, config, durability="sync")["number"])

    run_in_threads(count)
    saver.conn.close()


if __name__ == "__main__":
    main()
