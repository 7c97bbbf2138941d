"""`job.transaction` on a blocking sessionmaker, a Django alias, and an async sessionmaker on psycopg."""

import asyncio
import threading
from contextlib import suppress

import pytest
from django.db import connections, transaction
from sqlalchemy import QueuePool, text
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import Session, sessionmaker

from bikesched import JobFailed, current_step
from tests.integrations.connections import django_alias, engine_on
from tests.node.test_pooler import PGBOUNCER, pooled  # noqa: F401
from tests.support.nodes import ONCE, QUICK
from tests.support.waiting import until

IN_TRANSACTION = "SELECT count(*) FROM pg_stat_activity WHERE application_name ~ '^bikesched [0-9a-f]{32}'"


@pytest.fixture
async def numbers(db):
    await db.execute("CREATE TABLE numbers (n integer UNIQUE DEFERRABLE INITIALLY DEFERRED)")
    return lambda: db.fetchval("SELECT ARRAY(SELECT n FROM numbers ORDER BY n)")


@pytest.fixture(params=["SQLAlchemy", "Django"])
def using(request, dsn):
    engine = engine_on(dsn, poolclass=QueuePool)
    yield sessionmaker(engine) if request.param == "SQLAlchemy" else django_alias(dsn)
    engine.dispose()


def execute(given, statement):
    if isinstance(given, Session):
        given.execute(text(statement))
    else:
        connections[given.alias].cursor().execute(statement)  # as the ORM finds it


async def test_the_work_commits_once_with_its_record(node, using, numbers, db):
    attempts = []

    def insert(given, number: int) -> int:
        attempts.append(current_step().attempt)
        execute(given, f"INSERT INTO numbers VALUES ({number})")
        node.sync.schedule("follow-up", connection=given)
        if isinstance(given, Session):
            given.commit()
        if len(attempts) == 1:
            raise RuntimeError("once")
        if len(attempts) == 2:
            execute(given, f"INSERT INTO numbers VALUES ({number})")  # fails only at the commit
        return number

    @node.handler("write", retry=QUICK)
    async def write(job):
        number = await job.transaction("insert", insert, 5, using=using)
        await job.sleep("replay", 0.01)
        return number

    assert await (await node.schedule("write")).result(20) == 5
    assert (attempts, await numbers()) == ([1, 2, 3], [5])
    assert await db.fetchval("SELECT count(*) FROM bikesched_jobs") == 2


@pytest.mark.parametrize("ending", ["cancel", "timeout"])
async def test_a_function_that_is_given_up_on_frees_its_locks_and_commits_nothing(node, using, numbers, db, ending):
    inside, go_on, ended = threading.Event(), threading.Event(), threading.Event()

    def insert(given) -> None:
        execute(given, "INSERT INTO numbers VALUES (1)")
        inside.set()
        with suppress(Exception):
            execute(given, "SELECT pg_sleep(60)")
        go_on.wait(60)
        for _ in range(2):
            with suppress(Exception):
                execute(given, "INSERT INTO numbers VALUES (2)")
                if isinstance(given, Session):
                    given.commit()
            if isinstance(given, Session):
                with suppress(Exception):
                    given.rollback()
        ended.set()

    @node.handler("write", retry=ONCE)
    async def write(job):
        await job.transaction("insert", insert, using=using, timeout=0.25 if ending == "timeout" else None)

    handle = await node.schedule("write")
    await until(inside.is_set)
    if ending == "cancel":
        await until(lambda: db.fetchval(f"{IN_TRANSACTION} AND wait_event = 'PgSleep'"))
        await handle.cancel()
    await db.execute("INSERT INTO numbers VALUES (1)", timeout=20)
    go_on.set()
    await until(ended.is_set)
    await until(lambda: all(thread.name != "bikesched-transaction" for thread in threading.enumerate()))
    assert await numbers() == [1]


async def test_steps_queue_for_transaction_connections(make_node, using, numbers, db):
    most, inside = 0, set()

    def insert(given, number: int) -> None:
        nonlocal most
        inside.add(number)
        execute(given, f"INSERT INTO numbers SELECT {number} FROM pg_sleep(0.02)")
        most = max(most, len(inside))
        inside.remove(number)

    async with make_node(transaction_connections=2) as node:

        @node.handler("write")
        async def write(job):
            await job.transaction("insert", insert, job.payload, using=using)

        await asyncio.gather(*(handle.result(20) for handle in await node.schedule_many("write", range(8))))
    assert most <= 2
    assert await numbers() == list(range(8))


async def test_djangos_on_commit_runs_after_the_commit_and_a_broken_block_is_no_success(node, dsn, numbers):
    alias, committed = django_alias(dsn), []

    def insert(connection, number: int) -> None:
        execute(connection, f"INSERT INTO numbers VALUES ({number})")
        transaction.on_commit(lambda: committed.append(number), alias)
        transaction.set_rollback(number == 2, alias)

    @node.handler("write", retry=ONCE)
    async def write(job):
        await job.transaction("insert", insert, job.payload, using=alias)

    await (await node.schedule("write", 1)).result(20)
    with pytest.raises(JobFailed, match="TransactionManagementError"):
        await (await node.schedule("write", 2)).result(20)
    assert (committed, await numbers()) == ([1], [1])


@pytest.mark.skipif(PGBOUNCER is None, reason="PgBouncer is not installed")
async def test_behind_pgbouncer(make_node, pooled, numbers):  # noqa: F811
    def insert(given, number: int) -> None:
        execute(given, f"INSERT INTO numbers VALUES ({number})")
        if current_step().attempt == 1:
            raise RuntimeError("once")

    async with make_node(pooled, poll_interval=0.05) as node:

        @node.handler("write", retry=QUICK)
        async def write(job):
            await job.transaction("Django", insert, 1, using=django_alias(pooled))
            await job.transaction("SQLAlchemy", insert, 2, using=sessionmaker(engine_on(pooled)))

        await (await node.schedule("write")).result(20)
    assert await numbers() == [1, 2]


async def test_an_async_sessionmaker_on_psycopg(node, dsn, numbers):
    async def insert(session) -> None:
        await session.execute(text("INSERT INTO numbers VALUES (1)"))
        if current_step().attempt == 1:
            raise RuntimeError("once")

    @node.handler("write", retry=QUICK)
    async def write(job):
        await job.transaction("insert", insert, using=async_sessionmaker(engine_on(dsn, create_async_engine)))

    await (await node.schedule("write")).result(20)
    assert await numbers() == [1]


async def test_a_wrong_using_fails_the_job_at_once_and_never_calls_the_function(node, dsn, server_dsn):
    calls = []

    async def coroutine(given) -> None:
        calls.append(given)

    wrong = {
        "another database": (calls.append, django_alias(server_dsn)),
        "'nowhere' is none": (calls.append, "nowhere"),
        "is SQLite": (calls.append, django_alias(dsn, ENGINE="django.db.backends.sqlite3")),
        "AUTOCOMMIT": (calls.append, sessionmaker(engine_on(dsn, isolation_level="AUTOCOMMIT"))),
        "one engine": (calls.append, sessionmaker()),
        "plain def": (coroutine, django_alias(dsn)),
    }

    @node.handler("write")
    async def write(job):
        fn, using = wrong[job.payload]
        await job.transaction("insert", fn, using=using)

    for complaint in wrong:
        with pytest.raises(JobFailed, match=complaint):
            await (await node.schedule("write", complaint)).result(10)
    assert calls == []
