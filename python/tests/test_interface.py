"""The wrapper stands in for the saver."""

import inspect

import pytest
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.conformance.report import ProgressCallbacks
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.postgres import PostgresSaver, ShallowPostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver, AsyncShallowPostgresSaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from coldthread import ColdthreadError, RehydratingSaver
from savers import AsyncFullSaver, ThreadedSaver
from support import TWO_TURNS, Chat, every_kind


async def passed_by(saver, capabilities=None):
    passed = set()

    @checkpointer_test(name="saver")
    async def registered():
        yield saver

    def note(capability, test, success, error):
        passed.update([(capability, test)] if success else [])

    await validate(registered, capabilities=capabilities, progress=ProgressCallbacks(on_test_result=note))
    return passed


@every_kind
async def test_it_passes_what_the_bare_saver_passes_of_the_conformance_suite(open_site, kind):
    site = open_site()
    async with site.saver(kind, None if "async" in kind else ThreadedSaver) as saver:
        bare = await passed_by(saver)
        site.sql("truncate checkpoints, checkpoint_blobs, checkpoint_writes")
        assert await passed_by(site.wrap(saver)) == bare
    assert {capability for capability, _ in bare} == {
        "put",
        "put_writes",
        "get_tuple",
        "list",
        "delete_thread",
        "prune",
    }


async def test_and_of_a_saver_that_copies_threads_and_deletes_runs(site):
    extras = {"copy_thread", "delete_for_runs"}
    async with site.saver("async pool", AsyncFullSaver) as saver:
        bare = await passed_by(saver, extras)
        assert await passed_by(site.wrap(saver), extras) == bare
    assert {capability for capability, _ in bare} == extras


@pytest.mark.parametrize("saver", [PostgresSaver, AsyncPostgresSaver, ShallowPostgresSaver, AsyncShallowPostgresSaver])
def test_it_has_every_public_method_of_the_savers_with_the_same_parameters(saver):
    # The first two call get_tuple, and the third makes a saver.
    left = {"get", "aget", "from_conn_string"}
    for name, member in inspect.getmembers(saver):
        if name.startswith("_") or name in left or not (callable(member) or isinstance(member, property)):
            continue
        assert name in vars(RehydratingSaver)
        if callable(member):
            assert [*inspect.signature(vars(RehydratingSaver)[name]).parameters] == [
                *inspect.signature(member).parameters
            ]


async def test_it_claims_no_call_that_the_saver_lacks(site):
    async with site.saver("sync connection") as saver:
        wrapped = site.wrap(saver)
        assert isinstance(wrapped, RehydratingSaver)
        assert type(wrapped).copy_thread is BaseCheckpointSaver.copy_thread
        with pytest.raises(NotImplementedError):
            wrapped.delete_for_runs(["r"])
        with pytest.raises(NotImplementedError):
            await wrapped.aget_tuple({"configurable": {"thread_id": "t"}})


async def test_a_clone_with_an_allowlist_restores_too_and_leaves_the_original_alone(site, thread):
    async with site.saver("sync connection") as saver:
        wrapped = site.wrap(saver)
        wrapped.serde = strict = JsonPlusSerializer(allowed_msgpack_modules=None)
        clone = wrapped.with_allowlist([("agents", "Context")])
        assert clone.serde is not strict
        assert wrapped.serde is saver.serde is strict
        await Chat(wrapped, thread).say("one")
        site.take(thread)
        assert await Chat(clone, thread).say("two") == TWO_TURNS["messages"]


def test_it_takes_only_a_postgres_saver(site):
    for other in (InMemorySaver(), PostgresSaver.from_conn_string(site.url)):
        with pytest.raises(ColdthreadError, match="is not one of LangGraph's Postgres savers"):
            site.wrap(other)
