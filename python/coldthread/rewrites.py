"""`prune`, `delete_for_runs` and `copy_thread`: the saver's own calls that remove or overwrite some of a thread's rows.

Each runs in a REPEATABLE READ transaction, which commits only if `serve` has archived the very rows that it changed.
Otherwise it is rolled back, `serve` archives them, and it runs again.
"""

import json
import logging
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from psycopg import Rollback
from psycopg.errors import SerializationFailure

from coldthread.checked_calls import HIDDEN, CheckedCalls, SaverRead
from coldthread.errors import ColdthreadError
from coldthread.session import TABLES, Session

_log = logging.getLogger("coldthread")

_ROUNDS = 8
#: Any insert or update brings a new xmin. Null for a thread with no rows.
_FINGERPRINT = "select md5(string_agg(version, ',' order by version)) as digest from ({}) rows(version)".format(
    " union all ".join(f"select '{table}' || xmin::text from {table} where thread_id = %(id)s" for table in TABLES)
)
_THREADS_OF_RUNS = "select distinct thread_id::text from checkpoints where metadata->>'run_id' = any(%(runs)s)"
_SPAN = """select min(checkpoint->>'id' collate "C") as oldest, max(checkpoint->>'id' collate "C") as head
  from checkpoints where thread_id = %(id)s"""
#: The guard refuses any write at this isolation level. What it protects is in the store by the time of the commit.
_PASS_GUARD = "select set_config('coldthread.restoring', 'on', true)"


async def prune(calls: CheckedCalls, thread_ids: Sequence[str], strategy: str) -> None:
    """Restores nothing: pruning is for freeing Postgres."""
    if isinstance(thread_ids, str):
        raise TypeError("thread_ids must be a sequence of thread ids, not a str")
    for thread_id in map(str, thread_ids):
        if strategy == "delete":
            await calls.forget(thread_id)
        elif not await _prune_thread(calls, thread_id, strategy):
            _log.warning("A thread was not pruned: coldthread must keep its rows for now")


async def _prune_thread(calls: CheckedCalls, thread_id: str, strategy: str) -> bool:
    async def threads(_: Session) -> list[str]:
        return [thread_id]

    return await _rewrite(calls, threads, lambda on: on.invoke("prune", [thread_id], strategy=strategy), whole=False)


async def delete_for_runs(calls: CheckedCalls, run_ids: Sequence[str]) -> None:
    async def threads(on: Session) -> list[str]:
        return [row["thread_id"] for row in await on.query(_THREADS_OF_RUNS, {"runs": [*map(str, run_ids)]})]

    if not await _rewrite(calls, threads, lambda on: on.invoke("delete_for_runs", run_ids), whole=True):
        raise _not_now()


async def copy_thread(calls: CheckedCalls, source: str, target: str) -> None:
    async def threads(_: Session) -> list[str]:
        return [source, target]

    # The copy's checkpoints may be older than the deleted chat's, and would then be taken for its late writes.
    if (await calls.call_catalog(target, {})).next == "forgotten":
        raise ColdthreadError(f"The id {json.dumps(target)} was a deleted chat's. Copy to another id.", "refused")
    if not await _rewrite(calls, threads, lambda on: on.invoke("copy_thread", source, target), whole=True):
        raise _not_now()
    [span] = await calls.session.query(_SPAN, {"id": target})
    if span["head"]:
        await calls.call_catalog(target, {"write": "other", "own": span["head"], "copyOf": (source, span["oldest"])})


async def _rewrite(
    calls: CheckedCalls,
    threads: Callable[[Session], Awaitable[list[str]]],
    change: Callable[[Session], Awaitable[object]],
    *,
    whole: bool,
) -> bool:
    """Returns False, and changes nothing, under a hold or a pause. `whole`: restores the threads first."""
    session = calls.session
    archived: dict[str, str | None] = {}
    for attempt in range(_ROUNDS):
        await session.sleep(0.05 * max(0, attempt - 1) ** 2)
        restored = {}
        for thread_id in await threads(session) if whole else []:
            restored[thread_id] = await calls.read(thread_id, partial(_read_whole, session, thread_id))
        if HIDDEN in restored.values():
            return False
        try:
            async with session.transaction("repeatable read") as transaction:
                before = {each: await _fingerprint(transaction, each) for each in await threads(transaction)}
                if whole and before != restored:
                    continue
                await transaction.query(_PASS_GUARD)
                await change(transaction)
                at_risk = [
                    each
                    for each, digest in before.items()
                    if digest not in (None, archived.get(each), await _fingerprint(transaction, each))
                ]
                if at_risk:
                    raise Rollback
        except SerializationFailure:
            continue
        if not at_risk:
            return True
        for thread_id in at_risk:
            if not (await calls.post("preserve", await calls.call_catalog(thread_id, {})))["removable"]:
                return False
            archived[thread_id] = before[thread_id]
    raise ColdthreadError("The thread keeps changing. Try again once its run has ended.", "unavailable", True)


async def _read_whole(session: Session, thread_id: str) -> SaverRead[str | None]:
    digest = await _fingerprint(session, thread_id)
    return SaverRead(digest, digest is not None, {"history": True})


async def _fingerprint(session: Session, thread_id: str) -> str | None:
    [row] = await session.query(_FINGERPRINT, {"id": thread_id})
    digest: str | None = row["digest"]
    return digest


def _not_now() -> ColdthreadError:
    # An application may show this to its user, who must not learn of a hold.
    return ColdthreadError("The thread cannot be changed in this way now. Try later.", "refused")
