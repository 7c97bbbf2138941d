"""A job that streams through random failures, and a reader who reconnects at random. The stress suite uses them too.

Each call of a step's function has a token of its own, which it puts in its items and returns. So the job's recorded
results say which items a reader must end with, whatever happened on the way.
"""

import asyncio
import secrets
from contextlib import aclosing
from random import Random

from bikesched import current_step
from tests.streams.reading import TOKENS, shown

ITEMS = 4  # from each call


def plot(random):
    """A payload: the steps of each restart of the job, in groups that run side by side."""
    chapters = [
        [[f"step-{group}-{n}" for n in range(random.choice([1, 1, 3]))] for group in range(random.randint(1, 3))]
        for _ in range(random.choice([1, 1, 2, 3]))
    ]
    return {"seed": random.random(), "chapters": chapters, "tokens": []}


async def narrate(job):
    """Returns the tokens of the calls that count, in their groups."""
    plot = job.payload
    (groups, *later), tokens = plot["chapters"], [*plot["tokens"]]
    for number, names in enumerate(groups):
        tokens.append(await asyncio.gather(*(job.step(name, _tell, plot["seed"]) for name in names)))
        await job.emit(f"pause-{number}", TOKENS, f"pause-{len(tokens)}")
    if later:
        await job.restart({**plot, "chapters": later, "tokens": tokens})
    return tokens


async def _tell(seed) -> str:
    step, token = current_step(), secrets.token_hex(4)
    random = Random(f"{seed} {step.name} {step.attempt}")
    fails_at = random.randrange(ITEMS) if step.attempt < 3 and random.random() < 0.35 else None
    for n in range(ITEMS):
        step.emit(TOKENS, f"{token}.{n}")
        await asyncio.sleep(random.choice([0, 0.002, 0.01]))
        if n == fails_at:
            raise ConnectionError("a planned failure")
    return token


class Listener:
    """Keeps what it has read across its connections."""

    def __init__(self, random):
        self.entries = []
        self._random = random

    async def listen(self, connect):
        """Read until the job has ended, each time through the handle that `connect` gives."""
        while True:
            after = self.entries[-1].cursor if self.entries else None
            async with aclosing(connect().stream(TOKENS, after=after)) as entries:
                async for entry in entries:
                    self.entries.append(entry)
                    if self._random.random() < 0.2:
                        break
                else:
                    return
            await asyncio.sleep(self._random.choice([0, 0.005, 0.03]))

    @property
    def values(self):
        return shown(self.entries)


def fault_in(values, tokens):
    """What is wrong with a reader's values, given the job's tokens. Only the steps of one group may interleave."""
    rest = list(values)
    for number, group in enumerate(tokens, 1):
        size = len(group) * ITEMS
        told, pause, rest = rest[:size], rest[size : size + 1], rest[size + 1 :]
        for token in group:
            if [value for value in told if value.startswith(token)] != [f"{token}.{n}" for n in range(ITEMS)]:
                return f"call {token} has other items than it emitted: {values}"
        if pause != [f"pause-{number}"]:
            return f"pause {number} is out of place: {values}"
    return f"these items are from no call that counts: {rest}" if rest else None
