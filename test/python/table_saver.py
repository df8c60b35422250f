"""For tests only: the least saver over the tables of Python's PostgresSaver, with both sync and async calls."""

import asyncio
import random
import threading
from contextlib import contextmanager

import psycopg
from langgraph.checkpoint.base import WRITES_IDX_MAP, BaseCheckpointSaver, CheckpointTuple
from psycopg.types.json import Jsonb


def place_of(config):
    return str(config["configurable"]["thread_id"]), config["configurable"].get("checkpoint_ns", "")


def config_of(place, checkpoint_id):
    return {"configurable": {"thread_id": place[0], "checkpoint_ns": place[1], "checkpoint_id": checkpoint_id}}


class TableSaver(BaseCheckpointSaver):
    def __init__(self, url, after):
        """`after` is called with "read" or "write" once each is done."""
        super().__init__()
        self.connection = psycopg.connect(url, autocommit=True)
        self.lock = threading.Lock()
        self.after = after

    @contextmanager
    def transaction(self, kind):
        with self.lock, self.connection.transaction():
            if kind == "read":
                self.connection.execute("set transaction isolation level repeatable read")
            yield self.connection.execute
        self.after(kind)

    def get_tuple(self, config):
        return next(self.list(config, limit=1), None)

    def list(self, config, *, filter=None, before=None, limit=None):
        place = place_of(config)
        with self.transaction("read") as sql:
            rows = sql(
                """select checkpoint_id, parent_checkpoint_id, checkpoint, metadata from checkpoints
                   where thread_id = %s and checkpoint_ns = %s and checkpoint_id = coalesce(%s, checkpoint_id)
                   order by checkpoint_id desc limit %s""",
                [*place, config["configurable"].get("checkpoint_id"), limit],
            ).fetchall()
            tuples = [self.load(sql, place, *row) for row in rows]
        return iter(tuples)

    def load(self, sql, place, checkpoint_id, parent, checkpoint, metadata):
        blobs = sql(
            """select channel, type, blob from checkpoint_blobs where thread_id = %s and checkpoint_ns = %s
               and (channel, version) in (select * from jsonb_each_text(%s)) and type <> 'empty'""",
            [*place, Jsonb(checkpoint["channel_versions"])],
        )
        checkpoint["channel_values"].update({channel: self.serde.loads_typed(value) for channel, *value in blobs})
        writes = sql(
            """select task_id, channel, type, blob from checkpoint_writes
               where thread_id = %s and checkpoint_ns = %s and checkpoint_id = %s order by task_id, idx""",
            [*place, checkpoint_id],
        )
        pending = [(task, channel, self.serde.loads_typed(value)) for task, channel, *value in writes]
        parent_config = parent and config_of(place, parent)
        return CheckpointTuple(config_of(place, checkpoint_id), checkpoint, metadata, parent_config, pending)

    def put(self, config, checkpoint, metadata, new_versions):
        place, values = place_of(config), checkpoint["channel_values"]
        inline = {key: value for key, value in values.items() if isinstance(value, (str, int, float, type(None)))}
        with self.transaction("write") as sql:
            for channel, version in new_versions.items():
                if channel in values and channel not in inline:
                    sql(
                        "insert into checkpoint_blobs values (%s, %s, %s, %s, %s, %s) on conflict do nothing",
                        [*place, channel, version, *self.serde.dumps_typed(values[channel])],
                    )
            parent = config["configurable"].get("checkpoint_id")
            sql(
                "insert into checkpoints values (%s, %s, %s, %s, null, %s, %s) on conflict do nothing",
                [*place, checkpoint["id"], parent, Jsonb({**checkpoint, "channel_values": inline}), Jsonb(metadata)],
            )
        return config_of(place, checkpoint["id"])

    def put_writes(self, config, writes, task_id, task_path=""):
        key = [*place_of(config), config["configurable"]["checkpoint_id"], task_id]
        with self.transaction("write") as sql:
            for index, (channel, value) in enumerate(writes):
                sql(
                    """insert into checkpoint_writes values (%s, %s, %s, %s, %s, %s, %s, %s, %s)
                       on conflict on constraint checkpoint_writes_pkey
                       do update set type = excluded.type, blob = excluded.blob where excluded.idx < 0""",
                    [*key, WRITES_IDX_MAP.get(channel, index), channel, *self.serde.dumps_typed(value), task_path],
                )

    def get_next_version(self, current, channel):
        return f"{int(str(current or 0).split('.')[0]) + 1:032}.{random.random():016}"

    async def aget_tuple(self, config):
        return await asyncio.to_thread(self.get_tuple, config)

    async def alist(self, config, **options):
        for item in await asyncio.to_thread(self.list, config, **options):
            yield item

    async def aput(self, *args):
        return await asyncio.to_thread(self.put, *args)

    async def aput_writes(self, *args):
        return await asyncio.to_thread(self.put_writes, *args)
