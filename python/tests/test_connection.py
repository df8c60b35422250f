"""What the wrapper asks of the saver's connection, and of `serve`."""

import asyncio
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psycopg
import pytest
from langgraph.checkpoint.postgres import PostgresSaver

from agents import NONE
from coldthread import ColdthreadError
from support import TWO_TURNS, Chat, Once, around, every_kind, result_of

STRICT = "-c default_transaction_isolation=repeatable\\ read"


@contextmanager
def stand_in(answer):
    """Something of the test's own where the wrapper expects `serve`."""
    handler = type("Handler", (BaseHTTPRequestHandler,), {"do_POST": answer, "log_message": lambda *_: None})
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def counting(cursor_class, statements):
    class Counting(cursor_class):
        def execute(self, query, *args, **options):
            statements.append(str(query))
            return super().execute(query, *args, **options)

    return Counting


@every_kind
async def test_a_call_on_a_new_or_live_thread_costs_one_statement_and_no_request(site, kind, thread):
    statements, calls, requests = [], [], []
    cursor = counting(psycopg.AsyncCursor if "async" in kind else psycopg.Cursor, statements)
    async with site.saver(kind, cursor_factory=cursor) as saver:
        with stand_in(requests.append) as url:
            wrapped = site.wrap(saver, url=url)
            for method in ("get_tuple", "put", "put_writes"):
                around(wrapped, method, after=lambda: calls.append(1))
            chat = Chat(wrapped, thread)
            await chat.say("one", context={"user_id": "alice"})
            await chat.say("two", context={"user_id": "alice"})
    own = [each for each in statements if "checkpoint_ns" not in each]
    assert (len(own), requests) == (len(calls), [])
    assert all("saver_call" in each for each in own)
    assert site.sql(
        "select count(*) from pg_locks l join pg_database d on d.oid = l.database and datname = %s "
        "where locktype = 'advisory' and objsubid = 1",
        site.name,
    ) == [(0,)]


@pytest.mark.parametrize("kind", ["sync connection", "async pipeline", "async pool"])
async def test_it_works_where_transactions_default_to_repeatable_read(site, kind, thread):
    async with site.chat(kind, thread, options=STRICT) as chat:
        await chat.say("one")
        site.take(thread)
        await chat.say("two", meanwhile=lambda: site.take(thread))
        assert await chat.state() == TWO_TURNS


async def test_it_works_on_a_pool_without_autocommit(site, thread):
    async with site.chat("sync pool", thread, autocommit=False) as chat:
        await chat.say("one")
        site.take(thread)
        assert await chat.say("two") == TWO_TURNS["messages"]


async def test_it_follows_the_search_path_from_call_to_call(open_site):
    odd = 'Tenant "b"'
    site = open_site(schemas=["public", odd])
    async with site.chat("sync connection", "t") as chat:
        use = lambda path: chat.bare.conn.execute(f"set search_path = {path}")  # noqa: E731
        chat.bare.conn.execute('create schema "Tenant ""b"""; create schema empty', prepare=False)
        use('"Tenant ""b"""')
        chat.checkpointer.setup()
        await chat.say("other")
        use("empty, public")
        await chat.say("one")
        assert site.do("archive", {"olderThan": 0})["archived"] == 2
        assert await chat.say("two") == TWO_TURNS["messages"]

        # The first schema's thread is now at the epoch that the second's will have once it is restored.
        use('"Tenant ""b"""')
        restore = Once(lambda: site.do("restore", {"threadIds": ["t"], "schema": odd}))
        around(chat.bare, "get_tuple", after=restore)
        assert (await chat.state())["messages"] == ["other", NONE]
        assert restore.fired


@pytest.mark.parametrize("kind", ["sync connection", "async connection", "sync pipeline"])
class TestInsideATransaction:
    @pytest.fixture
    async def chat(self, guarded_site, kind, thread):
        async with guarded_site.chat(kind, thread, autocommit=False) as chat:
            await chat.say("one")
            await result_of(chat.bare.conn.commit())
            yield chat

    async def test_a_thread_is_restored_and_the_turn_commits_or_rolls_back_with_it(self, guarded_site, chat, thread):
        guarded_site.take(thread)
        assert await chat.say("undone") == ["one", NONE, "undone", NONE]
        await result_of(chat.bare.conn.rollback())
        await chat.say("two")
        durability = await result_of(chat.bare.conn.execute("show synchronous_commit"))
        assert await result_of(durability.fetchone()) == {"synchronous_commit": "on"}
        await result_of(chat.bare.conn.commit())
        assert await chat.state() == TWO_TURNS

    async def test_a_sweep_may_follow_a_read_but_not_a_write(self, guarded_site, chat, thread):
        config = (await chat.call(chat.graph, "get_state", chat.config)).config
        guarded_site.take(thread)
        await chat.ask_saver("put_writes", config, [("notes", {})], "task")
        assert guarded_site.status(thread) == "live"
        assert guarded_site.do("take", [thread]) == 0
        with pytest.raises(ColdthreadError, match="Commit first"):
            await chat.ask_saver("delete_thread", thread)
        await result_of(chat.bare.conn.commit())
        await chat.ask_saver("delete_thread", thread)
        assert await chat.state() == {}

    async def test_repeatable_read_is_refused_and_the_transaction_goes_on(self, chat):
        connection = chat.bare.conn
        await result_of(connection.execute("set transaction isolation level repeatable read"))
        with pytest.raises(ColdthreadError, match="Call the saver at READ COMMITTED"):
            await chat.state()
        assert await result_of((await result_of(connection.execute("select 1 as n"))).fetchone()) == {"n": 1}


