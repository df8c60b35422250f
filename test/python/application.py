"""An application that support.ts drives, with one JSON line for each order."""

import json
import sys
from contextlib import suppress
from functools import cache
from uuid import UUID

import psycopg
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.store.postgres import PostgresStore
from langgraph.types import Command
from psycopg.rows import dict_row

from agents import Context, support_agent
from coldthread import RehydratingSaver

options = json.loads(sys.argv[1])


def connect(schema):
    connection = psycopg.connect(options["databaseUrl"], autocommit=True, row_factory=dict_row)
    connection.execute("select set_config('search_path', quote_ident(%s) || ', public', false)", [schema])
    return connection


def embed(texts):
    return [[float(len(text)), text.count("e") + 1.0] for text in texts]


@cache
def agent_in(schema, bare):
    saver = PostgresSaver(connect(schema))
    saver.setup()
    store = None
    if options.get("memories"):
        index = {"dims": 2, "embed": embed} if options["memories"] == "vectors" else None
        store = PostgresStore(connect(schema), index=index)
        store.setup()
    return support_agent(saver if bare else RehydratingSaver(saver, **options["serve"]), store=store)


def carry_out(order):
    agent = agent_in(order.get("schema", "public"), order.get("bare") or "serve" not in options)
    config = {"configurable": {"thread_id": order["thread"]}}
    if order["do"] == "transcript":
        return agent.get_state(config).values.get("messages", [])
    if order["do"] == "delete":
        return agent.checkpointer.delete_thread(order["thread"])
    user_id = order.get("user")
    with suppress(ValueError, TypeError):
        user_id = UUID(user_id)
    given = Command(resume=order["text"]) if order["do"] == "answer" else {"messages": [order["text"]]}
    return agent.invoke(given, config, context=Context(user_id))["messages"]


for line in sys.stdin:
    try:
        answer = {"value": carry_out(json.loads(line))}
    except Exception as error:
        answer = {"error": f"{type(error).__name__}: {error}"}
    print(json.dumps(answer), flush=True)
