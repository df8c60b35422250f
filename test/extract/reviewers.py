"""Writes threads in which a reviewer edits refunds, and answers with those that really ran."""

import json
import sys
from collections.abc import Sequence
from typing import Any

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.types import Command

APPROVE = {"type": "approve"}
EDIT = {"type": "edit", "edited_action": {"name": "refund", "args": {"amount": 600}}}
paid: list[str] = []


class RefundModel(BaseChatModel):
    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, tools: Sequence[Any], **options: Any) -> "RefundModel":
        return self

    def _generate(self, messages: list[BaseMessage], *args: Any, **options: Any) -> ChatResult:
        amounts = messages[-1].text.split() if messages[-1].type == "human" else []
        calls = [{"name": "refund", "args": {"amount": int(n)}, "id": f"call_{at}"} for at, n in enumerate(amounts)]
        return ChatResult(generations=[ChatGeneration(message=AIMessage("", tool_calls=calls))])


def refund(amount: int, config: RunnableConfig) -> str:
    """Pays a refund."""
    paid.append(f"{config['configurable']['thread_id']} {amount}")
    return "paid"


def thread(name: str) -> RunnableConfig:
    return {"configurable": {"thread_id": name}}


def say(text: str) -> dict[str, Any]:
    return {"messages": [("user", text)]}


def decide(*decisions: object) -> Command[Any]:
    return Command(resume={"decisions": list(decisions)})


def reviewed(saver: PostgresSaver, **options: Any) -> Any:
    review = HumanInTheLoopMiddleware({"refund": True}, **options)
    return create_agent(RefundModel(), [refund], checkpointer=saver, middleware=[review])


sys.stdin.readline()
with PostgresSaver.from_conn_string(json.loads(sys.argv[1])["databaseUrl"]) as saver:
    saver.setup()
    agent = reviewed(saver)
    for turn in [say("900 800"), decide(EDIT, APPROVE), say("700"), decide(APPROVE)]:
        agent.invoke(turn, thread("edited"))

    agent.invoke(say("900"), thread("answered-twice"))
    waiting = agent.get_state(thread("answered-twice")).config
    agent.invoke(decide(APPROVE), thread("answered-twice"))
    agent.invoke(None, waiting)
    agent.invoke(decide(EDIT), thread("answered-twice"))

    agent = reviewed(saver, interrupt_mode="per_call", edit_notice=None)
    for name, answers in {"per-call": [EDIT, APPROVE], "per-call-waiting": [EDIT]}.items():
        asked = agent.invoke(say("900 800"), thread(name))["__interrupt__"]
        asked.sort(key=lambda question: "900" not in str(question.value))
        agent.invoke(Command(resume={asked[at].id: answer for at, answer in enumerate(answers)}), thread(name))

print(json.dumps({"value": paid}))
