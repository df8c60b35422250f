"""`prune`, `delete_for_runs` and `copy_thread`."""

import pytest
from langgraph.checkpoint.postgres import PostgresSaver

from agents import NONE, Context
from coldthread import ColdthreadError
from savers import FullSaver
from support import EVERYTHING, TWO_TURNS, Chat, Once, every_kind


def archived_checkpoints(site, thread):
    rows = site.sql(
        "select (row_counts->>'checkpoints')::int from coldthread.archives where thread_id = %s order by generation",
        thread,
    )
    return [count for (count,) in rows]


def in_run(thread, run_id):
    return {"configurable": {"thread_id": thread}, "metadata": {"run_id": run_id}}


@every_kind
async def test_prune_archives_the_history_first_and_only_when_there_is_some(guarded_site, kind, thread):
    site = guarded_site
    async with site.chat(kind, thread) as chat:
        await chat.say("one")
        count = len(site.checkpoints(thread))
        for _ in range(2):
            await chat.ask_saver("prune", [thread, "unknown"])
            assert (len(await chat.history()), archived_checkpoints(site, thread)) == (1, [count])
        assert await chat.say("two") == TWO_TURNS["messages"]


async def test_prune_takes_no_checkpoint_that_was_written_after_the_archive(site, thread):
    async with site.chat("sync connection", thread) as other:
        late_turn = Once(lambda: other.graph.invoke({"messages": ["two"]}, other.config))

        class Overtaken(PostgresSaver):
            def _cursor(self, **options):
                if archived_checkpoints(site, thread):
                    late_turn()
                return super()._cursor(**options)

        async with site.chat("sync connection", thread, saver_class=Overtaken) as chat:
            await chat.say("one")
            count = len(site.checkpoints(thread))
            chat.checkpointer.prune([thread])
            assert late_turn.fired
            assert (archived_checkpoints(site, thread), await chat.state()) == ([count, 2 * count], TWO_TURNS)


async def test_a_pruned_thread_keeps_its_labels_and_is_not_taken_for_a_deleted_one(open_site):
    site = open_site()
    async with site.chat("sync connection", "t") as chat:
        await chat.say("one", context=Context("alice"))
        chat.checkpointer.prune(["t"])
        await chat.say("two", context=Context("bob"))
        chat.checkpointer.prune(["t"])
        report = site.do("archive", EVERYTHING)
        assert (report["forgotten"], report["archived"], site.labels("t")) == (0, 1, {"user_id": ["alice", "bob"]})
        assert (await chat.state(), len(await chat.history())) == (TWO_TURNS, 1)


async def test_prune_restores_nothing_and_costs_a_swept_thread_none_of_its_history(site, thread):
    async with site.chat("sync connection", thread) as chat:
        await chat.say("one")
        site.take(thread)
        chat.checkpointer.prune([thread])
        assert site.status(thread) == "archived"
        await chat.state()
        site.take(thread, "trim")
        await chat.say("two")
        chat.checkpointer.prune([thread])
        roots = site.sql("select count(*) from checkpoints where thread_id = %s and checkpoint_ns = ''", thread)
        assert (site.status(thread), roots) == ("trimmed", [(1,)])
        assert (await chat.state(), len(await chat.history())) == (TWO_TURNS, 8)


async def test_prune_to_delete_forgets_and_bad_arguments_change_nothing(site, thread):
    async with site.chat("sync connection", thread) as chat:
        await chat.say("one")
        rows = site.checkpoints(thread)
        with pytest.raises(TypeError):
            chat.checkpointer.prune(thread, strategy="delete")
        with pytest.raises(ValueError, match="Unknown prune strategy"):
            chat.checkpointer.prune([thread], strategy="most")
        with chat.bare.conn.transaction(), pytest.raises(ColdthreadError, match="Commit first"):
            chat.checkpointer.prune([thread])
        assert site.checkpoints(thread) == rows
        chat.checkpointer.prune([thread], strategy="delete")
        assert (site.status(thread), archived_checkpoints(site, thread)) == ("forgotten", [len(rows)])


