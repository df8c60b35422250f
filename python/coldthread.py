"""Brings archived LangGraph threads back when their users return.

    from coldthread import RehydratingSaver

    checkpointer = RehydratingSaver(PostgresSaver(conn), url="http://127.0.0.1:8420", token=token)

Copy this file into your application. It needs only LangGraph, and a running `coldthread serve`.
The manual is docs/python.md in coldthread's repository. MIT licence.
"""

from __future__ import annotations

import asyncio
import copy
import http.client
import json
import logging
import os
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar
from urllib.parse import urlsplit

from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple

__all__ = ["ColdthreadError", "RehydratingSaver"]

T = TypeVar("T")

_log = logging.getLogger("coldthread")
_ROUNDS = 20  # Each further round means that the thread was archived again within milliseconds.
_REFUSED_BY_GUARD = "CT001"


class ColdthreadError(Exception):
    """`code` is the API's, or `unreachable`. If `retryable`, the same call may succeed later."""

    def __init__(self, message: str, code: str = "failed", retryable: bool = False) -> None:
        super().__init__(message)
        self.code = code
        self.retryable = retryable


class RehydratingSaver(BaseCheckpointSaver):
    """Wraps a saver, sync or async, so that a call on an archived thread restores it or fails.

    LangGraph takes no lock, so a thread can be archived before, during or after any call. Each call is therefore
    made first and checked afterwards. A reading stands only if the thread's epoch, which every archive and restore
    raises, is what it was before. A write that lands on an archived thread gets the archive put back under it.

    `url`, `token` and `schema` default to COLDTHREAD_URL, COLDTHREAD_TOKEN and COLDTHREAD_SCHEMA. `timeout` is how
    many seconds a restore may take. With `continue_when_down`, threads that are in Postgres go on unchecked while
    `serve` cannot be reached.
    """

    def __init__(
        self,
        saver: BaseCheckpointSaver,
        *,
        url: str | None = None,
        token: str | None = None,
        schema: str | None = None,
        timeout: float = 60,
        continue_when_down: bool = False,
    ) -> None:
        if not isinstance(saver, BaseCheckpointSaver):
            hint = "from_conn_string() gives a context manager: wrap what its `with` yields."
            raise ColdthreadError(f"A {type(saver).__name__} is not a saver. {hint}", "usage")
        self.saver = saver
        self._continue_when_down = continue_when_down
        self._epochs: dict[str, int] = {}
        self._api = _Api(
            url or os.environ.get("COLDTHREAD_URL", ""),
            token or os.environ.get("COLDTHREAD_TOKEN", ""),
            schema or os.environ.get("COLDTHREAD_SCHEMA"),
            timeout,
        )

    def get_tuple(self, config) -> CheckpointTuple | None:
        return self._read(config, lambda: self.saver.get_tuple(config))

    async def aget_tuple(self, config) -> CheckpointTuple | None:
        return await self._aread(config, lambda: self.saver.aget_tuple(config))

    def list(self, config, **options) -> Iterator[CheckpointTuple]:
        """With no thread id it lists what is in Postgres, and no archive."""
        if _thread_of(config) is None:
            yield from self.saver.list(config, **options)
        else:
            yield from self._read(config, lambda: [*self.saver.list(config, **options)])

    async def alist(self, config, **options) -> AsyncIterator[CheckpointTuple]:
        async def history():
            return [item async for item in self.saver.alist(config, **options)]

        if _thread_of(config) is None:
            async for item in self.saver.alist(config, **options):
                yield item
        else:
            for item in await self._aread(config, history):
                yield item

    def put(self, config, checkpoint, metadata, new_versions):
        if _starts_conversation(config):  # It would hide an archive for good, so it is checked beforehand too.
            self._recall(config)
        put = partial(self.saver.put, config, checkpoint, metadata, new_versions)
        return self._write(config, put, checkpoint["id"])

    async def aput(self, config, checkpoint, metadata, new_versions):
        if _starts_conversation(config):
            await self._api.off_loop(self._recall, config)
        put = partial(self.saver.aput, config, checkpoint, metadata, new_versions)
        return await self._awrite(config, put, checkpoint["id"])

    # LangGraph passes `task_path` only to a saver that names it.
    def put_writes(self, config, writes, task_id, task_path="") -> None:
        self._write(config, partial(self.saver.put_writes, config, writes, task_id, task_path))

    async def aput_writes(self, config, writes, task_id, task_path="") -> None:
        await self._awrite(config, partial(self.saver.aput_writes, config, writes, task_id, task_path))

    def delete_thread(self, thread_id) -> None:
        """Archives the thread and marks it forgotten. It then reads as empty, and its id can be used again."""
        if not self._forget(thread_id) and self.saver.get_tuple(_root(thread_id)):
            raise _other_tables()

    async def adelete_thread(self, thread_id) -> None:
        if not await self._api.off_loop(self._forget, thread_id) and await self.saver.aget_tuple(_root(thread_id)):
            raise _other_tables()

    def setup(self):
        """Await it if the wrapped saver is async."""
        return self.saver.setup()

    def close(self) -> None:
        """Closes the connections to `serve`, and leaves the wrapped saver open."""
        self._api.close()

    @property
    def serde(self):
        return self.saver.serde

    @serde.setter
    def serde(self, serde) -> None:
        self.saver.serde = serde

    @property
    def config_specs(self):
        return self.saver.config_specs

    def get_next_version(self, current, channel):
        return self.saver.get_next_version(current, channel)

    def with_allowlist(self, extra_allowlist):
        clone = copy.copy(self)
        clone.saver = self.saver.with_allowlist(extra_allowlist)
        return clone

    def _read(self, config, read: Callable[[], T]) -> T:
        thread_id = _thread_of(config)
        if thread_id is None:
            return read()
        before = self._epochs.get(thread_id, 0)
        for _ in range(_ROUNDS):
            value = read()
            try:
                restored, epoch = self._recall(config, **_reading(config, value))
            except ColdthreadError as error:
                if self._may_continue(error) and _is_whole(config, value):
                    if value or self.saver.get_tuple(_root(thread_id)):
                        return _unchecked(value, error)
                raise
            if not restored and epoch == before:
                return value
            before = epoch
        raise _keeps_moving()

    async def _aread(self, config, read: Callable[[], Awaitable[T]]) -> T:
        thread_id = _thread_of(config)
        if thread_id is None:
            return await read()
        before = self._epochs.get(thread_id, 0)
        for _ in range(_ROUNDS):
            value = await read()
            try:
                restored, epoch = await self._api.off_loop(self._recall, config, **_reading(config, value))
            except ColdthreadError as error:
                if self._may_continue(error) and _is_whole(config, value):
                    if value or await self.saver.aget_tuple(_root(thread_id)):
                        return _unchecked(value, error)
                raise
            if not restored and epoch == before:
                return value
            before = epoch
        raise _keeps_moving()

    def _write(self, config, write: Callable[[], T], own: str | None = None) -> T:
        for _ in range(_ROUNDS):
            try:
                value = write()
            except Exception as error:
                if getattr(error, "sqlstate", None) != _REFUSED_BY_GUARD:
                    raise
                self._recall(config)
            else:
                self._settle(config, own)
                return value
        raise _keeps_moving()

    async def _awrite(self, config, write: Callable[[], Awaitable[T]], own: str | None = None) -> T:
        for _ in range(_ROUNDS):
            try:
                value = await write()
            except Exception as error:
                if getattr(error, "sqlstate", None) != _REFUSED_BY_GUARD:
                    raise
                await self._api.off_loop(self._recall, config)
            else:
                await self._api.off_loop(self._settle, config, own)
                return value
        raise _keeps_moving()

    def _settle(self, config, own: str | None) -> None:
        try:
            self._recall(config, needs=_checkpoint_of(config), own=own)
        except ColdthreadError as error:
            if not self._may_continue(error):
                raise
            _unchecked(None, error)

    def _recall(self, config, **call) -> tuple[bool, int]:
        """Has the thread restored if the call needs that. Returns whether it was, and the thread's epoch."""
        thread_id = str(config["configurable"]["thread_id"])
        answer = self._api.post("recall", threadId=thread_id, namespace=_namespace_of(config), **call)
        if answer["epoch"]:
            if len(self._epochs) >= 10_000:  # A lost entry costs one more read, never a wrong answer.
                self._epochs.clear()
            self._epochs[thread_id] = answer["epoch"]
        return answer["outcome"] == "restored", answer["epoch"]

    def _forget(self, thread_id) -> bool:
        """Returns whether coldthread knew the thread."""
        try:
            self._api.post("forget", threadId=str(thread_id))
        except ColdthreadError as error:
            if error.code != "not-found":
                raise
            return False
        return True

    def _may_continue(self, error: ColdthreadError) -> bool:
        return self._continue_when_down and error.code == "unreachable"


