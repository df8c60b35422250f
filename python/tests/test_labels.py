import uuid
from decimal import Decimal
from enum import Enum
from functools import partial

import pytest
from langgraph.checkpoint.base import empty_checkpoint
from pydantic import BaseModel

from agents import Context, support_agent
from coldthread.labels import labels_of_run
from support import Chat, both_styles

CUSTOMER = uuid.UUID("5b0c7d0e-1111-4222-8333-44445555aaaa")


class Account(BaseModel):
    user_id: uuid.UUID
    api_key: str


class Plan(Enum):
    GOLD = "gold"


@both_styles
@pytest.mark.parametrize(
    ("schema", "given"),
    [
        (dict, {"context": {"user_id": CUSTOMER, "api_key": "sk-secret"}}),
        (Context, {"context": Context(CUSTOMER)}),
        (Account, {"context": Account(user_id=CUSTOMER, api_key="sk-secret")}),
        (dict, {"configurable": {"user_id": CUSTOMER}}),
        (dict, {"metadata": {"user_id": CUSTOMER}}),
    ],
    ids=["dict", "dataclass", "pydantic", "configurable", "metadata"],
)
async def test_a_run_labels_its_thread_and_sends_nothing_else(site, kind, thread, schema, given):
    configurable = {"thread_id": thread, **given.get("configurable", {})}
    config = {"configurable": configurable, "metadata": given.get("metadata", {})}
    async with site.saver(kind) as saver:
        chat = Chat(site.wrap(saver), thread, partial(support_agent, context_schema=schema))
        await chat.say("one", config=config, context=given.get("context"))
    assert site.labels(thread) == {"user_id": [str(CUSTOMER)]}
    assert site.sql("select 1 from coldthread.live_threads t where t::text like '%%sk-secret%%'") == []


async def test_whoever_answers_an_approval_does_not_become_the_owner(site, thread):
    async with site.chat("sync connection", thread) as chat:
        await chat.say("a refund")
        await chat.answer("yes", context=Context("manager"))
        await chat.say("thanks", context=Context("customer"))
    assert site.labels(thread) == {"user_id": ["customer", "manager"]}


@pytest.mark.parametrize("autocommit", [True, False])
async def test_a_write_that_is_the_wrappers_first_call_is_labelled_too(site, thread, autocommit):
    configurable = {
        "thread_id": thread,
        "checkpoint_ns": "",
        "checkpoint_id": empty_checkpoint()["id"],
        "user_id": CUSTOMER,
    }
    async with site.saver("sync connection", autocommit=autocommit) as saver:
        site.wrap(saver).put({"configurable": configurable}, empty_checkpoint(), {}, {})
        saver.conn.commit()
    assert site.labels(thread) == {"user_id": [str(CUSTOMER)]}


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (42, "42"),
        (0, "0"),
        (True, "true"),
        (Decimal("1.50"), "1.50"),
        (Plan.GOLD, "gold"),
        (" a\0\ud800 ", "a\ufffd"),
        *[(each, None) for each in (None, " ", b"a", ["a"], {"a": 1}, object(), len, Context("a"))],
        (Account(user_id=CUSTOMER, api_key="sk-secret"), None),
    ],
)
def test_only_a_plain_value_or_an_id_is_a_label(value, text):
    assert labels_of_run({"configurable": {"key": value}}, ["key"]) == ([("key", text)] if text else [])