async def test_a_role_that_may_not_call_the_function_is_granted_it_or_told_and_loses_nothing(open_site):
    site = open_site()
    site.sql("create table orders (kind text); grant all on orders to app")
    deny = "revoke execute on function coldthread.saver_call from app"
    site.sql(deny)
    site.do("goDown")
    for kind, autocommit in [("sync connection", False), ("sync pipeline", True), ("async pipeline", False)]:
        async with site.chat(kind, "t", autocommit=autocommit) as chat:
            await result_of(chat.bare.conn.execute("insert into orders values (%s)", [kind]))
            with pytest.raises(ColdthreadError, match=r"permission denied.*Run `coldthread init`.*Cannot reach"):
                await chat.say("one")
            await result_of(chat.bare.conn.commit())
    assert site.sql("select count(*) from orders") == [(3,)]

    site.do("comeBack")
    for kind in ("sync pipeline", "async pool"):
        site.sql(deny)
        async with site.chat(kind, kind) as chat:
            assert await chat.say("one") == ["one", NONE]
            await chat.say("two", meanwhile=lambda: site.sql(deny))
            assert (await chat.state(), len(await chat.history())) == (TWO_TURNS, 8)


async def test_a_subclass_finds_its_write_committed_when_it_returns(site, thread):
    seen = []

    class Notifying(PostgresSaver):
        def put(self, config, checkpoint, *rest):
            written = super().put(config, checkpoint, *rest)
            seen.append(checkpoint["id"] in site.checkpoints(thread))
            return written

    async with site.chat("sync connection", thread, saver_class=Notifying) as chat:
        await chat.say("one")
    assert set(seen) == {True}


async def test_an_archive_that_a_rebuild_has_not_reached_does_not_pass_for_a_new_thread(open_site):
    site = open_site()
    async with site.chat("sync connection", "archived") as chat:
        await chat.say("one")
        site.take("archived")
        site.sql("truncate coldthread.packed_archives, coldthread.threads cascade")
        site.sql("update coldthread.control set rebuilding = true")
        with pytest.raises(ColdthreadError, match="rebuil"):
            await chat.say("two")
        assert await Chat(chat.checkpointer, "new").say("one") == ["one", NONE]


async def test_serve_refuses_a_saver_on_another_database(site, guarded_site, thread):
    async with site.chat("sync connection", thread) as chat, guarded_site.saver("sync connection") as elsewhere:
        await chat.say("one")
        with pytest.raises(ColdthreadError, match="does not use the database that this server is set to"):
            site.wrap(elsewhere).delete_thread(thread)
        assert (await chat.state())["messages"] == ["one", NONE]


async def test_only_coldthreads_own_answer_counts_and_no_error_shows_the_token(site, thread):
    def sign_in_page(request):
        request.send_response(200)
        request.end_headers()
        request.wfile.write(b'{"sign": "in"}')

    over = threading.Event()
    with stand_in(sign_in_page) as page, stand_in(lambda _: over.wait()) as silent:
        cases = {
            "failed": {"url": page},
            "unavailable": {"url": silent, "timeout": 0.2},
            "unauthenticated": {"token": "ct_secret"},
            "usage": {"token": "secret\nsecret"},
        }
        async with site.saver("sync connection") as saver:
            for code, options in cases.items():
                with pytest.raises(ColdthreadError) as failure:
                    site.wrap(saver, **options).delete_thread(thread)
                assert (failure.value.code, failure.value.retryable) == (code, code == "unavailable")
                assert "secret" not in str(failure.value)
        over.set()


async def test_a_restore_that_hangs_holds_up_no_other_chat_on_the_connection(site, thread):
    asked, over = threading.Event(), threading.Event()
    async with site.saver("async connection") as saver:
        await Chat(site.wrap(saver), thread).say("one")
        site.take(thread)
        with stand_in(lambda _: (asked.set(), over.wait())) as url:
            wrapped = site.wrap(saver, url=url)
            returning = asyncio.create_task(Chat(wrapped, thread).say("two"))
            assert await asyncio.to_thread(asked.wait, 60)
            assert await Chat(wrapped, f"{thread} too").say("one") == ["one", NONE]
            assert not returning.done()
            over.set()
            with pytest.raises(ColdthreadError):
                await returning
