"""The twin of application.mjs. PYTHONPATH decides which `coldthread` it imports."""

import json
import operator
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, TypedDict

from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.graph import START, StateGraph

from coldthread import RehydratingSaver


class State(TypedDict):
    said: Annotated[list, operator.add]


def carry_out(action, thread, text=None):
    config = {"configurable": {"thread_id": thread}}
    if action == "say":
        return graph.invoke({"said": [text]}, {**config, "metadata": {"user_id": thread.split("/")[0]}})["said"]
    if action == "turns":
        return sum(state.metadata["source"] == "input" for state in graph.get_state_history(config))
    if action == "delete":
        graph.checkpointer.delete_thread(thread)
    return graph.get_state(config).values.get("said", [])


def answer(order):
    reply = {"id": order.pop("id")}
    try:
        reply["value"] = carry_out(**order)
    except Exception as error:
        reply["error"] = repr(error)
    os.write(1, f"{json.dumps(reply)}\n".encode())


with PostgresSaver.from_conn_string(os.environ["DATABASE_URL"]) as saver, ThreadPoolExecutor(8) as threads:
    saver.setup()
    builder = StateGraph(State).add_node("reply", lambda _: {"said": ["ok"]}).add_edge(START, "reply")
    graph = builder.compile(checkpointer=RehydratingSaver(saver))
    print("{}", flush=True)
    for line in sys.stdin:
        threads.submit(answer, json.loads(line))
