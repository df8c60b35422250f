"""A user comes back to a thread that has been archived, trimmed, deleted or erased."""

import asyncio
import uuid
from pathlib import Path

import pytest
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.postgres import ShallowPostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncShallowPostgresSaver

from agents import NONE
from coldthread import ColdthreadError
from support import TWO_TURNS, Chat, Once, around, both_styles, every_kind, result_of

ERASURE = {"reason": "asked", "overrideRetention": True}


@every_kind
async def test_an_approval_that_was_archived_inside_a_subgraph_resumes(site, kind, thread):
    async with site.chat(kind, thread) as chat:
        await chat.say("a refund")
        site.take(thread)
        assert site.checkpoints(thread) == []
        assert await chat.answer("yes") == ["a refund", "approval: yes"]
    assert site.sql("select distinct actor from coldthread.journal where details->>'cause' = 'returning'") == [("bot",)]


@both_styles
async def test_a_trimmed_thread_stays_so_until_its_history_is_wanted(site, kind, thread):
    async with site.chat(kind, thread) as chat:
        await chat.say("one")
        oldest = site.checkpoints(thread)[0]
        site.take(thread, "trim")
        assert len(await chat.history(limit=1)) == 1
        await chat.say("two")
        assert len(await chat.history(limit=5)) == 5
        assert site.status(thread) == "trimmed"
        assert len(await chat.history(limit=6)) == 6
        site.take(thread, "trim")
        assert len(await chat.history()) == 8
        site.take(thread, "trim")
        assert await chat.state(checkpoint_id=oldest) == {"messages": []}
        assert site.status(thread) == "live"


@every_kind
@pytest.mark.parametrize("guard", ["off", "on"])
async def test_a_sweep_in_the_middle_of_a_turn_loses_nothing(site, guarded_site, kind, thread, guard):
    site = guarded_site if guard == "on" else site
    async with site.chat(kind, thread) as chat:
        await chat.say("one")
        await chat.say("two", meanwhile=lambda: site.take(thread))
        assert site.status(thread) == "live"
        assert await chat.state() == TWO_TURNS


@both_styles
async def test_an_empty_reading_is_not_believed_if_the_thread_was_restored_just_after_it(site, kind, thread):
    async with site.chat(kind, thread) as chat:
        await chat.say("one")
        site.take(thread)
        around(chat.bare, "get_tuple", after=(hook := Once(lambda: site.do("restore", {"threadIds": [thread]}))))
        assert await chat.say("two") == TWO_TURNS["messages"]
        assert hook.fired


@both_styles
async def test_a_first_checkpoint_does_not_hide_an_archive(site, kind, thread):
    async with site.chat(kind, thread) as chat:
        await chat.say("one")
        site.take(thread)
        root = {"configurable": {"thread_id": thread, "checkpoint_ns": ""}}
        await chat.ask_saver("put", root, empty_checkpoint(), {}, {})
        assert site.status(thread) == "live"


@both_styles
async def test_a_thread_that_cannot_be_restored_fails_and_gains_no_row(site, kind, thread):
    async with site.chat(kind, thread) as chat:
        await chat.say("one")
        site.take(thread)
        archive = Path(site.folder, site.do("show", thread)["key"])
        away = archive.rename(f"{archive}.away")
        with pytest.raises(ColdthreadError) as failure:
            await chat.say("two")
        assert (failure.value.code, failure.value.retryable, site.checkpoints(thread)) == ("damaged", False, [])
        away.rename(archive)
        assert await chat.say("two") == TWO_TURNS["messages"]


async def test_with_serve_and_the_store_gone_only_an_archived_chat_fails(open_site):
    site = open_site()
    async with site.saver("sync connection") as sync, site.saver("async pool") as not_sync:
        savers = {"sync": site.wrap(sync), "async": site.wrap(not_sync)}
        chats = {
            state: [Chat(saver, f"{state} {style}") for style, saver in savers.items()]
            for state in ("new", "live", "trimmed", "archived", "deleted")
        }
        for state in ("live", "trimmed", "archived", "deleted"):
            for chat in chats[state]:
                await chat.say("one")
        for style, chat in zip(savers, chats["deleted"], strict=True):
            site.take(f"trimmed {style}", "trim")
            site.take(f"archived {style}")
            await chat.ask_saver("delete_thread", f"deleted {style}")

        site.do("goDown")
        for chat in chats["new"] + chats["deleted"]:
            assert await chat.say("hello") == ["hello", NONE]
        for chat in chats["live"] + chats["trimmed"]:
            assert await chat.say("two") == TWO_TURNS["messages"]
        for style, chat in zip(savers, chats["archived"], strict=True):
            with pytest.raises(ColdthreadError, match="Cannot reach `coldthread serve`") as failure:
                await chat.say("two")
            assert (failure.value.code, failure.value.retryable) == ("unreachable", True)
            assert site.checkpoints(f"archived {style}") == []

        site.do("comeBack")
        for chat in chats["archived"]:
            assert await chat.say("two") == TWO_TURNS["messages"]


