"""The Python application of a chaos round. users.ts sends it one JSON line for each order."""

import json
import sys
import time

import psycopg
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.types import Command
from psycopg.rows import dict_row

from agents import support_agent
from coldthread import RehydratingSaver

options = json.loads(sys.argv[1])
agents = {}
order = {}


def agent_for(wrapped):
    if wrapped not in agents:
        connection = psycopg.connect(options["databaseUrl"], autocommit=True, row_factory=dict_row)
        connection.execute("select set_config('search_path', %s, false)", [options["schema"]])
        saver = PostgresSaver(connection)
        saver = RehydratingSaver(saver, **options["serve"]) if wrapped else saver
        agents[wrapped] = connection, support_agent(saver, in_node=lambda: time.sleep(order.get("think", 0) / 1000))
    return agents[wrapped][1]


def carry_out():
    agent = agent_for(order.get("wrapped", False))
    if order["do"] == "setup":
        return agent.checkpointer.setup()
    if order["do"] == "delete":
        return agent.checkpointer.delete_thread(order["thread"])
    if order["do"] == "look":
        state = agent.get_state({"configurable": {"thread_id": order["thread"]}}).values
    else:
        given = Command(resume="yes") if order["do"] == "approve" else {"messages": [order["text"]]}
        config = {"configurable": {"thread_id": order["thread"], "user_id": order["speaker"]}}
        state = agent.invoke(given, config, durability="sync")
    view = {"messages": state.get("messages", []), "waiting": "__interrupt__" in state}
    return {**view, "opening": state["notes"]["first"]} if "notes" in state else view


for line in sys.stdin:
    order = json.loads(line)
    try:
        answer = {"value": carry_out()}
    except Exception as error:
        answer = {"error": f"{type(error).__name__}: {error}"}
        for wrapped in [wrapped for wrapped, (connection, _) in agents.items() if connection.closed]:
            del agents[wrapped]
    print(json.dumps(answer), flush=True)
