"""Calls and statements on the wrapped saver's own connection, pool or pipeline.

The wrapper's logic is written once, as coroutines. For a sync saver none of them ever suspends, so `Session.wait`
runs them to their end with no event loop.
"""

import asyncio
import copy
import json
import threading
import time
from collections.abc import AsyncIterator, Coroutine, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypedDict, TypeVar, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from psycopg import AsyncConnection, Connection, Error
from psycopg.pq import TransactionStatus
from psycopg_pool import AsyncConnectionPool

from coldthread.errors import ColdthreadError, NotSetUpError

T = TypeVar("T")
Row = dict[str, Any]
Isolation = Literal["read committed", "repeatable read"]

TABLES = ("checkpoints", "checkpoint_blobs", "checkpoint_writes")

#: The schema in which the connection's search_path finds the saver's tables.
SCHEMA = "(pg_identify_object_as_address('pg_class'::regclass, 'checkpoints'::regclass, 0)).object_names[1]"
_CALL = (
    f"select schema, coldthread.saver_call(schema, %(id)s, %(call)s::jsonb) as answer from (select {SCHEMA}) s(schema)"
)
#: No such schema or function, or no right to it.
NOT_SET_UP = ("3F000", "42883", "42501")


class Call(TypedDict, total=False):
    """What the wrapper does with a thread: `SaverCall` in src/langgraph/saver-call.ts."""

    namespace: str
    needs: str | None
    own: str | None
    history: bool
    write: Literal["input", "answer", "other"]
    labels: list[tuple[str, str]]
    copyOf: tuple[str, str]


@dataclass(frozen=True)
class Answer:
    """What it must do next: `SaverAnswer` in the same file."""

    next: Literal["ok", "archived", "trimmed", "forgotten", "erased"]
    schema: str
    thread_id: str
    epoch: int
    bound: bool
    keys: list[str]


class Write(NamedTuple):
    """A call of the saver's `put` or `put_writes`."""

    method: str
    args: tuple[Any, ...]


