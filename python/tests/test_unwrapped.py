"""An application that has not changed at all, under the default settings."""

import time

import pytest

from agents import NONE, deep_agent
from support import EVERYTHING, Chat, both_styles


def sweep(site, thread):
    """Tries again while the thread is being written to."""
    for _ in range(100):
        if (report := site.do("archive", {**EVERYTHING, "threadIds": [thread]}))["archived"]:
            return report
        time.sleep(0.02)
    raise AssertionError(report)


@both_styles
async def test_a_graph_has_its_conversation_after_a_sweep_also_in_mid_turn(site, kind, thread):
    async with site.saver(kind) as saver:
        chat = Chat(saver, thread)
        await chat.say("one")
        before = len(site.checkpoints(thread))
        assert sweep(site, thread)["trimmed"] == 1
        assert len(site.checkpoints(thread)) < before
        await chat.say("two", meanwhile=lambda: sweep(site, thread))
        await chat.say("a refund")
        assert sweep(site, thread)["trimmed"] == 1
        await chat.answer("yes")
        messages = ["one", NONE, "two", NONE, "a refund", "approval: yes"]
        assert await chat.state() == {"messages": messages, "notes": {"first": "one"}}


@pytest.mark.parametrize("wrapped", [False, True], ids=["unwrapped", "wrapped"])
async def test_so_has_a_deep_agent_before_its_first_snapshot_and_after(site, thread, wrapped):
    said = []
    async with site.saver("sync connection") as saver:
        chat = Chat(site.wrap(saver) if wrapped else saver, thread, deep_agent)

        async def say(text, **options):
            said.append(text)
            assert (await chat.say(text, **options))[-1].text == " ".join(said)

        await say("first")
        sweep(site, thread)
        await say("second", meanwhile=lambda: sweep(site, thread))
        # Deep Agents stores a snapshot after 50 updates, and a turn makes four.
        for number in range(12):
            await say(f"more{number}")
        before = len(site.checkpoints(thread))
        assert sweep(site, thread)["trimmed"] == (0 if wrapped else 1)
        assert len(site.checkpoints(thread)) < before / 4
        await say("/a")
        await say("later", meanwhile=lambda: sweep(site, thread))
        await say("/b")
        sweep(site, thread)
        await say("last")
        state = await chat.state()
        assert ([*state["files"]], len(state["messages"])) == (["/a", "/b"], 4 * len(said) + 2)
