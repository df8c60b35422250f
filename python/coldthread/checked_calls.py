"""Makes sure that no read or write of a thread misses its archive.

LangGraph takes no lock, so a thread may be archived before, during or after any call. Each call is therefore made
first and checked afterwards, as in src/langgraph/checked-calls.ts.
"""

import json
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any, Final, Generic, Literal, TypeVar

from langchain_core.runnables import RunnableConfig
from psycopg.errors import Error, PipelineAborted

from coldthread.errors import ColdthreadError, NotSetUpError
from coldthread.labels import labels_of_run
from coldthread.serve import Action, Serve
from coldthread.session import NOT_SET_UP, SCHEMA, TABLES, Answer, Call, Session, Write

T = TypeVar("T")

#: Each further round means that the thread was archived again within milliseconds of its restore.
_ROUNDS = 20
_REMEMBERED_THREADS = 10_000
_LONGEST_PAUSE = 0.2
#: The guard's refusals of a write to an archived thread, and to an erased one.
_REFUSED_BY_GUARD = ("CT001", "CT003")

_SCHEMA_AND_DATABASE = f"""select {SCHEMA} as schema,
  current_database() || '/' || extract(epoch from pg_postmaster_start_time()) as database"""
_OWN_LOCK = """select from pg_locks where locktype = 'advisory' and pid = pg_backend_pid() and objsubid = 1
  and classid::bigint << 32 | objid::bigint = coldthread.thread_lock_key(%(schema)s, %(id)s)"""
_ROOT = "select from checkpoints where thread_id = %(id)s and checkpoint_ns = '' limit 1"


class Hidden(Enum):
    HIDDEN = "hidden"


#: What a read gives for a deleted chat whose rows a pause still keeps.
HIDDEN: Final = Hidden.HIDDEN


@dataclass(frozen=True)
class SaverRead(Generic[T]):
    value: T
    found: bool
    call: Call


