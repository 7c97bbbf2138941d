"""Generated handlers, interrupted at commit boundaries and cancelled at random.

BIKESCHED_TEST_SEEDS=0:2000 runs more of them.
"""

import asyncio
import os
import random
from collections import Counter, defaultdict
from itertools import combinations

import asyncpg
import pytest

from bikesched._run.journal import Journal
from bikesched._run.step import UNDO
from bikesched._run.unwind.records import RETURNED
from bikesched._run.unwind.unknown import FRESH_ATTEMPTS
from bikesched._store.session import Session
from tests.sagas.programs import Interpreter, generate
from tests.support.nodes import QUICK
from tests.support.waiting import until

SEEDS = range(*map(int, os.environ.get("BIKESCHED_TEST_SEEDS", "0:40").split(":")))
ROUND = 40


def is_on_last_try(journal):
    """If the last try to find an unknown outcome is cut short, the job rightly ends `compensation_failed`."""
    return any(
        "-outcome:" in step.name and step.attempts >= FRESH_ATTEMPTS and not step.settled
        for step in journal.steps.values()
    )


@pytest.fixture
def interrupted(monkeypatch, seeds):
    """Takes runs away from their node just before or after a commit, and loses answers. Gives the jobs that it hit."""
    chance, hit = random.Random(seeds.start), set()
    apply, next_revision, call = Journal.apply, Journal.next_revision, Session.call

    def sometimes_interrupt(journal):
        if int(journal._run.claim["reference"]) % 2 and chance.random() < 0.08 and not is_on_last_try(journal):
            hit.add(journal._run.id)
            journal._run.hand_back()
            return True
        return False

    def before_a_commit(journal, step, *args, **detail):
        if step.name != RETURNED and sometimes_interrupt(journal):  # no task writes that one, so none can be cancelled
            raise asyncio.CancelledError
        return next_revision(journal, step, *args, **detail)

    def after_a_commit(journal, *args):
        apply(journal, *args)
        sometimes_interrupt(journal)

    async def losing_answers(session, function, *arguments):
        rows = await call(session, function, *arguments)
        if (
            function in ("record_steps", "process_inbox")
            and not session.connection.is_in_transaction()
            and chance.random() < 0.02
        ):
            raise ConnectionResetError
        return rows

    monkeypatch.setattr(Journal, "next_revision", before_a_commit)
    monkeypatch.setattr(Journal, "apply", after_a_commit)
    monkeypatch.setattr(Session, "call", losing_answers)
    return hit


@pytest.mark.parametrize("seeds", [SEEDS[n : n + ROUND] for n in range(0, len(SEEDS), ROUND)], ids=str)
async def test_generated_handlers_keep_every_promise(make_node, dsn, db, seeds, interrupted):
    await db.execute("CREATE TABLE effects (job_id uuid, step text, key text)")
    async with asyncpg.create_pool(dsn, min_size=1, max_size=3) as pool:
        interpreter = Interpreter(pool)
        nodes = [make_node(slots=20), make_node(slots=5)]
        for node in nodes:
            node.handler("program", retry=QUICK)(interpreter.handle)
            await node.start()
        roots = await asyncio.gather(*(launch(nodes[0], interpreter, seed) for seed in seeds))
        await all_end(db)
        await check(db, interpreter, interrupted)

        # With the faults mended, a manual retry brings each tree to success.
        interpreter.mended.update(map(str, seeds))
        retried = [root for root in roots if await root.retry(later="keep")]
        await all_end(db)
        assert retried
        for root in retried:
            info = await root.info()
            assert info.state == "succeeded", await story(db, info.reference)
        assert interpreter.repeats == []
        assert await db.fetch("SELECT key FROM effects GROUP BY key HAVING count(*) > 1") == []
        await check_children(db)


