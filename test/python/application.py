"""A support agent on the real Python runtime, which saver.test.ts drives with one JSON line for each order.

An order may name a `pause`: the first time that it gets there, it says so and waits for a line.
"""

import asyncio
import json
import operator
import os
import sys
import threading
from typing import Annotated, TypedDict

from coldthread import ColdthreadError, RehydratingSaver
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt
from table_saver import TableSaver

pauses = {}
calls = []
talking = threading.Lock()


def reach(point):
    calls.append(point)
    with talking:
        if pauses.pop(point, None):
            print(json.dumps({"paused": point}), flush=True)
            sys.stdin.readline()


class State(TypedDict, total=False):
    messages: Annotated[list, operator.add]
    # Written on the first turn only, so later checkpoints depend on an old blob.
    notes: dict


class Approval(TypedDict, total=False):
    asked: str
    answer: str


def draft(state):
    return {} if state.get("notes") else {"notes": {"first": state["messages"][0]}}


def ask(state):
    return {"answer": interrupt("Approve?") if "refund" in state["asked"] else "none needed"}


approval = StateGraph(Approval).add_node(ask).add_edge(START, "ask").compile()


def approve(state):
    answer = approval.invoke({"asked": state["messages"][-1]})["answer"]
    reach("node")  # After the turn's last read, so that only its writes can notice a sweep.
    return {"messages": [f"approval: {answer}"]}


agent = StateGraph(State).add_sequence([draft, approve]).add_edge(START, "draft")
tables = TableSaver(sys.argv[1], reach)
savers = {}


def saver_for(order):
    key = json.dumps([order["options"], order.get("inMemory")])
    if key not in savers:
        savers[key] = RehydratingSaver(InMemorySaver() if order.get("inMemory") else tables, **order["options"])
    return savers[key]


def durability_of(order):
    """LangGraph's default, unless a sweep must find no write in flight."""
    return "sync" if order.get("pause") else "async"


def run_sync(order, saver, graph, config, given):
    match order["do"]:
        case "say" | "answer":
            return graph.invoke(given, config, durability=durability_of(order))["messages"]
        case "state":
            return graph.get_state(config).values
        case "history":
            return len([*graph.get_state_history(config)])
        case "delete":
            return saver.delete_thread(order["thread"])
        case "put":
            return saver.put(config, empty_checkpoint(), {}, {})


async def run_async(order, saver, graph, config, given):
    match order["do"]:
        case "say" | "answer":
            return (await graph.ainvoke(given, config, durability=durability_of(order)))["messages"]
        case "state":
            return (await graph.aget_state(config)).values
        case "history":
            return len([state async for state in graph.aget_state_history(config)])
        case "delete":
            return await saver.adelete_thread(order["thread"])
        case "put":
            return await saver.aput(config, empty_checkpoint(), {}, {})


def forbid_network_on_the_loop(event, _args):
    if event in ("socket.connect", "http.client.send") and asyncio._get_running_loop():
        raise AssertionError("The event loop was blocked")


def in_child(work):
    """Whether a forked child can do the work."""
    if not (child := os.fork()):
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def carry_out(order):
    saver = saver_for(order)
    config = {"configurable": {"thread_id": order["thread"], "checkpoint_id": order.get("checkpoint")}}
    if not order.get("checkpoint"):
        del config["configurable"]["checkpoint_id"]
    given = Command(resume=order["text"]) if order["do"] == "answer" else {"messages": [order.get("text")]}
    arguments = (order, saver, agent.compile(checkpointer=saver), config, given)

    def work():
        return asyncio.run(asyncio.wait_for(run_async(*arguments), 45)) if order["async"] else run_sync(*arguments)

    return in_child(work) if order.get("fork") else work()


sys.addaudithook(forbid_network_on_the_loop)
while line := sys.stdin.readline():
    order = json.loads(line)
    calls.clear()
    pauses = {order.get("pause"): True}
    try:
        answer = {"value": carry_out(order), "calls": sum(point != "node" for point in calls)}
    except ColdthreadError as error:
        answer = {"error": {"message": str(error), "code": error.code, "retryable": error.retryable}}
    print(json.dumps(answer), flush=True)
