"""SQLAlchemy's sessions and connections as `connection=` and `using=`."""

import asyncio

import asyncpg
import psycopg
import pytest
from sqlalchemy import create_engine, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import async_scoped_session, async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from bikesched import InvalidArgument, JobFailed, WrongType
from tests.support.nodes import QUICK
from tests.support.waiting import until


class Base(DeclarativeBase): ...


class Row(Base):
    __tablename__ = "rows"
    id: Mapped[int] = mapped_column(primary_key=True)


@pytest.fixture
async def make_engine(dsn):
    engines = []

    def make(to=dsn, **options):
        engines.append(create_async_engine("postgresql+asyncpg://", connect_args={"dsn": to}, **options))
        return engines[-1]

    yield make
    for engine in engines:
        await engine.dispose()


@pytest.fixture
async def engine(make_engine, db):
    await db.execute("CREATE TABLE rows (id integer PRIMARY KEY)")
    return make_engine()


async def count(db, table):
    return await db.fetchval(f"SELECT count(*) FROM {table}")


@pytest.mark.parametrize("kind", ["session", "scoped", "connection"])
async def test_jobs_and_events_share_the_transactions_fate_also_as_its_first_statement(node, engine, db, kind):
    @node.handler("echo")
    async def echo(job):
        return job.payload

    maker = async_sessionmaker(engine)
    scoped = async_scoped_session(maker, asyncio.current_task)
    given = {"session": maker(), "scoped": scoped}.get(kind) or await engine.connect()
    for _ in range(2):  # the second time, the connection is known and nothing precedes the insert
        await node.schedule("echo", 0, connection=given)
        await node.publish("event", "key", connection=given)
        await given.rollback()
    await node.publish("event", "key", connection=given)
    [handle] = await node.schedule_many("echo", [1], connection=given)
    assert (await count(db, "bikesched_jobs"), await count(db, "bikesched_events")) == (0, 0)
    await given.commit()
    await given.close()
    assert await handle.result(20) == 1
    assert (await count(db, "bikesched_jobs"), await count(db, "bikesched_events")) == (1, 1)


async def test_a_savepoint_takes_its_job_with_it_and_a_duplicate_key_aborts_nothing(node, engine, db):
    async with async_sessionmaker(engine).begin() as session:
        kept = await node.schedule("a", idempotency_key=1, connection=session)
        savepoint = await session.begin_nested()
        await node.schedule("b", connection=session)
        await savepoint.rollback()
        again = await node.schedule("a", idempotency_key=1, connection=session)
        session.add(Row(id=1))
    assert (again.id, again.created) == (kept.id, False)
    assert (await count(db, "bikesched_jobs"), await count(db, "rows")) == (1, 1)


async def test_a_pooled_connection_that_died_is_sqlalchemys_error_and_is_replaced(node, engine, db):
    async with engine.begin() as connection:
        backend = await connection.scalar(text("SELECT pg_backend_pid()"))
    await db.execute("SELECT pg_terminate_backend($1, 20000)", backend)
    with pytest.raises(DBAPIError) as raised:
        async with engine.begin() as connection:
            await node.schedule("a", connection=connection)
    assert raised.value.connection_invalidated
    async with engine.begin() as connection:
        await node.schedule("a", connection=connection)
    assert await count(db, "bikesched_jobs") == 1


async def test_on_an_autocommit_engine_the_job_commits_like_any_statement(node, make_engine, db):
    async with make_engine(isolation_level="AUTOCOMMIT").connect() as connection:
        await node.schedule("a", connection=connection)
        assert await count(db, "bikesched_jobs") == 1


async def test_the_engines_isolation_level_is_kept(node, make_engine):
    async with make_engine(isolation_level="SERIALIZABLE").begin() as connection:
        await node.schedule("a", connection=connection)
        assert await connection.scalar(text("SHOW transaction_isolation")) == "serializable"


