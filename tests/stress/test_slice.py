"""A short, seeded slice of the stress suite. It judges promises, not times: those need an idle machine."""

import asyncio
import re
from random import Random

import pytest

from tests.stress.scenarios import SCENARIOS, play
from tests.stress.scenarios.processes import outlive
from tests.stress.servers import FAKETIME, PGBOUNCER
from tests.support.nodes import reaches

SEED, SCALE = 1, 0.02
QUIET = 0.1  # the load where a test brings its own jobs, and the mixed ones would only delay them
NEEDS_PGBOUNCER = pytest.mark.skipif(not PGBOUNCER, reason="pgbouncer is not installed")
FENCE = re.compile(r"j\.node_id = node AND j\.run = \w+\.run")


@pytest.mark.parametrize("name", ["kills", "zombie", "crash", pytest.param("pgbouncer", marks=NEEDS_PGBOUNCER)])
async def test_nothing_is_lost(name):
    report = await play(SCENARIOS[name], SEED, SCALE)
    assert not report.violations, str(report)
    assert report.jobs > 100


async def test_jobs_pass_under_an_old_snapshot():
    report = await play(SCENARIOS["old_snapshot"], SEED, SCALE)
    assert not report.violations, str(report)
    assert report.jobs > 2 * 200_000 * SCALE


@pytest.mark.skipif(not FAKETIME, reason="libfaketime is not installed")
async def test_a_hostile_neighbour_breaks_no_promise():
    report = await play(SCENARIOS["hostile_neighbour"], SEED, SCALE)
    assert not report.violations, str(report)
    assert report.kills_and_stops >= 2


async def test_a_busy_cluster_is_upgraded():
    report = await play(SCENARIOS["upgrade"], SEED, SCALE / 4)
    assert not report.violations, str(report)
    assert report.jobs > 100


async def test_the_checker_fails_without_fencing():
    async def remove_fences(stage):
        async with stage.connection() as connection:
            functions = "SELECT pg_get_functiondef(oid) FROM pg_proc WHERE proname ^@ 'bikesched_' AND prokind = 'f'"
            fenced = [source for [source] in await connection.fetch(functions) if FENCE.search(source)]
            assert fenced
            for source in fenced:
                await connection.execute(FENCE.sub("true", source))

    async def unfenced(trial):
        async with trial.stage(prepare=remove_fences) as stage:
            await outlive(stage, "held")

    report = await play(unfenced, SEED, SCALE, progress_timeout=10)
    assert report.doubly_recorded, str(report)


async def test_the_checker_fails_without_retractions():
    async def drop_retractions(stage):
        async with stage.connection() as connection:
            await connection.execute(
                "CREATE FUNCTION no_row() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';"
                "CREATE TRIGGER mute BEFORE INSERT ON bikesched_stream_items FOR EACH ROW "
                "WHEN (NEW.retracts IS NOT NULL) EXECUTE FUNCTION no_row()"
            )

    async def unretracted(trial):
        async with trial.stage(prepare=drop_retractions, nodes=1, load=QUIET) as stage:
            await asyncio.gather(*(stage.traffic.narration(Random(seed)) for seed in range(20)))

    assert "stream" in (await play(unretracted, SEED, SCALE)).violations


async def test_the_checker_fails_without_the_wake_up():
    async def drop_wake_ups(stage):
        async with stage.connection() as connection:
            await connection.execute(
                "CREATE FUNCTION skip_row() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';"
                "CREATE TRIGGER deaf BEFORE INSERT ON bikesched_inbox FOR EACH ROW WHEN (NEW.kind = 'event') "
                "EXECUTE FUNCTION skip_row()"
            )

    async def unwoken(trial):
        async with trial.stage(prepare=drop_wake_ups, load=QUIET) as stage:
            handle = await stage.traffic.schedule("waiter", "late")
            await reaches(handle, "waiting")
            await asyncio.sleep(0.5)  # let the matcher see the suspension first, or it would find the event
            await stage.client.publish("approved", "late", "late")
            stage.ledger.note("published", handle.id, "late")

    report = await play(unwoken, SEED, SCALE, progress_timeout=2)
    assert report.lost and "missed event" in report.violations, str(report)


async def test_the_checker_fails_without_turns():
    async def unfair(trial):
        async with trial.stage(load=QUIET) as stage:
            async with stage.connection() as connection:
                await connection.execute("UPDATE bikesched_handlers SET fair = false")
            await stage.traffic.tenants()

    report = await play(unfair, SEED, SCALE)
    assert "fairness" in report.violations, str(report)
