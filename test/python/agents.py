"""Graphs on the real Python runtime, for the tests here, in python/tests and in bench."""

import operator
from dataclasses import dataclass
from typing import Annotated, Any, TypedDict

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt

NONE = "approval: none needed"


@dataclass
class Context:
    user_id: Any = None


class State(TypedDict, total=False):
    messages: Annotated[list, operator.add]
    # Written on the first turn only, so later checkpoints depend on an old blob.
    notes: dict


class Approval(TypedDict, total=False):
    asked: str
    answer: str


def ask(state):
    return {"answer": interrupt("Approve?") if "refund" in state["asked"] else "none needed"}


def support_agent(checkpointer=None, *, store=None, in_node=lambda: None, context_schema=Context):
    """Asks for approval, in a subgraph, when a message mentions a refund. With a store it remembers each message.

    `in_node` runs after the turn's last read, so that only the turn's writes can notice what it does.
    """
    approval = StateGraph(Approval).add_node(ask).add_edge(START, "ask").compile()

    def draft(state, runtime):
        if store:
            text = state["messages"][-1]
            runtime.store.put(("memories", str(runtime.context.user_id)), text, {"text": text})
        return {} if state.get("notes") else {"notes": {"first": state["messages"][0]}}

    def approve(state):
        answer = approval.invoke({"asked": state["messages"][-1]})["answer"]
        in_node()
        return {"messages": [f"approval: {answer}"]}

    builder = StateGraph(State, context_schema).add_sequence([draft, approve]).add_edge(START, "draft")
    return builder.compile(checkpointer=checkpointer, store=store)


class ScriptedModel(BaseChatModel):
    """Looks something up, writes a file if the message is a path, and answers with all that its user has ever said."""

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **options):
        said = [message.text for message in messages if message.type == "human"]
        reply = AIMessage(" ".join(said))
        if messages[-1].type == "human":
            calls = {"look_up": {}}
            if said[-1].startswith("/"):
                calls["write_file"] = {"file_path": said[-1], "content": "text"}
            reply = AIMessage("", tool_calls=[{"name": n, "args": a, "id": n + said[-1]} for n, a in calls.items()])
        return ChatResult(generations=[ChatGeneration(message=reply)])


def deep_agent(checkpointer, *, in_node=lambda: None):
    """The real Deep Agents, whose messages and files are DeltaChannels."""
    from deepagents import create_deep_agent  # It takes seconds to import.

    def look_up():
        """Looks something up."""
        in_node()
        return "found"

    return create_deep_agent(ScriptedModel(), [look_up], checkpointer=checkpointer)
