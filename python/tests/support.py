import asyncio
import inspect
from contextlib import AsyncExitStack, asynccontextmanager

import psycopg
import pytest
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.types import Command
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool, ConnectionPool

from agents import NONE, support_agent
from coldthread import RehydratingSaver

EVERYTHING = {"olderThan": 0, "include": "all"}
TWO_TURNS = {"messages": ["one", NONE, "two", NONE], "notes": {"first": "one"}}
KINDS = [f"{style} {route}" for style in ("sync", "async") for route in ("connection", "pool", "pipeline")]

every_kind = pytest.mark.parametrize("kind", KINDS)
both_styles = pytest.mark.parametrize("kind", ["sync connection", "async pool"])


class Site:
    """A database with LangGraph's tables, a store and a `serve`."""

    def __init__(self, send, settings):
        self._send = send
        facts = send(name="open", args=[settings])
        self._number, self.name, self.serve, self.folder = (facts[key] for key in ("site", "name", "serve", "folder"))
        self.url, self.admin_url = facts["ownerUrl"], facts["adminUrl"]
        with PostgresSaver.from_conn_string(self.url) as saver:
            saver.setup()
        self.do("init")

    def do(self, name, *args):
        """Calls that function of the library, on this site's context."""
        return self._send(site=self._number, name=name, args=args)

    def sql(self, statement, *values):
        """As the superuser."""
        with psycopg.connect(self.admin_url, autocommit=True) as connection:
            cursor = connection.execute(statement, values or None)
            return cursor.fetchall() if cursor.description else None

    def guard(self):
        self.sql("grant trigger on all tables in schema public to archiver")
        self.do("setGuard", "on")
        return self

    def take(self, thread, mode="archive"):
        """Archives or trims it, without the rest of a sweep, whose healing would do the wrapper's work."""
        assert self.do("take", [thread], mode) == 1

    def hold(self, thread):
        self.do("placeHold", {"threadIds": [thread], "case": "LIT-1", "reason": "court order"})

    def status(self, thread):
        rows = self.sql("select status from coldthread.threads where thread_id = %s", thread)
        return rows[0][0] if rows else "live"

    def checkpoints(self, thread):
        rows = self.sql("select checkpoint->>'id' from checkpoints where thread_id::text = %s order by 1", thread)
        return [each for (each,) in rows]

    def labels(self, thread):
        [found] = self.do("threads", {"threadIds": [thread]})
        return found["labels"]

    def wrap(self, saver, **options):
        return RehydratingSaver(saver, **{**self.serve, **options})

    @asynccontextmanager
    async def saver(self, kind, saver_class=None, url=None, **options):
        """A bare saver, made as LangGraph's docs make that kind."""
        style, route = kind.split()
        url = url or self.url
        options = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row, **options}
        async with AsyncExitStack() as stack:

            async def enter(manager):
                return await stack.enter_async_context(manager) if style == "async" else stack.enter_context(manager)

            if route == "pool":
                pool = AsyncConnectionPool if style == "async" else ConnectionPool
                connection = await enter(pool(url, min_size=1, max_size=2, kwargs=options, open=False))
            else:
                connect = psycopg.AsyncConnection.connect if style == "async" else psycopg.connect
                connection = await enter(await result_of(connect(url, **options)))
            pipe = await enter(connection.pipeline()) if route == "pipeline" else None
            yield (saver_class or (AsyncPostgresSaver if style == "async" else PostgresSaver))(connection, pipe)

    @asynccontextmanager
    async def chat(self, kind, thread, **options):
        async with self.saver(kind, **options) as saver:
            yield Chat(self.wrap(saver), thread)


class Chat:
    """One thread of the support agent. Its calls are sync or async, as its saver is."""

    def __init__(self, checkpointer, thread, graph=support_agent):
        self.checkpointer = checkpointer
        self.bare = getattr(checkpointer, "saver", checkpointer)
        self.config = {"configurable": {"thread_id": thread}}
        self._in_node = []
        self.graph = graph(checkpointer, in_node=lambda: self._in_node and self._in_node.pop()())

    async def say(self, text, *, meanwhile=None, config=None, **options):
        """`meanwhile` runs in the middle of the turn, with no write in flight."""
        if meanwhile:
            self._in_node.append(meanwhile)
            options["durability"] = "sync"
        given = text if isinstance(text, Command) else {"messages": [text]}
        state = await self.call(self.graph, "invoke", given, config or self.config, **options)
        assert not self._in_node, "The turn never reached its hook"
        return state["messages"]

    async def answer(self, text, **options):
        return await self.say(Command(resume=text), **options)

    async def state(self, **configurable):
        config = {"configurable": {**self.config["configurable"], **configurable}}
        return (await self.call(self.graph, "get_state", config)).values

    async def history(self, **options):
        if hasattr(self.bare, "loop"):
            return [each async for each in self.graph.aget_state_history(self.config, **options)]
        return [*self.graph.get_state_history(self.config, **options)]

    async def ask_saver(self, method, *args, **options):
        return await self.call(self.checkpointer, method, *args, **options)

    async def call(self, target, method, *args, **options):
        name = f"a{method}" if hasattr(self.bare, "loop") else method
        return await result_of(getattr(target, name)(*args, **options))


async def result_of(value):
    return await value if inspect.isawaitable(value) else value


def around(saver, method, *, before=lambda: None, after=lambda: None):
    """Runs the hooks around each such call of a saver, bare or wrapped."""
    call, async_call = getattr(saver, method), getattr(saver, f"a{method}")

    def hooked(*args, **options):
        before()
        value = call(*args, **options)
        after()
        return value

    async def hooked_async(*args, **options):
        await asyncio.to_thread(before)
        value = await async_call(*args, **options)
        await asyncio.to_thread(after)
        return value

    setattr(saver, method, hooked)
    setattr(saver, f"a{method}", hooked_async)


class Once:
    """A hook that acts the first time only."""

    def __init__(self, act):
        self._act, self.fired = act, False

    def __call__(self):
        if not self.fired:
            self.fired = True
            self._act()
