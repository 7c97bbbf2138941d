"""psycopg's connections as `connection=`: alone, under SQLAlchemy and under Django."""

import asyncio
import threading
from datetime import UTC, datetime

import psycopg
import pytest
from django.db import OperationalError, connections
from pydantic import BaseModel
from sqlalchemy import create_engine
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from bikesched import Bikesched, FixedRate, InvalidArgument, JobScheduled, SerializationError, TypedJob, WrongType
from bikesched._store.inserts import MAX_ROWS
from tests.integrations.connections import KINDS, caller_on, django_alias, engine_on
from tests.node.test_pooler import PGBOUNCER, pooled  # noqa: F401
from tests.support.waiting import until

AWKWARD = "a \"b\" \\ {c,NULL} 'd' %s $1 é🚲\n"
COUNTS = """SELECT (SELECT count(*) FROM bikesched_jobs WHERE name = 'echo'), (SELECT count(*) FROM bikesched_events),
                   (SELECT count(*) FROM bikesched_recurrences)"""


class Order(BaseModel):
    number: int


async def write_one_of_each(caller, key):
    face = caller.face
    await caller.join(face.publish, "event", key)
    await caller.join(face.send, "mailbox", key)
    await caller.join(face.recurring(key).set, "tick", FixedRate(3600))
    return await caller.join(face.schedule, "echo", key)


async def share_the_fate_of_transactions(node, dsn, db):
    @node.handler("echo")
    async def echo(job):
        return job.payload

    for done, kind in enumerate(KINDS):
        async with caller_on(kind, dsn, node) as caller:
            for _ in range(2):  # the second time, the connection is known and nothing precedes the first write
                await write_one_of_each(caller, "rolled back")
                await caller.run(caller.connection.rollback)
            handle = await write_one_of_each(caller, kind)
            async with caller.savepoint_that_rolls_back():
                await write_one_of_each(caller, "in a savepoint")
            assert tuple(await db.fetchrow(COUNTS)) == (done,) * 3, kind
            await caller.run(caller.connection.commit)
        assert tuple(await db.fetchrow(COUNTS)) == (done + 1,) * 3, kind
        assert [mailbox.key for mailbox in await node.admin.mailboxes()] == list(KINDS)[: done + 1]
        assert await node.job(handle.id).result(20) == kind


async def test_writes_share_the_fate_of_the_transaction_and_of_a_savepoint(node, dsn, db):
    await share_the_fate_of_transactions(node, dsn, db)


@pytest.mark.skipif(PGBOUNCER is None, reason="PgBouncer is not installed")
async def test_the_same_behind_pgbouncer(make_node, pooled, db):  # noqa: F811
    async with make_node(pooled, poll_interval=0.05) as node:
        await share_the_fate_of_transactions(node, pooled, db)


async def test_options_and_awkward_text_are_stored_as_through_asyncpg(producer, dsn, db):
    options = {
        "at": datetime(2100, 1, 2, 3, 4, 5, 6, UTC), "priority": -(2**31 - 1), "attempts": 70_000, "run_timeout": 1e-3,
        "reference": AWKWARD, "group": "NULL", "start_within": 5, "metadata": {AWKWARD: None},
    }  # fmt: skip
    columns = "payload, run_at, priority, max_attempts, run_timeout, reference, group_key, start_by, metadata"
    first = await producer.schedule("a", AWKWARD, idempotency_key=AWKWARD, **options)
    for kind in ("psycopg", "psycopg async", "Django"):
        async with caller_on(kind, dsn, producer) as caller:
            again = await caller.join(caller.face.schedule, "a", idempotency_key=AWKWARD)
            await caller.join(caller.face.schedule_many, "a", [AWKWARD] * 2, **options)
            await caller.run(caller.connection.commit)
        assert (again.id, again.created) == (first.id, False)
    assert [row["count"] for row in await db.fetch(f"SELECT count(*) FROM bikesched_jobs GROUP BY {columns}")] == [7]