def _setting(config, name: str) -> Any:
    return (config or {}).get("configurable", {}).get(name)


def _thread_of(config) -> str | None:
    thread_id = _setting(config, "thread_id")
    return None if thread_id is None else str(thread_id)


def _namespace_of(config) -> str:
    return _setting(config, "checkpoint_ns") or ""


def _checkpoint_of(config) -> str | None:
    return _setting(config, "checkpoint_id") or None


def _root(thread_id) -> dict:
    return {"configurable": {"thread_id": str(thread_id), "checkpoint_ns": ""}}


def _starts_conversation(config) -> bool:
    return not _namespace_of(config) and not _checkpoint_of(config)


def _reading(config, value) -> dict:
    """What `serve` must know to tell whether the reading needs the history of a trimmed thread."""
    if isinstance(value, list):
        return {"history": True, "found": bool(value)}
    if value is None:
        return {"needs": _checkpoint_of(config)}
    return {"found": True, "needs": _checkpoint_of(value.parent_config), "own": _checkpoint_of(value.config)}


def _is_whole(config, value) -> bool:
    """Whether a reading is right for any thread that is in Postgres: a checkpoint, or a subgraph yet to start."""
    if value is None:
        return bool(_namespace_of(config)) and not _checkpoint_of(config)
    return not isinstance(value, list)


