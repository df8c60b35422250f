"""The graphs of applications.ts on the Python runtime, driven with one JSON line for each order."""

import json
import operator
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from itertools import count
from typing import Annotated, Any, TypedDict

import psycopg
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, RemoveMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.graph import START, StateGraph, add_messages
from langgraph.graph.message import REMOVE_ALL_MESSAGES, _messages_delta_reducer
from langgraph.pregel import Pregel
from langgraph.types import Command, Overwrite, interrupt
from psycopg.rows import dict_row

Json = dict[str, Any]

saver = PostgresSaver(psycopg.connect(json.loads(sys.argv[1])["databaseUrl"], autocommit=True, row_factory=dict_row))
saver.setup()
numbers = count(1)
out_of_order = False


class OutOfOrder(Exception):
    pass


def newest_first(state: list, writes: list[list]) -> list:
    return [message for write in reversed(writes) for message in reversed(write)] + state


CHANNELS = {
    "plain": add_messages,
    "appending": operator.add,
    "keyed": add_messages,
    "delta": DeltaChannel(_messages_delta_reducer, snapshot_frequency=5),
    "keyed delta": DeltaChannel(_messages_delta_reducer, snapshot_frequency=5),
    "own reducer": DeltaChannel(newest_first, snapshot_frequency=5),
}


def key_of(kind: str) -> str:
    return "chat" if kind.startswith("keyed") else "messages"


def desk(kind: str) -> Pregel:
    key = key_of(kind)
    state_type = TypedDict("State", {key: Annotated[list, CHANNELS[kind]], "verb": str})

    def says(text: str) -> Json:
        return {key: [AIMessage(f"{text} #{next(numbers)}.")]}

    def pay(state: Json) -> Json:
        if out_of_order:
            raise OutOfOrder("bank offline")
        return says("Paid")

    def ask(state: Json) -> Json:
        return says(f"Decided {interrupt('Approve?')}")

    def after_a_word(last: Callable[[Json], Json]) -> Pregel:
        steps = [("check", lambda state: says("Checked")), ("last", last)]
        return StateGraph(state_type).add_sequence(steps).add_edge(START, "check").compile()

    nodes = {
        "reply": lambda state: says("Reply"),
        "other": lambda state: says("Other"),
        "same": lambda state: {key: [AIMessage("Noted.")]},
        "ask": ask,
        "pay": pay,
        "subask": after_a_word(ask),
        "subpay": after_a_word(pay),
        "nested": after_a_word(after_a_word(pay)),
        "drop": lambda state: {key: [RemoveMessage(state[key][0].id)]},
        "clear": lambda state: {key: [RemoveMessage(REMOVE_ALL_MESSAGES), *says("Cleared")[key]]},
        "overwrite": lambda state: {key: Overwrite(says("Overwritten")[key])},
        "reword": lambda state: {key: [HumanMessage(f"Reworded #{next(numbers)}.", id=state[key][-1].id)]},
    }
    builder = StateGraph(state_type).add_node("route", lambda state: None).add_edge(START, "route")
    for name, node in nodes.items():
        builder.add_node(name, node)
    return builder.add_conditional_edges("route", lambda state: state["verb"].split("+")).compile(saver)


class ScriptedModel(BaseChatModel):
    """Makes the tool calls that the user's message lists as JSON, and then reports."""

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, tools: Any, **options: Any) -> "ScriptedModel":
        return self

    def _generate(self, messages: list[BaseMessage], *given: Any, **options: Any) -> ChatResult:
        last = messages[-1]
        wanted = json.loads(last.text) if last.type == "human" and last.text.startswith("[") else []
        calls = [{"name": name, "args": args, "id": f"call {next(numbers)}"} for name, args in wanted]
        message = AIMessage(f"{'Calling' if calls else 'Done'} #{next(numbers)}.", tool_calls=calls)
        return ChatResult(generations=[ChatGeneration(message=message)])


def deep_agent() -> Pregel:
    from deepagents import create_deep_agent  # It takes seconds to import.

    def refund(amount: int) -> str:
        """Refunds an amount."""
        return f"Refunded #{next(numbers)}."

    return create_deep_agent(ScriptedModel(), [refund], interrupt_on={"refund": True}, checkpointer=saver)


@cache
def graph_of(kind: str) -> Pregel:
    return deep_agent() if kind == "deep agent" else desk(kind)


def report(kind: str, snapshot: Any) -> Json:
    messages = snapshot.values.get(key_of(kind), [])
    return {
        "checkpointId": snapshot.config["configurable"]["checkpoint_id"],
        "next": list(snapshot.next),
        "messages": [{"type": message.type, "content": message.content} for message in messages],
        "files": snapshot.values.get("files", {}),
    }


def carry_out(kind: str, thread: str, order: Json) -> Any:
    global out_of_order
    graph, config = graph_of(kind), {"configurable": {"thread_id": thread}}
    if order["do"] == "state":
        return report(kind, graph.get_state(config))
    if order["do"] == "history":
        return [report(kind, snapshot) for snapshot in graph.get_state_history(config)]
    if "from" in order:
        config["configurable"] |= {"checkpoint_id": order["from"], "checkpoint_ns": ""}
    said = {key_of(kind): [HumanMessage(order.get("text", ""))]}
    if order["do"] == "edit":
        graph.update_state(config, said, "model" if kind == "deep agent" else "reply")
        return None
    verb = {"verb": order["verb"]} if "verb" in order else {}
    given = {"say": said | verb, "answer": Command(resume=order.get("answer")), "retry": None}[order["do"]]
    out_of_order = order.get("fails", False)
    with suppress(OutOfOrder):
        graph.invoke(given, config, durability=order.get("durability", "sync"))
    return None


for line in sys.stdin:
    try:
        answer = {"value": carry_out(**json.loads(line))}
    except Exception as error:
        answer = {"error": f"{type(error).__name__}: {error}"}
    print(json.dumps(answer), flush=True)
