"""Python's side of wrapper.ts: it times one turn for each JSON line."""

import asyncio
import json
import sys
import time
from contextlib import AsyncExitStack
from typing import Annotated, TypedDict

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.graph import START, MessagesState, StateGraph
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool

from coldthread import RehydratingSaver

options = json.loads(sys.argv[1])
is_async = options["style"] == "async"


class DeltaState(TypedDict):
    messages: Annotated[list, DeltaChannel(lambda known, writes: [*known, *(m for write in writes for m in write)])]


def node(message):
    async def async_node(_):
        return {"messages": [message()]}

    return async_node if is_async else lambda _: {"messages": [message()]}


def one_tool_agent(checkpointer, state):
    nodes = {
        "plan": node(lambda: AIMessage("", tool_calls=[{"id": "1", "name": "search", "args": {}}])),
        "search": node(lambda: ToolMessage("found " * 50, tool_call_id="1")),
        "answer": node(lambda: AIMessage("answer " * 50)),
    }
    return StateGraph(state).add_sequence([*nodes.items()]).add_edge(START, "plan").compile(checkpointer)


async def open_saver(stack):
    if not is_async:
        return stack.enter_context(PostgresSaver.from_conn_string(options["databaseUrl"]))
    settings = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
    pool = AsyncConnectionPool(options["databaseUrl"], kwargs=settings, open=False)
    return AsyncPostgresSaver(await stack.enter_async_context(pool))


async def main():
    async with AsyncExitStack() as stack:
        saver = await open_saver(stack)
        graphs = [
            {"plain": one_tool_agent(each, MessagesState), "DeltaChannel": one_tool_agent(each, DeltaState)}
            for each in (saver, RehydratingSaver(saver, **options["serve"]))
        ]
        for line in sys.stdin:
            turn = json.loads(line)
            graph = graphs[turn["wrapped"]][turn["channel"]]
            given = {"messages": [HumanMessage("question")]}, {"configurable": {"thread_id": turn["thread"]}}
            start = time.perf_counter()
            if is_async:
                await graph.ainvoke(*given, context={"user_id": "u42"})
            else:
                graph.invoke(*given, context={"user_id": "u42"})
            print(json.dumps({"value": 1000 * (time.perf_counter() - start)}), flush=True)


asyncio.run(main())