class Session:
    def __init__(self, saver: BaseCheckpointSaver[Any]) -> None:
        # The four savers, and psycopg's sync and async classes, have no common types for what is used here.
        self.saver = cast(Any, saver)
        self.is_async = isinstance(self.saver.conn, (AsyncConnection, AsyncConnectionPool))
        # By name, since the shallow savers are deprecated and may go.
        self.is_shallow = any(kind.__name__.endswith("ShallowPostgresSaver") for kind in type(saver).__mro__)
        self._sets_isolation = False

    def wait(self, work: Coroutine[Any, Any, T]) -> T:
        """Runs the work for a sync caller."""
        if not self.is_async:
            try:
                work.send(None)
            except StopIteration as end:
                return cast(T, end.value)
            raise AssertionError("A sync saver's call was suspended")
        if _running_loop() is self.saver.loop:
            work.close()
            raise asyncio.InvalidStateError("On its own event loop, an async saver takes only async calls.")
        return asyncio.run_coroutine_threadsafe(work, self.saver.loop).result()

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Runs the work for an async caller."""
        return await (work if self.is_async else asyncio.to_thread(self.wait, work))

    async def sleep(self, seconds: float) -> None:
        if self.is_async:
            await asyncio.sleep(seconds)
        else:
            time.sleep(seconds)

    async def invoke(self, method: str, *args: Any, **options: Any) -> Any:
        """Calls the saver's method, or its async twin."""
        return await self._result(getattr(self.saver, self._name_of(method))(*args, **options))

    async def history(self, config: RunnableConfig | None, **options: Any) -> list[CheckpointTuple]:
        if self.is_async:
            return [each async for each in self.saver.alist(config, **options)]
        return [*self.saver.list(config, **options)]

    async def call(self, thread_id: str, call: Call) -> Answer | None:
        """One `saver_call`. None while the thread is being archived or restored."""
        async with self._cursor() as (cursor, joined):
            values = {"id": thread_id, "call": json.dumps({**call, "alone": not joined})}
            try:
                [row] = await self._fetch(cursor, joined, _CALL, values)
                if row["answer"]["next"] == "isolation" and not joined:
                    self._sets_isolation = True
                    [row] = await self._fetch(cursor, joined, _CALL, values)
            except Error as error:
                if error.sqlstate in NOT_SET_UP:
                    raise NotSetUpError(str(error.diag.message_primary)) from error
                raise
        if row["answer"]["next"] == "isolation":
            raise ColdthreadError(
                "A REPEATABLE READ or SERIALIZABLE transaction cannot see whether a thread is archived. "
                "Call the saver at READ COMMITTED, or give it a connection with autocommit=True.",
                "usage",
            )
        return _answer_in(row)

    def can_combine(self, write: Write) -> bool:
        """Only LangGraph's own methods: an application's may count on its write being committed when that returns."""
        own = AsyncPostgresSaver if self.is_async else PostgresSaver
        name = self._name_of(write.method)
        is_own = getattr(getattr(self.saver, name), "__func__", None) is getattr(own, name)
        return is_own and self.saver.supports_pipeline and not self._sets_isolation

    async def write_and_call(self, write: Write, thread_id: str, call: Call) -> tuple[Any, Answer | None]:
        """The write and then `saver_call`, in one round trip and one transaction. None: the call must be made again."""
        async with self._cursor() as (cursor, _):
            saver = copy.copy(self.saver)
            saver._cursor = lambda **_: nullcontext(cursor)
            async with self._enter(cursor.connection.pipeline()):
                value = await self._result(getattr(saver, self._name_of(write.method))(*write.args))
                await self._result(cursor.execute(_CALL, {"id": thread_id, "call": json.dumps(call)}))
            [row] = await self._result(cursor.fetchall())
        return value, _answer_in(row)

    async def query(self, statement: str, values: Mapping[str, object] | None = None) -> list[Row]:
        async with self._cursor() as (cursor, joined):
            return await self._fetch(cursor, joined, statement, values)

    async def joins_transaction(self) -> bool:
        """Whether a write would now become part of a transaction that the application ends."""
        connection = self.saver.conn
        if not isinstance(connection, (Connection, AsyncConnection)):
            return False
        if connection.autocommit and connection.pgconn.transaction_status == TransactionStatus.IDLE:
            return False
        async with self._cursor() as (cursor, joined):
            if not joined and not connection.autocommit:
                # Begins the transaction that the write itself would, so that the wrapper does not commit it.
                await self._result(cursor.execute("select"))
            return joined or not connection.autocommit

    @asynccontextmanager
    async def transaction(self, isolation: Isolation = "read committed") -> AsyncIterator["Session"]:
        """A session whose calls all go through one transaction, or one savepoint of the application's."""
        async with self._cursor() as (cursor, joined):
            if joined and isolation != "read committed":
                raise ColdthreadError("This call needs a transaction of its own. Commit first.", "usage")
            async with self._enter(cursor.connection.transaction()):
                if not joined:
                    await self._result(cursor.execute(f"set transaction isolation level {isolation}"))
                saver = copy.copy(self.saver)
                saver.conn = cursor.connection
                saver.lock = asyncio.Lock() if self.is_async else threading.Lock()
                yield Session(saver)

    @asynccontextmanager
    async def _cursor(self) -> AsyncIterator[tuple[Any, bool]]:
        """A cursor under the saver's own lock, and whether its connection is inside a transaction."""
        # In a pipeline a shallow saver takes no lock itself.
        lock = self.saver.lock if self.is_shallow and self.saver.pipe else nullcontext()
        async with self._enter(lock), self._enter(self.saver._cursor()) as cursor:
            connection = cursor.connection
            # What a pipeline has not synced would be undone by a failure of the wrapper's statement.
            unsettled = connection.pgconn.pipeline_status
            while unsettled or connection.pgconn.transaction_status == TransactionStatus.ACTIVE:
                async with self._enter(connection.pipeline()):
                    unsettled = False
            yield cursor, connection.pgconn.transaction_status != TransactionStatus.IDLE

    async def _fetch(self, cursor: Any, joined: bool, statement: str, values: Mapping[str, object] | None) -> list[Row]:
        """A failure leaves the application's transaction or pipeline as it was."""
        connection = cursor.connection
        sets_isolation = self._sets_isolation and not joined
        if joined or sets_isolation or not connection.autocommit:
            scope = connection.transaction()
        else:
            scope = connection.pipeline() if connection.pgconn.pipeline_status else nullcontext()
        async with self._enter(scope):
            if sets_isolation:
                await self._result(cursor.execute("set transaction isolation level read committed"))
            await self._result(cursor.execute(statement, values))
        return cast(list[Row], await self._result(cursor.fetchall()))

    def _name_of(self, method: str) -> str:
        return f"a{method}" if self.is_async else method

    def _enter(self, manager: Any) -> AbstractAsyncContextManager[Any]:
        return manager if self.is_async else _AsAsync(manager)

    async def _result(self, value: Any) -> Any:
        return await value if self.is_async else value


@dataclass
class _AsAsync(AbstractAsyncContextManager[T]):
    manager: AbstractContextManager[T]

    async def __aenter__(self) -> T:
        return self.manager.__enter__()

    async def __aexit__(self, *failure: Any) -> bool | None:
        return self.manager.__exit__(*failure)


def _answer_in(row: Row) -> Answer | None:
    answer = row["answer"]
    if answer["next"] in ("busy", "isolation"):
        return None
    return Answer(answer["next"], row["schema"], answer["threadId"], answer["epoch"], answer["bound"], answer["keys"])


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
