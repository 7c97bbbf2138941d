"""What the tests of streams share."""

import asyncio

from bikesched import Item, Retracted, Stream, current_step
from tests.steps.helpers import PATIENCE

TOKENS = Stream("tokens", str)
STATUS = Stream("status", int, keep=1)


async def say(*words):
    for word in words:
        current_step().emit(TOKENS, word)


async def read(handle, stream=TOKENS, after=None):
    """All that a reader gets until the job has ended."""
    async with asyncio.timeout(PATIENCE):
        return [entry async for entry in handle.stream(stream, after=after)]


async def take(reader, count):
    async with asyncio.timeout(PATIENCE):
        return [await anext(reader) for _ in range(count)]


def shown(entries):
    """The values that a reader who obeys retractions ends with."""
    items = []
    for entry in entries:
        if isinstance(entry, Retracted):
            items = [item for item in items if item.step != entry.step or item.cursor <= entry.after]
        else:
            items.append(entry)
    return [item.value for item in items]


def story(entries):
    return [entry.value if isinstance(entry, Item) else f"retract {entry.step}" for entry in entries]