@pytest.mark.parametrize("autocommit", [False, True])
async def test_a_list_that_takes_several_statements_is_all_or_none(producer, dsn, db, autocommit):
    await db.execute("ALTER TABLE bikesched_jobs ADD CHECK (payload <> '-1')")

    def schedule(last):
        with psycopg.connect(dsn, autocommit=autocommit) as connection:
            producer.sync.schedule_many("a", [*range(MAX_ROWS), last], connection=connection)
            connection.rollback()

    with pytest.raises(psycopg.errors.CheckViolation):
        await asyncio.to_thread(schedule, -1)
    assert await db.fetchval("SELECT count(*) FROM bikesched_jobs") == 0
    await asyncio.to_thread(schedule, 0)
    assert await db.fetchval("SELECT count(*) FROM bikesched_jobs") == autocommit * (MAX_ROWS + 1)


async def test_types_and_hooks_apply_and_observers_stay_on_the_loop(producer, dsn):
    job, seen = TypedJob("order", Order), []
    producer.on_schedule(lambda name: {"hooked": name})
    producer.observe(lambda record: seen.append((type(record), threading.current_thread())))
    async with caller_on("psycopg", dsn, producer) as caller:
        with pytest.raises(SerializationError):
            await caller.join(producer.sync.schedule, job, "no order")
        handle = await caller.join(producer.sync.schedule, job, Order(number=1))
        await caller.run(caller.connection.commit)
    assert (await producer.job(handle.id).info()).metadata == {"hooked": "order"}
    await until(lambda: seen)
    assert seen == [(JobScheduled, threading.current_thread())]


def test_a_script_needs_no_started_node(dsn):
    bikesched = Bikesched(dsn)
    try:
        with psycopg.connect(dsn) as connection:
            handle = bikesched.sync.schedule("a", connection=connection)
        assert handle.info().state == "scheduled"
    finally:
        bikesched.sync.stop()


async def test_a_dropped_connection_of_djangos_raises_djangos_error_and_is_replaced(producer, dsn, db):
    alias = django_alias(dsn, CONN_MAX_AGE=None)
    async with caller_on("Django", dsn, producer) as caller:
        await caller.run(caller.connection.close)
        caller.connection = await caller.run(connections.__getitem__, alias)
        await caller.join(producer.sync.schedule, "a")
        await db.execute("SELECT pg_terminate_backend($1, 20000)", caller.connection.connection.info.backend_pid)
        for _ in range(2):
            with pytest.raises(OperationalError):
                await caller.join(producer.sync.schedule, "a")
        await caller.run(caller.connection.close_if_unusable_or_obsolete)
        await caller.join(producer.sync.schedule, "a")
    assert await db.fetchval("SELECT count(*) FROM bikesched_jobs") == 2


async def test_what_cannot_work_is_refused_before_anything_is_written(producer, dsn, server_dsn, db):
    def refused(connection, error, complaint):
        with pytest.raises(error, match=complaint):
            producer.sync.schedule("a", connection=connection)

    def blocking():
        with psycopg.connect(server_dsn) as other, psycopg.connect(dsn, client_encoding="LATIN1") as latin:
            refused(other, InvalidArgument, "another database")
            assert other.execute("SELECT 1").fetchone() == (1,)
            refused(latin, InvalidArgument, "client_encoding LATIN1")
        refused(other, InvalidArgument, "closed")
        refused(engine_on(dsn), WrongType, "take a connection first")
        refused(db, WrongType, "leave out .sync")
        refused(AsyncSession(engine_on(dsn, create_async_engine)), WrongType, "leave out .sync")
        refused(Session(create_engine("sqlite://")), InvalidArgument, "not sqlite")
        sqlite = django_alias(dsn, ENGINE="django.db.backends.sqlite3")
        refused(connections[sqlite], InvalidArgument, "must be on PostgreSQL.* is SQLite")

    await asyncio.to_thread(blocking)
    with psycopg.connect(dsn) as connection, pytest.raises(WrongType, match=r"call bikesched\.sync"):
        await producer.schedule("a", connection=connection)
    assert await db.fetchval("SELECT count(*) FROM bikesched_jobs") == 0