def _unchecked(value: T, error: ColdthreadError) -> T:
    _log.warning("Carrying on unchecked. %s", error)
    return value


def _keeps_moving() -> ColdthreadError:
    message = "The thread is archived again as fast as it is restored. Stop the sweep that takes threads of any age."
    return ColdthreadError(message, "unavailable", True)


def _other_tables() -> ColdthreadError:
    message = "The thread was not deleted: coldthread cannot see it. Give `serve` this saver's database and schema."
    return ColdthreadError(message, "usage")


class _Api:
    """JSON over kept-alive connections. Safe to share among threads, event loops and forked processes."""

    CONNECT_TIMEOUT = 3
    CONNECTIONS = 32

    def __init__(self, url: str, token: str, schema: str | None, timeout: float) -> None:
        address = urlsplit(url.strip())
        if address.scheme not in ("http", "https") or not address.hostname or "@" in address.netloc:
            raise ColdthreadError("Set url= or COLDTHREAD_URL, in the form http://127.0.0.1:8420.", "usage")
        if not re.fullmatch(r"[!-~]+", token.strip()):
            hint = "Make one with `coldthread token add NAME --role application`."
            raise ColdthreadError(f"Set token= or COLDTHREAD_TOKEN to a token. {hint}", "usage")
        kind = http.client.HTTPSConnection if address.scheme == "https" else http.client.HTTPConnection
        self._new_connection = partial(kind, address.netloc, timeout=self.CONNECT_TIMEOUT)
        self._name = f"`coldthread serve` at {address.netloc}"
        self._path = f"{address.path.rstrip('/')}/api/v1/threads/-/"
        self._headers = {"Authorization": f"Bearer {token.strip()}", "Content-Type": "application/json"}
        self._schema = schema or None
        self._timeout = timeout
        self._start()

    def post(self, action: str, **fields) -> dict:
        body = {name: value for name, value in {"schema": self._schema, **fields}.items() if value is not None}
        try:
            status, text = self._exchange(action, json.dumps(body).encode())
        except (OSError, http.client.HTTPException) as error:
            raise ColdthreadError(f"Cannot reach {self._name}: {error!r}", "unreachable", True) from error
        try:
            answer = dict(json.loads(text))
        except (ValueError, TypeError):
            answer = {}
        if status == 200 and ("epoch" in answer or "generation" in answer):
            return answer
        if {"detail", "code", "retryable"} <= answer.keys():
            raise ColdthreadError(answer["detail"], answer["code"], answer["retryable"])
        code = {502: "unreachable", 503: "unreachable", 504: "unavailable"}.get(status, "failed")
        raise ColdthreadError(f"Something other than {self._name} answered, with {status}.", code, code != "failed")

    async def off_loop(self, work: Callable[..., T], *args, **kwargs) -> T:
        """In threads of its own, since the loop's run the application's sync nodes."""
        self._notice_fork()
        return await asyncio.get_running_loop().run_in_executor(self._threads, partial(work, *args, **kwargs))

    def close(self) -> None:
        while connection := self._take_idle():
            connection.close()

    def _exchange(self, action: str, body: bytes) -> tuple[int, bytes]:
        if connection := self._take_idle():
            try:
                return self._ask(connection, action, body)
            except (OSError, http.client.HTTPException):
                pass  # The server closes idle connections, and both actions are safe to repeat.
        connection = self._new_connection()
        connection.connect()
        connection.sock.settimeout(self._timeout)
        return self._ask(connection, action, body)

    def _ask(self, connection: http.client.HTTPConnection, action: str, body: bytes) -> tuple[int, bytes]:
        try:
            connection.request("POST", self._path + action, body, self._headers)
            response = connection.getresponse()
            text = response.read()
        except BaseException as error:
            connection.close()
            if isinstance(error, TimeoutError):  # Not `unreachable`: it may be busy restoring this very thread.
                message = f"No answer from {self._name} in {self._timeout} s. Try again."
                raise ColdthreadError(message, "unavailable", True) from error
            raise
        if response.will_close or len(self._idle) >= self.CONNECTIONS:
            connection.close()
        else:
            self._idle.append(connection)
        return response.status, text

    def _take_idle(self) -> http.client.HTTPConnection | None:
        self._notice_fork()
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def _notice_fork(self) -> None:
        """A child that shared its parent's sockets could read the answer about another thread."""
        if self._pid != os.getpid():
            self._start()

    def _start(self) -> None:
        self._idle: list[http.client.HTTPConnection] = []
        self._threads = ThreadPoolExecutor(self.CONNECTIONS, "coldthread")
        self._pid = os.getpid()
