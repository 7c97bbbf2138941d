"""From SQLAlchemy's sessions and connections to the asyncpg connection under them. Imported on first use."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import sqlalchemy
from sqlalchemy.exc import UnboundExecutionError
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, AsyncSession, async_scoped_session

from bikesched._base.arguments import wrong_type
from bikesched._base.errors import InvalidArgument
from bikesched._store.session import Connection


async def driver_of(given: object) -> Connection | None:
    """The asyncpg connection, inside the caller's transaction. None if this is no async session or connection."""
    if isinstance(given, async_scoped_session):
        given = given()
    if isinstance(given, AsyncSession):
        try:
            _check_driver(given.sync_session.get_bind().dialect, "connection")
        except UnboundExecutionError:
            raise InvalidArgument(
                "connection is a session with no default engine: pass await session.connection(bind_arguments=...)"
            ) from None
        return await given.run_sync(lambda session: _begun(session.connection()))
    if isinstance(given, AsyncConnection):
        if given.sync_connection is None or given.closed:
            raise InvalidArgument("connection is not open: use it inside `async with engine.begin() as connection`")
        _check_driver(given.dialect, "connection")
        return await given.run_sync(_begun)
    return None


@asynccontextmanager
async def transaction(using: object) -> AsyncIterator[tuple[AsyncSession, Connection]]:
    """A new session inside a transaction that only this block can end.

    To the session it is a savepoint, so a `commit()` or `rollback()` cannot separate the work from its record.
    """
    session, engine = _new_session(using)
    async with engine.connect() as connection, session:
        driver = await connection.run_sync(_begun)
        if not driver.is_in_transaction():
            raise InvalidArgument(
                "using has an engine in AUTOCOMMIT mode, which has no transactions. "
                'Bind it to engine.execution_options(isolation_level="READ COMMITTED")'
            )
        session.bind = connection
        session.sync_session.bind = connection.sync_connection
        session.sync_session.join_transaction_mode = "create_savepoint"
        if session.sync_session.get_bind() is not connection.sync_connection:
            raise InvalidArgument("using must make sessions that run every statement on the engine they are bound to")
        yield session, driver
        await session.commit()
        await connection.commit()


def _new_session(using: object) -> tuple[AsyncSession, AsyncEngine]:
    factory = using.session_factory if isinstance(using, async_scoped_session) else using
    if not callable(factory) or not isinstance(session := factory(), AsyncSession):
        raise wrong_type("using", "a SQLAlchemy async_sessionmaker", using)
    engine = getattr(session, "bind", None)
    if not isinstance(engine, AsyncEngine) or getattr(session, "binds", None):
        raise InvalidArgument(
            "using must make sessions that are bound to one engine, as async_sessionmaker(engine) does"
        )
    _check_driver(engine.dialect, "using")
    return session, engine


def _check_driver(dialect: sqlalchemy.Dialect, argument: str) -> None:
    if dialect.driver != "asyncpg":
        raise InvalidArgument(
            f"{argument} must be on a postgresql+asyncpg engine, not {dialect.name}+{dialect.driver}. "
            "With other PostgreSQL drivers, call the SQL functions bikesched_schedule and bikesched_publish"
        )


def _begun(connection: sqlalchemy.Connection) -> Connection:
    """SQLAlchemy sends BEGIN only with its own first statement. Before that, ours would commit by itself."""
    if not connection.in_transaction() or connection.invalidated or not _driver(connection).is_in_transaction():
        connection.exec_driver_sql("SELECT")
    return _driver(connection)


def _driver(connection: sqlalchemy.Connection) -> Connection:
    driver: Connection | None = connection.connection.driver_connection
    assert driver is not None
    return driver