class CheckedCalls:
    def __init__(self, session: Session, serve: Serve) -> None:
        self.session = session
        self._serve = serve
        #: Each thread's schema and epoch, unless that is 0. Losing an entry costs one more read, never a wrong answer.
        self._epochs: dict[str, tuple[str, int]] = {}
        self._keys: list[str] = []

    async def read(self, thread_id: str, read: Callable[[], Awaitable[SaverRead[T]]]) -> T | Literal[Hidden.HIDDEN]:
        """Returns what was read only if the thread's epoch was the same before and after it."""
        before = self._epochs.get(thread_id)
        for _ in range(_ROUNDS):
            result = await read()
            answer = await self.call_catalog(thread_id, result.call)
            steady = before == (answer.schema, answer.epoch) or (before is None and answer.epoch == 0)
            epoch = answer.epoch
            if answer.next in ("archived", "trimmed"):
                epoch = await self._restore(answer, result.call)
            elif answer.next == "erased":
                await self._delete_late_writes(thread_id)
            elif steady:
                if not await self._is_doubtful(answer, result.found):
                    return result.value
                recalled = await self.post("recall", answer, found=result.found)
                if recalled.get("hidden"):
                    return HIDDEN
                epoch = recalled["epoch"]
                if epoch == answer.epoch:
                    return result.value
            before = (answer.schema, epoch)
        raise _archived_too_often(thread_id)

    async def write(self, thread_id: str, call: Call, config: RunnableConfig, write: Write) -> Any:
        """A write that lands on an archived thread has the archive put back under it."""
        session = self.session
        if session.is_shallow or await session.joins_transaction():
            return await self._write_under_lock(thread_id, call, config, write)
        for attempt in range(_ROUNDS):
            keys, written, answer = self._keys, [], None
            if attempt == 0 and session.can_combine(write):
                # After any of these failures nothing is written, and two separate steps show which one failed.
                with _suppressing(*_REFUSED_BY_GUARD, *NOT_SET_UP):
                    value, answer = await session.write_and_call(write, thread_id, _labelled(call, config, keys))
                    written = [value]
            else:
                with _suppressing(*_REFUSED_BY_GUARD):
                    written = [await session.invoke(write.method, *write.args)]
            if not _lets_write_stand(answer, keys):
                await self._call_until_write_stands(
                    thread_id, call, lambda keys: session.call(thread_id, _labelled(call, config, keys))
                )
            if written:
                return written[0]
        raise _archived_too_often(thread_id)

    async def forget(self, thread_id: str) -> None:
        answer = await self.call_catalog(thread_id, {})
        try:
            await self.post("forget", answer, hide=True)
        except ColdthreadError as error:
            if error.code != "not-found":
                raise

    async def call_catalog(self, thread_id: str, call: Call) -> Answer:
        return await self._wait_for_answer(thread_id, lambda: self.session.call(thread_id, call))

    async def post(self, action: Action, thread: Answer, **fields: object) -> dict[str, Any]:
        # `serve` would wait for that lock, and the application for `serve`.
        if await self.session.query(_OWN_LOCK, {"schema": thread.schema, "id": thread.thread_id}):
            message = f"This transaction has written to thread {json.dumps(thread.thread_id)}. Commit first."
            raise ColdthreadError(message, "usage")
        return await self._post(action, thread.thread_id, fields)

    async def _write_under_lock(self, thread_id: str, call: Call, config: RunnableConfig, write: Write) -> Any:
        """Checks first, in a transaction that then keeps the thread's lock.

        `serve` cannot see what the application has not committed, and no archive fits under a shallow saver's row.
        """
        written = []

        async def check_and_write(keys: list[str]) -> Answer | None:
            async with self.session.transaction() as transaction:
                answer = await transaction.call(thread_id, _labelled(call, config, keys))
                if _lets_write_stand(answer, keys):
                    written.append(await transaction.invoke(write.method, *write.args))
            return answer

        await self._call_until_write_stands(thread_id, call, check_and_write)
        return written[0]

    async def _call_until_write_stands(
        self, thread_id: str, call: Call, send: Callable[[list[str]], Awaitable[Answer | None]]
    ) -> None:
        for _ in range(_ROUNDS):
            keys = self._keys
            answer = await self._wait_for_answer(thread_id, partial(send, keys))
            if _lets_write_stand(answer, keys):
                return
            if answer.next == "erased":
                await self._delete_late_writes(thread_id)
                message = f"Thread {json.dumps(thread_id)} was erased while this run was in flight."
                raise ColdthreadError(f"{message} Start a new conversation.", "refused")
            if answer.next in ("archived", "trimmed"):
                await self._restore(answer, call)
        raise _archived_too_often(thread_id)

    async def _wait_for_answer(self, thread_id: str, attempt: Callable[[], Awaitable[Answer | None]]) -> Answer:
        """Waits out an archive or a restore in progress, holding no connection meanwhile."""
        deadline = time.monotonic() + self._serve.timeout
        pause = 0.002
        while not (answer := await self._with_set_up(thread_id, attempt)):
            if time.monotonic() > deadline:
                message = f"Another process is still archiving or restoring thread {json.dumps(thread_id)}."
                raise ColdthreadError(f"{message} Try again.", "unavailable", True)
            await self.session.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
        self._keys = answer.keys
        self._remember(thread_id, answer)
        return answer

    async def _with_set_up(self, thread_id: str, attempt: Callable[[], Awaitable[T]]) -> T:
        try:
            return await attempt()
        except NotSetUpError as lack:
            try:
                await self._post("recall", thread_id, {"setUp": True})
            except ColdthreadError as error:
                message = f"{lack} `serve` could not see to it: {error}"
                raise ColdthreadError(message, error.code, error.retryable) from error
        # An open transaction learns of the new grant only when it next takes a lock.
        await self.session.query("select from pg_proc limit 0")
        return await attempt()

    def _remember(self, thread_id: str, answer: Answer) -> None:
        if answer.epoch == 0:
            self._epochs.pop(thread_id, None)
            return
        if len(self._epochs) >= _REMEMBERED_THREADS:
            self._epochs.clear()
        self._epochs[thread_id] = (answer.schema, answer.epoch)

    async def _is_doubtful(self, answer: Answer, found: bool) -> bool:
        """Whether the rows may be a deleted chat's, or their absence may be a catalog's ignorance."""
        values = {"id": answer.thread_id}
        if answer.next == "forgotten" and found:
            return bool(await self.session.query(_ROOT, values))
        return not answer.bound and not found and not await self.session.query(_ROOT, values)

    async def _restore(self, thread: Answer, call: Call) -> int:
        """Returns the thread's new epoch."""
        asked = {name: value for name in ("namespace", "needs", "own", "history") if (value := call.get(name))}
        return int((await self.post("recall", thread, **asked))["epoch"])

    async def _delete_late_writes(self, thread_id: str) -> None:
        deletes = ", ".join(f"{table}_gone as (delete from {table} where thread_id = %(id)s)" for table in TABLES)
        await self.session.query(f"with {deletes} select 1", {"id": thread_id})

    async def _post(self, action: Action, thread_id: str, fields: dict[str, object]) -> dict[str, Any]:
        [database] = await self.session.query(_SCHEMA_AND_DATABASE)
        body = {**database, "threadId": thread_id, **fields}
        return await self._serve.post(action, body, blocking=not self.session.is_async)


def _labelled(call: Call, config: RunnableConfig, keys: list[str]) -> Call:
    return {**call, "labels": labels_of_run(config, keys)}


def _lets_write_stand(answer: Answer | None, keys: list[str]) -> bool:
    """Not if the answer names other label keys than those that the wrapper knew to send."""
    return answer is not None and answer.next in ("ok", "forgotten") and answer.keys == keys


@contextmanager
def _suppressing(*sqlstates: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        cause: BaseException = error
        # A pipeline raises the abort of its later statements on top of the failure.
        while isinstance(cause, PipelineAborted) and cause.__context__:
            cause = cause.__context__
        if getattr(cause, "sqlstate", None) not in sqlstates:
            raise


def _archived_too_often(thread_id: str) -> ColdthreadError:
    message = f"Thread {json.dumps(thread_id)} is archived again as fast as it is restored."
    return ColdthreadError(f"{message} Stop the sweep that takes threads of any age.", "unavailable", True)