@both_styles
async def test_a_deleted_chat_stays_away_and_its_id_starts_anew_also_under_a_hold(site, kind, thread):
    async with site.chat(kind, thread) as chat:
        await chat.ask_saver("delete_thread", thread)
        await chat.say("one")
        await chat.ask_saver("delete_thread", thread)
        assert (site.status(thread), await chat.state()) == ("forgotten", {})
        assert await chat.say("again") == ["again", NONE]
        site.hold(thread)
        await chat.ask_saver("delete_thread", thread)
        assert (site.status(thread), await chat.history()) == ("forgotten", [])


@both_styles
async def test_what_a_run_writes_after_its_chat_was_deleted_goes_too(site, kind, thread):
    async with site.chat(kind, thread) as chat:
        await chat.say("one")
        await chat.say("two", meanwhile=lambda: site.do("forget", thread))
        assert site.checkpoints(thread) != []
        assert (await chat.state(), site.checkpoints(thread)) == ({}, [])


async def test_under_a_pause_a_deleted_chat_is_hidden_and_keeps_its_rows(open_site):
    site = open_site()
    async with site.chat("async connection", "t") as chat:
        await chat.say("secret")
        rows = site.checkpoints("t")
        site.do("pause", "incident")
        await chat.ask_saver("delete_thread", "t")
        assert (await chat.state(), await chat.history()) == ({}, [])
        assert site.checkpoints("t") == rows
        with pytest.raises(ColdthreadError, match="cannot start a new conversation yet"):
            await chat.say("new")
        assert await chat.state() == {}


@pytest.mark.parametrize("kind", ["sync connection", "async pipeline"])
@pytest.mark.parametrize("guard", ["off", "on"])
async def test_a_run_whose_thread_is_erased_ends_and_leaves_nothing(site, guarded_site, kind, thread, guard):
    site = guarded_site if guard == "on" else site
    async with site.chat(kind, thread) as chat:
        await chat.say("one")
        with pytest.raises(ColdthreadError, match="was erased while this run was in flight"):
            await chat.say("two", meanwhile=lambda: site.do("erase", {"threadIds": [thread], **ERASURE}))
        for table in ("checkpoints", "checkpoint_blobs", "checkpoint_writes"):
            assert site.sql(f"select count(*) from {table} where thread_id = %s", thread) == [(0,)]
        assert await chat.say("new") == ["new", NONE]


async def test_in_uuid_columns_every_spelling_of_an_id_is_the_same_thread(open_site):
    site = open_site()
    for table in ("checkpoints", "checkpoint_blobs", "checkpoint_writes"):
        site.sql(f"alter table {table} alter thread_id type uuid using thread_id::uuid")
    thread = uuid.uuid4()
    async with site.saver("sync connection") as bare:
        saver = site.wrap(bare)
        await Chat(saver, str(thread).upper()).say("one")
        site.take(str(thread))
        assert await Chat(saver, thread.hex).say("two") == TWO_TURNS["messages"]
        site.take(str(thread))
        assert await Chat(saver, thread).state() == TWO_TURNS
        saver.delete_thread(f"{{{thread}}}")
        assert (site.status(str(thread)), await Chat(saver, thread).state()) == ("forgotten", {})


async def test_the_shallow_savers_come_back_too_and_lose_nothing_in_mid_turn(open_site):
    site = open_site()
    site.sql("drop table checkpoints, checkpoint_blobs, checkpoint_writes, checkpoint_migrations")
    for kind in ("sync connection", "sync pipeline", "async pool"):
        shallow = AsyncShallowPostgresSaver if "async" in kind else ShallowPostgresSaver
        async with site.chat(kind, kind, saver_class=shallow) as chat:
            await result_of(chat.checkpointer.setup())
            await chat.say("one")
            site.take(kind)
            await chat.say("two", meanwhile=lambda kind=kind: site.take(kind))
            assert await chat.state() == TWO_TURNS
            await chat.ask_saver("delete_thread", kind)
            assert await chat.say("new") == ["new", NONE]


async def test_an_async_saver_takes_sync_calls_from_other_threads_only(site, thread):
    async with site.chat("async connection", thread) as chat:
        await chat.say("one")
        site.take(thread)
        with pytest.raises(asyncio.InvalidStateError):
            chat.checkpointer.delete_thread(thread)
        state = await asyncio.to_thread(chat.graph.invoke, {"messages": ["two"]}, chat.config)
        assert state == TWO_TURNS
