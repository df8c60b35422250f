"""Subclasses of the real savers, as applications write them."""

import asyncio

from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver

DELETE_RUNS = """with gone as (delete from checkpoints where metadata->>'run_id' = any(%(runs)s) returning *)
  delete from checkpoint_writes w using gone
  where (w.thread_id, w.checkpoint_ns, w.checkpoint_id) = (gone.thread_id, gone.checkpoint_ns, gone.checkpoint_id)"""
COPY_THREAD = [
    statement
    for table in ("checkpoints", "checkpoint_blobs", "checkpoint_writes")
    for statement in (
        f"delete from {table} where thread_id = %(target)s",
        f"""insert into {table} select (jsonb_populate_record(t, jsonb_build_object('thread_id', %(target)s::text))).*
          from {table} t where thread_id = %(source)s""",
    )
]


class ThreadedSaver(PostgresSaver):
    """The sync saver with async twins, which are all that the conformance suite calls."""

    async def alist(self, config, **options):
        for each in await asyncio.to_thread(lambda: [*self.list(config, **options)]):
            yield each


def _in_thread(method):
    return lambda self, *args, **options: asyncio.to_thread(getattr(self, method), *args, **options)


for _method in ("get_tuple", "put", "put_writes", "delete_thread", "prune"):
    setattr(ThreadedSaver, f"a{_method}", _in_thread(_method))


class FullSaver(PostgresSaver):
    """With the calls that LangGraph's own saver lacks."""

    def delete_for_runs(self, run_ids):
        with self._cursor() as cursor:
            cursor.execute(DELETE_RUNS, {"runs": [*run_ids]})

    def copy_thread(self, source_thread_id, target_thread_id):
        with self._cursor() as cursor:
            for statement in COPY_THREAD:
                cursor.execute(statement, {"source": source_thread_id, "target": target_thread_id})


class AsyncFullSaver(AsyncPostgresSaver):
    async def adelete_for_runs(self, run_ids):
        async with self._cursor() as cursor:
            await cursor.execute(DELETE_RUNS, {"runs": [*run_ids]})

    async def acopy_thread(self, source_thread_id, target_thread_id):
        async with self._cursor() as cursor:
            for statement in COPY_THREAD:
                await cursor.execute(statement, {"source": source_thread_id, "target": target_thread_id})
