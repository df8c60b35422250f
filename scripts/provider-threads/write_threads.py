"""Writes the Python integrations' threads. write-threads.mjs runs it, with the stand-in's address."""

import json
import math
import sys
from pathlib import Path
from typing import Any

import boto3
from deepagents import create_deep_agent
from deepagents.backends import StateBackend
from deepagents.middleware.summarization import SummarizationMiddleware as DeepSummarization
from langchain.agents import create_agent
from langchain.agents.middleware import SummarizationMiddleware
from langchain_anthropic import ChatAnthropic
from langchain_aws import ChatBedrockConverse
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_google_genai import ChatGoogleGenerativeAI
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.postgres import PostgresSaver

DATABASE_URL, URL = sys.argv[1:]
SCRIPT = json.loads(Path(__file__).with_name("script.json").read_text())
KEY = "made-up-secret-key"
PICTURE = {"type": "image", "base64": SCRIPT["png"], "mime_type": "image/png"}
PDF = {"type": "file", "base64": SCRIPT["pdf"], "mime_type": "application/pdf", "filename": "invoice.pdf"}


def refuse_other_hosts(event: str, args: tuple[Any, ...]) -> None:
    if event == "socket.getaddrinfo" and args[0] != "127.0.0.1":
        raise RuntimeError(f"Refused to contact {args[0]}")


sys.addaudithook(refuse_other_hosts)


def make_model(name: str, **fields: Any) -> Any:
    if name == "bedrock":
        aws = boto3.Session(aws_access_key_id="made-up", aws_secret_access_key=KEY, region_name="us-east-1")
        return ChatBedrockConverse(
            model="anthropic.claude-sonnet-4-5-20250929-v1:0",
            client=aws.client("bedrock-runtime", endpoint_url=URL),
            bedrock_client=aws.client("bedrock", endpoint_url=URL),
            **fields,
        )
    fields |= {"api_key": KEY, "base_url": URL, "max_retries": 0}
    if name == "anthropic":
        return ChatAnthropic(model="claude-sonnet-4-5", **fields)
    if name == "gemini":
        return ChatGoogleGenerativeAI(model="gemini-3-pro-preview", vertexai=False, **fields)
    responses = name == "openai-responses"
    return ChatOpenAI(model="gpt-5", use_responses_api=responses, include_response_headers=True, **fields)


@tool(response_format="content_and_artifact")
def refund(order: int, amount: int) -> tuple[list[dict[str, str]], dict[str, Any]]:
    """Refunds an order."""
    text = {"type": "text", "text": f"Refunded {amount} for order {order}."}
    return [text, PICTURE], {"embedding": [math.sin(at) for at in range(64)]}


def converse(thread_id: str, agent: Any, turns: list[str], streamed: bool = False) -> None:
    config = {
        "configurable": {"thread_id": thread_id, "user_id": "u7", "openai_api_key": KEY, "max_tokens": 512},
        "metadata": {"Authorization": "Bearer made-up-secret-token"},
    }
    for turn in turns:
        text = SCRIPT["asks"][turn]
        message = HumanMessage([{"type": "text", "text": text}, PICTURE, PDF] if turn == "refund" else text)
        for _ in agent.stream({"messages": [message]}, config, stream_mode="messages" if streamed else "values"):
            pass


with PostgresSaver.from_conn_string(DATABASE_URL) as saver:
    saver.conn.execute("create schema python; set search_path = python", prepare=False)
    saver.setup()
    for name, turns in SCRIPT["turns"].items():
        for form in ["whole", "streamed", "v1"]:
            model = make_model(name, **({"output_version": "v1"} if form == "v1" else {}))
            converse(f"{name}/{form}", create_agent(model, [refund], checkpointer=saver), turns, form == "streamed")

    model = make_model("openai-chat")
    limits = {"trigger": ("messages", 5), "keep": ("messages", 1)}
    agent = create_agent(model, [refund], middleware=[SummarizationMiddleware(model, **limits)], checkpointer=saver)
    converse("summary/middleware", agent, ["refund", "lookUp"])
    deep = DeepSummarization(model, backend=StateBackend(), **limits)
    converse(
        "summary/deep-agent",
        create_deep_agent(model, [refund], middleware=[deep], checkpointer=saver),
        ["refund", "lookUp"],
    )