@pytest.mark.parametrize("obstacle", ["hold", "pause", "outage"])
async def test_no_row_goes_under_a_hold_a_pause_or_an_outage(open_site, obstacle, caplog):
    site = open_site()
    async with site.chat("sync connection", "t", saver_class=FullSaver) as chat:
        await chat.say("one", config=in_run("t", "r"), context=Context("alice"))
        await Chat(chat.checkpointer, "other").say("one", context=Context("bob"))
        rows = site.checkpoints("t")
        if obstacle == "hold":
            site.do("placeHold", {"where": {"user_id": "alice"}, "case": "LIT-1", "reason": "court order"})
        else:
            site.do(*{"pause": ["pause", "incident"], "outage": ["goDown"]}[obstacle])
        saver = chat.checkpointer
        calls = [lambda: saver.delete_for_runs(["r"]), lambda: saver.copy_thread("other", "t")]
        if obstacle == "outage":
            calls.append(lambda: saver.prune(["t"]))
        else:
            saver.prune(["t"])
            assert "was not pruned" in caplog.text
        for call in calls:
            with pytest.raises(ColdthreadError) as failure:
                call()
            assert failure.value.code == ("unreachable" if obstacle == "outage" else "refused")
            assert "hold" not in f"{failure.value} {caplog.text}"
        assert site.checkpoints("t") == rows


async def test_a_deleted_run_is_archived_and_stays_out_even_of_a_trimmed_thread(site, thread):
    async with site.chat("sync connection", thread, saver_class=FullSaver) as chat:
        await chat.say("one", config=in_run(thread, "first run"))
        await chat.say("regretted", config=in_run(thread, "second run"))
        site.take(thread, "trim")
        chat.checkpointer.delete_for_runs(["second run"])
        assert (await chat.state())["messages"] == ["one", NONE]
        assert "regretted" in str(site.do("replay", thread)["messages"])
        site.do("restore", {"all": True, "prefix": thread})
        assert (await chat.state())["messages"] == ["one", NONE]
        site.take(thread)
        assert await chat.say("two") == TWO_TURNS["messages"]


@pytest.mark.parametrize("mode", ["archive", "trim"])
async def test_a_copy_has_the_whole_history_and_the_labels_of_its_source(site, thread, mode):
    async with site.chat("sync connection", thread, saver_class=FullSaver) as chat:
        await chat.say("a refund", context=Context("customer"))
        await chat.answer("yes", context=Context("manager"))
        rows = site.checkpoints(thread)
        site.take(thread, mode)
        chat.checkpointer.copy_thread(thread, copy := f"{thread} copy")
        assert (site.checkpoints(copy), site.labels(copy)) == (rows, {"user_id": ["customer", "manager"]})
        assert site.do("take", [copy]) == 1
        assert site.status(copy) == "archived"


async def test_a_copy_has_the_labels_that_only_the_sources_archive_knows(site, thread):
    async with site.chat("sync connection", thread, saver_class=FullSaver) as chat:
        await chat.say("one", context=Context("customer"))
        await chat.say("two", context=Context("agent"))
        site.take(thread)
        # As after a rebuild.
        site.sql("delete from coldthread.live_threads where thread_id = %s", thread)
        chat.checkpointer.copy_thread(thread, copy := f"{thread} copy")
        assert site.labels(copy) == {"user_id": ["customer", "agent"]}


async def test_a_copy_archives_what_it_overwrites_and_refuses_a_deleted_chats_id(site, thread):
    async with site.chat("sync connection", thread, saver_class=FullSaver) as chat:
        target = Chat(chat.checkpointer, copy := f"{thread} copy")
        await chat.say("one")
        await target.say("overwritten")
        count = len(site.checkpoints(copy))
        chat.checkpointer.copy_thread(thread, copy)
        assert ((await target.state())["messages"], archived_checkpoints(site, copy)) == (["one", NONE], [count])
        chat.checkpointer.delete_thread(copy)
        with pytest.raises(ColdthreadError, match="Copy to another id"):
            chat.checkpointer.copy_thread(thread, copy)
