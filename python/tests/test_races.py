"""Archives and trims land around the saver's calls. For a longer run, set RACE_ROUNDS and RACE_SEED."""

import asyncio
import copy
import os
import random
import threading

import pytest

from agents import NONE
from support import Chat, around, every_kind

ROUNDS = int(os.environ.get("RACE_ROUNDS", "1"))
SEED = os.environ.get("RACE_SEED", "1")
DURABILITIES = ("async", "sync", "exit")


async def converse(chat, durability, pause=0):
    for send, text in [(chat.say, "a refund"), (chat.answer, "yes"), (chat.say, "thanks")]:
        await send(text, durability=durability)
        await asyncio.sleep(pause)
    assert await chat.state() == {
        "messages": ["a refund", "approval: yes", "thanks", NONE],
        "notes": {"first": "a refund"},
    }


@every_kind
@pytest.mark.parametrize("guard", ["off", "on"])
async def test_no_conversation_notices_what_lands_around_its_calls(site, guarded_site, kind, guard, thread):
    """A write of LangGraph's own goes with its check in one transaction. One with hooks around it is checked after."""
    site = guarded_site if guard == "on" else site
    dice = random.Random(f"{SEED} {kind} {guard}")
    taken = []

    def interfere():
        if mode := dice.choice(["archive", "archive", "trim", *[None] * 57]):
            taken.append(site.do("take", [current], mode))

    async with site.saver(kind) as saver:
        wrappers = [site.wrap(copy.copy(saver)), site.wrap(saver)]
        for method in ("get_tuple", "put", "put_writes"):
            for target in (wrappers[0].saver, wrappers[1]):
                around(target, method, before=interfere, after=interfere)
        for number, durability in enumerate(DURABILITIES * 2 * ROUNDS):
            current = f"{thread} {number}"
            chat = Chat(wrappers[number % 2], current)
            await converse(chat, durability)
            assert len(await chat.history()) == (3 if durability == "exit" else 8)
    assert sum(taken) > 0


@pytest.mark.parametrize("kind", ["sync pipeline", "async pool"])
async def test_nor_a_sweep_that_runs_freely_beside_it(site, kind, thread):
    current, taken, over = [], [], threading.Event()

    def sweep():
        while not over.wait(0.02):
            taken.append(site.do("take", current[-1:]))

    sweeper = threading.Thread(target=sweep)
    sweeper.start()
    try:
        async with site.saver(kind) as saver:
            wrapped = site.wrap(saver)
            while sum(taken) < 3 * ROUNDS:
                assert sweeper.is_alive()
                current.append(f"{thread} {len(current)}")
                # A sweep leaves a thread that changes under it, so the pauses grow until some land.
                await converse(Chat(wrapped, current[-1]), DURABILITIES[len(current) % 3], 0.02 * len(current))
    finally:
        over.set()
        sweeper.join()