async def launch(node, interpreter, seed):
    chance = random.Random(seed)
    handle = await node.schedule("program", interpreter.add(generate(seed)), reference=seed)
    if chance.random() < 0.4:
        progress = chance.randrange(8)
        while len(interpreter.log[handle.id]) < progress and not (await handle.info()).state.ended:
            await asyncio.sleep(0.02)
        if await handle.cancel():
            interpreter.log[handle.id].append(("cancelled", None))
    return handle


async def all_end(db):
    live = "SELECT reference, state, gate, ending, awaiting, divergence FROM bikesched_jobs WHERE ended_at IS NULL"
    try:
        await until(lambda: db.fetchval(f"SELECT NOT EXISTS ({live})"), 50)
    except AssertionError:
        pytest.fail(f"stuck: {await db.fetch(live)}")


async def check(db, interpreter, interrupted):
    assert interpreter.repeats == []
    steps = defaultdict(list)
    for step in await db.fetch("SELECT * FROM bikesched_steps ORDER BY sequence"):
        steps[step["job_id"]].append(step)
    for job in await db.fetch("SELECT * FROM bikesched_jobs"):
        log = interpreter.log[job["id"]]
        assert job["state"] != "compensation_failed", await story(db, job["reference"])
        assert job["state"] != "succeeded" or ("cancelled", None) not in log
        assert job["state"] != "failed" or "AssertionError" not in job["error"]
        check_undoing(job, steps[job["id"]], log, job["id"] in interrupted)
    effects = Counter(map(tuple, await db.fetch("SELECT job_id, step FROM effects")))
    recorded = "SELECT job_id, name FROM bikesched_steps WHERE kind = 'transaction' AND state = 'succeeded'"
    assert effects == Counter(map(tuple, await db.fetch(recorded)))
    await check_children(db)


def check_undoing(job, steps, log, interrupted):
    no_return = max((step["sequence"] for step in steps if step["kind"] == "no_return"), default=0)
    owed = [
        step["name"]
        for step in reversed(steps)
        if step["compensable"]
        # A compensable step that has failed has an unknown outcome, which is undone however the job ends.
        and (step["state"] == "failed" or (job["state"] != "succeeded" and step["sequence"] > no_return))
    ]
    undone = [name for what, name in log if what == "undone"]
    if interrupted:  # a compensation runs at least once
        undone = list(dict.fromkeys(undone))
    assert undone == owed, job["reference"]
    assert {UNDO + name for name in undone} <= {step["name"] for step in steps if step["state"] == "succeeded"}

    # The same by the handler's own account: a step that it called after another had returned is undone before it.
    for first, second in combinations(undone, 2):
        assert ("passed", first) not in log[: log.index(("called", second))], job["reference"]
    if not interrupted:
        done = {name for what, name in log if what == "done, and can be undone"}
        assert done <= {step["name"] for step in steps if step["compensable"]}, job["reference"]


async def check_children(db):
    """Each recorded step has its children once, and again for each retry that replaced them. No others exist."""
    asked = await db.fetch(
        "SELECT job_id, CASE WHEN n < generation THEN 'bikesched:replaced:' ELSE '' END || name, "
        "generate_series(0, coalesce((children->'count')::integer, 1) - 1) "
        "FROM bikesched_steps, generate_series(0, generation) n WHERE kind IN ('call', 'spawn', 'map')"
    )
    made = await db.fetch("SELECT parent_id, parent_step, position FROM bikesched_jobs WHERE parent_id IS NOT NULL")
    assert Counter(map(tuple, made)) == Counter(map(tuple, asked))


async def story(db, seed):
    rows = await db.fetch(
        "SELECT j.parent_step, j.state, j.error->>'message', s.sequence, s.name, s.state, s.compensable, "
        "s.error->>'message' FROM bikesched_jobs j LEFT JOIN bikesched_steps s ON s.job_id = j.id "
        "WHERE j.reference = $1 ORDER BY j.id, s.sequence",
        seed,
    )
    return "\n".join([f"seed {seed}", *(str(tuple(row)) for row in rows)])
