"""The saver's interface, each call of it passed through `CheckedCalls`."""

from __future__ import annotations

import copy
import json
import time
from collections.abc import AsyncIterator, Collection, Iterator, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, Literal, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)
from langgraph.checkpoint.postgres.base import BasePostgresSaver
from langgraph.checkpoint.serde.base import SerializerProtocol

from coldthread import rewrites
from coldthread.checked_calls import HIDDEN, CheckedCalls, Hidden, SaverRead
from coldthread.errors import ColdthreadError
from coldthread.serve import Serve
from coldthread.session import Call, Session, Write

if TYPE_CHECKING:
    import builtins

    from langgraph.checkpoint.base import DeltaChannelHistory
    from langgraph.checkpoint.serde.types import _Transcript, _TranscriptRef

#: Calls that the wrapper has only if the wrapped saver does.
_OPTIONAL = (
    *("aget_tuple", "alist", "aput", "aput_writes"),
    *("prune", "aprune", "delete_for_runs", "adelete_for_runs", "copy_thread", "acopy_thread"),
    *("get_transcript", "aget_transcript"),
)
_NEW_THREADS = 10_000
_NEW_FOR_SECONDS = 60


class RehydratingSaver(BaseCheckpointSaver[str]):
    """Wraps a `PostgresSaver` or an `AsyncPostgresSaver`, so that a call on an archived thread restores it or fails.

    `url` and `token` are those of `coldthread serve`, by default COLDTHREAD_URL and COLDTHREAD_TOKEN. `timeout` is how
    many seconds a restore may take.
    """

    def __new__(cls, saver: object = None, *_args: object, **_options: object) -> RehydratingSaver:
        # Agent servers tell what a saver can do by the methods that its class overrides.
        lacking = [name for name in _OPTIONAL if saver is not None and _is_inherited(type(saver), name)]
        return super().__new__(_without(cast(type, cls), *lacking) if lacking else cls)

    def __init__(
        self, saver: BaseCheckpointSaver[str], *, url: str | None = None, token: str | None = None, timeout: float = 60
    ) -> None:
        if not isinstance(saver, BasePostgresSaver):
            raise ColdthreadError(
                f"A {type(saver).__name__} is not one of LangGraph's Postgres savers. Wrap that saver itself, "
                "inside any other wrapper. from_conn_string() gives a context manager: wrap what its `with` yields.",
                "usage",
            )
        self._calls = CheckedCalls(Session(saver), Serve(url, token, timeout))
        #: When a thread was last read and had no conversation.
        self._empty_at: dict[str, float] = {}

    @property
    def saver(self) -> BasePostgresSaver:
        """The wrapped saver."""
        return cast(BasePostgresSaver, self._session.saver)

    @property
    def serde(self) -> SerializerProtocol:
        return self.saver.serde

    @serde.setter
    def serde(self, serde: SerializerProtocol) -> None:
        self.saver.serde = serde

    @property
    def config_specs(self) -> builtins.list[Any]:
        return self.saver.config_specs

    def setup(self) -> Any:
        """Await it if the wrapped saver is async."""
        return self._session.saver.setup()

    def close(self) -> None:
        """Leaves the wrapped saver open. The wrapper keeps no connection of its own."""

    def get_next_version(self, current: str | None, channel: None) -> str:
        return self.saver.get_next_version(current, channel)

    def with_allowlist(self, extra_allowlist: Collection[tuple[str, ...]]) -> RehydratingSaver:
        clone = copy.copy(self)
        clone._calls = copy.copy(self._calls)
        clone._calls.session = Session(self.saver.with_allowlist(extra_allowlist))
        return clone

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        found = self._session.wait(self._get_tuple(config))
        return None if found is HIDDEN else found

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        found = await self._session.run(self._get_tuple(config))
        return None if found is HIDDEN else found

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        """With no thread id it lists what is in Postgres, and no archive."""
        yield from self._session.wait(self._list(config, filter=filter, before=before, limit=limit))

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        for each in await self._session.run(self._list(config, filter=filter, before=before, limit=limit)):
            yield each

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return self._session.wait(self._get_delta_channel_history(config, channels))

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return await self._session.run(self._get_delta_channel_history(config, channels))

    def get_transcript(self, *, config: RunnableConfig, ref: _TranscriptRef) -> _Transcript:
        return self._session.wait(self._get_transcript(config, ref))

    async def aget_transcript(self, *, config: RunnableConfig, ref: _TranscriptRef) -> _Transcript:
        return await self._session.run(self._get_transcript(config, ref))

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return self._session.wait(self._put(config, checkpoint, metadata, new_versions))

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return await self._session.run(self._put(config, checkpoint, metadata, new_versions))

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        self._session.wait(self._put_writes(config, writes, task_id, task_path))

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        await self._session.run(self._put_writes(config, writes, task_id, task_path))

    def delete_thread(self, thread_id: str) -> None:
        """Archives the thread and marks it forgotten, also under a hold or a pause. It then reads as empty."""
        self._session.wait(self._calls.forget(str(thread_id)))

    async def adelete_thread(self, thread_id: str) -> None:
        await self._session.run(self._calls.forget(str(thread_id)))

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        """Archives the rows first. Under a hold or a pause it leaves the thread as it is."""
        self._session.wait(rewrites.prune(self._calls, thread_ids, strategy))

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        await self._session.run(rewrites.prune(self._calls, thread_ids, strategy))

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        """Archives the rows first. It finds only runs that have a checkpoint in Postgres."""
        self._session.wait(rewrites.delete_for_runs(self._calls, run_ids))

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        await self._session.run(rewrites.delete_for_runs(self._calls, run_ids))

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        """Restores the source first, and gives the copy its labels."""
        self._session.wait(rewrites.copy_thread(self._calls, str(source_thread_id), str(target_thread_id)))

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        await self._session.run(rewrites.copy_thread(self._calls, str(source_thread_id), str(target_thread_id)))

    @property
    def _session(self) -> Session:
        return self._calls.session

    async def _get_tuple(self, config: RunnableConfig) -> CheckpointTuple | Literal[Hidden.HIDDEN] | None:
        thread_id, namespace, asked = _address_of(config)

        async def read() -> SaverRead[CheckpointTuple | None]:
            found: CheckpointTuple | None = await self._session.invoke("get_tuple", config)
            call: Call = _call_for(namespace, found) if found else {"namespace": namespace, "needs": asked}
            return SaverRead(found, found is not None, call)

        found = await self._calls.read(thread_id, read)
        if found is None and not asked and not namespace:
            if len(self._empty_at) >= _NEW_THREADS:
                self._empty_at.clear()
            self._empty_at[thread_id] = time.monotonic()
        return found

    async def _list(self, config: RunnableConfig | None, **options: Any) -> builtins.list[CheckpointTuple]:
        if not config or _setting(config, "thread_id") is None:
            return await self._session.history(config, **options)
        thread_id, namespace, asked = _address_of(config)

        async def read() -> SaverRead[builtins.list[CheckpointTuple]]:
            found = await self._session.history(config, **options)
            # A trim keeps each namespace's newest checkpoints, so a full page of one namespace misses none.
            full = _setting(config, "checkpoint_ns") is not None and len(found) == (1 if asked else options["limit"])
            call: Call = _call_for(namespace, found[-1]) if found else {"namespace": namespace}
            return SaverRead(found, bool(found), {**call, "history": not full})

        found = await self._calls.read(thread_id, read)
        return [] if found is HIDDEN else found

    async def _get_delta_channel_history(
        self, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        """A trim keeps all that the checkpoints which it keeps are rebuilt from."""
        thread_id, namespace, asked = _address_of(config)

        async def read() -> SaverRead[Mapping[str, DeltaChannelHistory]]:
            histories = await self._session.invoke("get_delta_channel_history", config=config, channels=channels)
            found = any(history["writes"] or "seed" in history for history in histories.values())
            return SaverRead(histories, found, {"namespace": namespace, "needs": asked})

        histories = await self._calls.read(thread_id, read)
        return {channel: {"writes": []} for channel in channels} if histories is HIDDEN else histories

    async def _get_transcript(self, config: RunnableConfig, ref: _TranscriptRef) -> _Transcript:
        thread_id, namespace, asked = _address_of(config)

        async def read() -> SaverRead[_Transcript]:
            transcript = await self._session.invoke("get_transcript", config=config, ref=ref)
            return SaverRead(transcript, True, {"namespace": namespace, "needs": asked})

        transcript = await self._calls.read(thread_id, read)
        if transcript is HIDDEN:
            raise ColdthreadError(f"Thread {json.dumps(thread_id)} was deleted.", "not-found")
        return transcript

    async def _put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        thread_id, namespace, parent = _address_of(config)
        # A first checkpoint would hide an archive for good, so this write alone is checked beforehand too.
        if not parent and not namespace and not self._was_just_empty(thread_id):
            if await self._get_tuple(config) is HIDDEN:
                message = f"The id {json.dumps(thread_id)} cannot start a new conversation yet."
                raise ColdthreadError(f"{message} Use another id, or try later.", "unavailable", True)
            self._empty_at.pop(thread_id, None)
        call: Call = {"namespace": namespace, "needs": parent, "own": checkpoint["id"]}
        call["write"] = "input" if metadata.get("source") == "input" and not namespace else "other"
        write = Write("put", (config, checkpoint, metadata, new_versions))
        return cast(RunnableConfig, await self._calls.write(thread_id, call, config, write))

    async def _put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str
    ) -> None:
        thread_id, namespace, checkpoint_id = _address_of(config)
        call: Call = {"namespace": namespace, "needs": checkpoint_id}
        call["write"] = "answer" if any(channel == "__resume__" for channel, _ in writes) else "other"
        await self._calls.write(thread_id, call, config, Write("put_writes", (config, writes, task_id, task_path)))

    def _was_just_empty(self, thread_id: str) -> bool:
        since = self._empty_at.pop(thread_id, None)
        return since is not None and time.monotonic() - since < _NEW_FOR_SECONDS


def _is_inherited(kind: type, method: str) -> bool:
    return getattr(kind, method, None) is getattr(BaseCheckpointSaver, method, None)


@cache
def _without(wrapper: type, *methods: str) -> type[RehydratingSaver]:
    """A subclass that leaves these methods to `BaseCheckpointSaver`, whose own raise NotImplementedError."""
    inherited = {name: getattr(BaseCheckpointSaver, name, None) for name in methods}
    return type(wrapper.__name__, (wrapper,), {**inherited, "__module__": wrapper.__module__})


def _setting(config: RunnableConfig, name: str) -> Any:
    return config.get("configurable", {}).get(name)


def _address_of(config: RunnableConfig) -> tuple[str, str, str | None]:
    """The thread, the namespace and the checkpoint."""
    checkpoint_id = _setting(config, "checkpoint_id")
    thread_id = str(config["configurable"]["thread_id"])
    return thread_id, _setting(config, "checkpoint_ns") or "", str(checkpoint_id) if checkpoint_id else None


def _call_for(namespace: str, found: CheckpointTuple) -> Call:
    parent = _address_of(found.parent_config)[2] if found.parent_config else None
    return {"namespace": namespace, "needs": parent, "own": _address_of(found.config)[2]}
