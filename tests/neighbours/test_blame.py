"""Who is blamed when nodes die."""

import asyncio
import signal

from tests.neighbours.workers import pids_that_began, supervised, unsupervised
from tests.support.databases import dsn_with
from tests.support.nodes import node_of
from tests.support.waiting import until


async def kill_a_node_under(jobs, spawn, dsn):
    worker = unsupervised(spawn, dsn, node_timeout=1)
    await worker.wait_for_output("harmless begins", 60, count=jobs)
    worker.kill()


async def test_a_job_survives_five_nodes_that_are_killed_under_it(producer, spawn, dsn, tmp_path):
    handle = await producer.schedule("harmless", str(tmp_path / "go"))
    for _ in range(5):
        await kill_a_node_under(1, spawn, dsn)
    (tmp_path / "go").touch()
    unsupervised(spawn, dsn)
    await handle.result(60)


async def test_two_kills_in_a_row_halve_the_jobs_that_share_a_node(producer, spawn, dsn, tmp_path):
    handles = await producer.schedule_many("harmless", [str(tmp_path / "go")] * 100)
    for _ in range(2):
        await kill_a_node_under(100, spawn, dsn)
    worker = unsupervised(spawn, dsn)
    await worker.wait_for_output("harmless begins", 60, count=50)
    await (await producer.schedule("block", 0)).result(20)  # other jobs still get the free slots
    assert len(pids_that_began(worker, "harmless")) == 50
    (tmp_path / "go").touch()
    for handle in handles:
        await handle.result(30)


async def test_recorded_steps_do_not_let_a_leaking_job_kill_its_neighbour(producer, spawn, dsn, db, tmp_path):
    innocent, leaking = await producer.schedule("harmless", str(tmp_path / "go")), await producer.schedule("leak", 4)
    worker = supervised(spawn, dsn, node_timeout=1.5)
    await worker.wait_for_output("harmless begins", 90, count=3)
    await (await producer.schedule("block", 0)).result(20)
    assert (await leaking.info()).state != "running"  # both are suspects, and so are kept apart
    (tmp_path / "go").touch()
    await innocent.result(30)
    await leaking.result(90)
    assert len(pids_that_began(worker, "harmless")) == 3


async def test_a_job_that_others_have_nearly_ruined_runs_without_them(producer, spawn, dsn, db, tmp_path):
    innocent = await producer.schedule("harmless", str(tmp_path / "go"))
    await db.execute(
        "UPDATE bikesched_jobs SET state = 'running', lane = NULL, node_id = gen_random_uuid(), crashes = 9, blame = 8;"
        "SELECT bikesched_recover(NULL)"
    )
    await producer.schedule_many("poison", range(200))
    worker = unsupervised(spawn, dsn)
    await worker.wait_for_output("harmless begins", 60)
    await until(lambda: db.fetchval("SELECT count(*) = 1 FROM bikesched_jobs WHERE state = 'running'"))
    (tmp_path / "go").touch()
    await innocent.result(20)
    assert await worker.wait() == -signal.SIGKILL  # the others have their turn now


async def test_a_suspect_that_outlasts_its_probation_lets_the_next_one_in(make_node, producer, db, monkeypatch):
    monkeypatch.setattr("bikesched._node.dispatch.suspects.PROBATION", 0.1)
    handles, both = await producer.schedule_many("long", range(2)), asyncio.Barrier(2)
    await db.execute(
        "UPDATE bikesched_jobs SET state = 'running', lane = NULL, node_id = gen_random_uuid(), crashes = 1;"
        "SELECT bikesched_recover(NULL)"
    )
    assert await db.fetchval("SELECT max(cohort) FROM bikesched_jobs") == 1
    node = make_node()

    @node.handler("long")
    async def long(job):
        await both.wait()

    await node.start()
    for handle in handles:
        await handle.result(20)


async def test_the_grant_that_frees_a_frozen_nodes_locks_is_named(producer, make_node, spawn, dsn, db, caplog):
    database = await db.fetchval("SELECT current_database()")
    old, new = f"old_{database}", f"new_{database}"
    for role in (old, new):
        await db.execute(
            f"CREATE ROLE {role} LOGIN PASSWORD 'x'; GRANT ALL ON ALL TABLES IN SCHEMA public TO {role};"
            f"GRANT ALL ON ALL FUNCTIONS IN SCHEMA public TO {role}"
        )
    await producer.schedule("freeze")
    frozen = unsupervised(spawn, dsn_with(dsn, user=old, password="x"), node_timeout=1, migrate=False)
    await frozen.wait_for_output("freezing", 60)
    grant = f"GRANT pg_signal_backend TO {new}"
    async with make_node(dsn_with(dsn, user=new, password="x"), migrate=False) as node:
        await until(lambda: grant in caplog.text)
        doctor = spawn("bikesched", "doctor", "--json", env={"BIKESCHED_DSN": dsn})
        assert await doctor.wait(60) == 1 and grant in doctor.output
        await db.execute(grant)
        node_of(node).worker.recovery._start_round()  # rather than wait for its next round
        await until(lambda: db.fetchval("SELECT pg_try_advisory_xact_lock(1)"))
