"""Random handlers: a seed gives a program, and one handler runs any program and notes what happens."""

import asyncio
import random
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count

from bikesched import JobCancelled, JobFailed, PermanentError, StepFailed, WaitTimeout, current_step
from bikesched._run.unwind.unknown import FRESH_ATTEMPTS
from tests.steps.helpers import SIDE_BY_SIDE

WEIGHTS = {
    "step": 8,
    "transaction": 4,
    "sleep": 1,
    "event": 1,
    "timeout": 0.5,
    "poll": 1,
    "raise": 0.3,
    "no_return": 0.3,
    "branches": 3,
    "call": 1,
    "spawn": 1,
    "map": 1,
}
NESTING = ("branches", "call", "spawn", "map")


@dataclass
class Instruction:
    kind: str
    name: str
    compensable: bool
    caught: bool
    failures: int  # attempts that raise; three are all of them
    delay: float
    variant: int
    parts: list = field(default_factory=list)  # the programs of branches or of children


def generate(seed):
    chance, numbers = random.Random(seed), count()

    def program(depth):
        kinds = [kind for kind in WEIGHTS if depth < 3 or kind not in NESTING]
        return [
            instruction(kind, depth)
            for kind in chance.choices(kinds, [WEIGHTS[kind] for kind in kinds], k=chance.randint(1, 5 - depth))
        ]

    def instruction(kind, depth):
        parts = chance.randint(2, 3) if kind in ("branches", "map") else int(kind in NESTING)
        return Instruction(
            kind,
            name=f"{kind}-{next(numbers)}",
            compensable=chance.random() < 0.6,
            caught=chance.random() < 0.4,
            failures=chance.choices([0, 1, 3], [16, 3, 1])[0],
            delay=chance.choice([0, 0, 0.002, 0.03]),
            variant=chance.randrange(3),
            parts=[program(depth + 1) for _ in range(parts)],
        )

    return program(0)


class Interpreter:
    """A job's payload is its program's place in `programs`."""

    def __init__(self, pool):
        self.programs = []
        self.log = defaultdict(list)  # by job: (what, step), in order
        self.repeats = []
        self.mended = set()  # the references of trees in which nothing fails any more
        self._pool = pool
        self._places = {}

    def add(self, program):
        if id(program) not in self._places:
            self._places[id(program)] = len(self.programs)
            self.programs.append(program)
        return self._places[id(program)]

    async def handle(self, job):
        await self._run(job, self.programs[job.payload])

    async def _run(self, job, program):
        for instruction in program:
            # A failure that leaves plain gather does not stop the other branches, so that one is never caught.
            caught = instruction.caught and instruction.kind != "branches"
            with suppress(*((StepFailed, WaitTimeout, JobFailed, JobCancelled) if caught else ())):
                await self._perform(job, instruction)

    async def _perform(self, job, it):
        undo = partial(self._undo, job) if it.compensable else None
        self.log[job.id].append(("called", it.name))
        match it.kind:
            case "step":
                assert await job.step(it.name, self._work, job, it, compensate=undo) == it.name
            case "transaction":
                assert await job.transaction(it.name, self._insert, job, it, compensate=undo) == it.name
            case "sleep":
                await job.sleep(it.name, it.delay)
            case "event":
                key = f"{job.id} {it.name}"
                await SIDE_BY_SIDE[it.variant](
                    partial(job.wait_for_event, it.name, "e", key), partial(job.publish, f"tell {it.name}", "e", key)
                )
            case "timeout":
                with suppress(WaitTimeout):
                    await job.wait_for_event(it.name, "never", 1, timeout=it.delay)
            case "poll":
                await job.poll(it.name, self._ready, job, it, every=0.01)
            case "raise" if job.reference not in self.mended:
                raise PermanentError(it.name)
            case "no_return":
                await job.drop_compensations(it.name)
            case "branches":
                await SIDE_BY_SIDE[it.variant](*(partial(self._run, job, part) for part in it.parts))
            case "call":
                await job.call(it.name, "program", self.add(it.parts[0]))
            case "spawn":
                child = await job.spawn(it.name, "program", self.add(it.parts[0]), detach=it.variant == 2)
                if it.variant:
                    await child.result()
            case "map":
                await job.map(it.name, "program", map(self.add, it.parts), parallelism=it.variant or None)
        self.log[job.id].append(("passed", it.name))

    async def _work(self, job, it):
        await self._note_if_recorded(job)
        await asyncio.sleep(it.delay)
        if await self._fails(job, it):
            raise OSError(it.name)
        self.log[job.id].append(("done, and can be undone" if it.compensable else "done", it.name))
        return it.name

    async def _fails(self, job, it):
        attempt = current_step().attempt
        if attempt > it.failures or job.reference in self.mended:
            return False
        # The last try to find an unknown outcome gets an answer, or the job would rightly end `compensation_failed`.
        is_ending = "SELECT ending IS NOT NULL FROM bikesched_jobs WHERE id = $1"
        return attempt < FRESH_ATTEMPTS or not await asyncio.shield(self._pool.fetchval(is_ending, job.id))

    async def _insert(self, connection, job, it):
        await connection.execute("INSERT INTO effects VALUES ($1, $2, $3)", job.id, it.name, current_step().key)
        return await self._work(job, it)

    async def _ready(self, job, it):
        self.log[job.id].append(("checked", it.name))
        return self.log[job.id].count(("checked", it.name)) > it.variant

    async def _undo(self, job, name):
        await self._note_if_recorded(job)
        self.log[job.id].append(("undone", name))

    async def _note_if_recorded(self, job):
        name = current_step().name
        query = (  # a failed step is called again only to find an unknown outcome
            "SELECT state = 'succeeded' OR state = 'failed' AND unknown_calls IS NULL "
            "FROM bikesched_steps WHERE job_id = $1 AND name = $2"
        )
        # Shielded, because asyncpg cannot give a connection back from inside a cancelled anyio scope.
        if await asyncio.shield(self._pool.fetchval(query, job.id, name)):
            self.repeats.append((job.reference, name))
