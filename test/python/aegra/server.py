"""What an Aegra deployment brings: a graph, and a way to tell who is calling."""

from langgraph_sdk import Auth

from agents import support_agent

graph = support_agent()
auth = Auth()


@auth.authenticate
async def authenticate(headers):
    return {"identity": headers["x-user"]}