async def test_unsupported_kinds_are_refused_before_anything_is_written(node, engine, dsn, db):
    async with asyncpg.create_pool(dsn, min_size=0) as pool:
        with psycopg.connect(dsn) as blocking:
            for wrong in (
                pool,
                blocking,
                engine,
                async_sessionmaker(engine),
                Session(create_engine("sqlite://")),
            ):
                with pytest.raises(WrongType, match=f"connection must be .* not .*{type(wrong).__name__}"):
                    await node.schedule("a", connection=wrong)
    unusable = {
        "no default engine": async_sessionmaker()(),
        "not open": engine.connect(),
    }
    for complaint, wrong in unusable.items():
        with pytest.raises(InvalidArgument, match=complaint):
            await node.publish("a", "key", connection=wrong)
    assert (await count(db, "bikesched_jobs"), await count(db, "bikesched_events")) == (0, 0)


async def test_another_database_is_refused_and_its_transaction_goes_on(node, make_engine, server_dsn):
    async with async_sessionmaker(make_engine(server_dsn)).begin() as session:
        with pytest.raises(InvalidArgument, match="another database"):
            await node.schedule("a", connection=session)
        assert await session.scalar(text("SELECT 1")) == 1


@pytest.mark.parametrize("commits", [False, True])
async def test_a_transaction_step_commits_once_with_its_record(node, engine, db, commits):
    maker, calls = async_sessionmaker(engine), []

    async def insert(session, number: int) -> int:
        calls.append(number)
        session.add(Row(id=number))
        await node.schedule("follow-up", connection=session)
        if commits:
            await session.commit()
        if len(calls) == 1:
            raise RuntimeError("once")
        return number

    @node.handler("write", retry=QUICK)
    async def write(job):
        number = await job.transaction("insert", insert, 5, using=maker)
        await job.sleep("replay", 0.01)
        return number

    assert await (await node.schedule("write")).result(20) == 5
    assert (calls, await count(db, "rows"), await count(db, "bikesched_jobs")) == ([5, 5], 1, 2)
    assert engine.pool.checkedout() == 0


async def test_a_failure_in_the_last_flush_fails_the_step(node, engine, db):
    await db.execute("INSERT INTO rows VALUES (1)")
    scoped = async_scoped_session(async_sessionmaker(engine), asyncio.current_task)

    async def insert(session) -> None:
        session.add(Row(id=1))

    @node.handler("write", retry=QUICK)
    async def write(job):
        await job.transaction("insert", insert, using=scoped)

    with pytest.raises(JobFailed, match="IntegrityError"):
        await (await node.schedule("write")).result(20)


async def test_a_cancelled_step_rolls_back_and_returns_its_connection(node, engine, db):
    inside = asyncio.Event()

    async def insert(session) -> None:
        await session.execute(text("INSERT INTO rows VALUES (1)"))
        inside.set()
        await session.execute(text("SELECT pg_sleep(60)"))

    @node.handler("write")
    async def write(job):
        await job.transaction("insert", insert, using=async_sessionmaker(engine))

    handle = await node.schedule("write")
    await inside.wait()
    await handle.cancel()
    await db.execute("INSERT INTO rows VALUES (1)", timeout=20)
    await until(lambda: engine.pool.checkedout() == 0)


async def test_a_wrong_using_fails_the_job_at_once_and_never_calls_the_function(node, engine, make_engine, server_dsn):
    wrong = {
        "another database": async_sessionmaker(make_engine(server_dsn)),
        "AUTOCOMMIT": async_sessionmaker(make_engine(isolation_level="AUTOCOMMIT")),
        "one engine": async_sessionmaker(engine, binds={Row: make_engine()}),
        "async_sessionmaker": object,
    }
    calls = []

    @node.handler("write")
    async def write(job):
        await job.transaction("insert", calls.append, using=wrong[job.payload])

    for complaint in wrong:
        with pytest.raises(JobFailed, match=complaint):
            await (await node.schedule("write", complaint)).result(10)
    assert calls == []
