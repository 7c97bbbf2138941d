"""From SQLAlchemy's sessions and connections to the driver's connection under them. Imported on first use.

SQLAlchemy's async classes wrap these, and are in a module of their own because they need greenlet.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, cast

import sqlalchemy
from sqlalchemy.exc import UnboundExecutionError
from sqlalchemy.orm import Session, scoped_session

from bikesched._base.errors import InvalidArgument
from bikesched._store.adapter import Adapter
from bikesched._store.session import Connection

if TYPE_CHECKING:
    from bikesched._store.psycopg_adapter import BlockingAdapter

ONE_ENGINE = "using must make sessions that are bound to one engine, as sessionmaker(engine) does"


def driver_of(given: object) -> Connection | Adapter | None:
    """The driver's connection, inside the caller's transaction. None if this is no session or connection."""
    if isinstance(given, scoped_session):
        given = given()
    if isinstance(given, Session):
        try:
            check_driver(given.get_bind().dialect, "connection")
        except UnboundExecutionError:
            raise InvalidArgument(
                "connection is a session with no default engine: pass its connection(bind_arguments=...)"
            ) from None
        return _begun(given.connection())
    if isinstance(given, sqlalchemy.Connection):
        if given.closed:
            raise InvalidArgument("connection is not open: use it inside `with engine.begin() as connection`")
        check_driver(given.dialect, "connection")
        return _begun(given)
    return None


@contextmanager
def transaction(session: Session) -> Iterator[tuple[object, BlockingAdapter]]:
    """The new session, inside a transaction that only this block can end."""
    if not isinstance(engine := session.bind, sqlalchemy.Engine) or engine.dialect.is_async:
        raise InvalidArgument(ONE_ENGINE)
    check_driver(engine.dialect, "using")
    with engine.connect() as connection, session:
        yield session, cast("BlockingAdapter", join(connection, session))
        session.commit()
        connection.commit()


def join(connection: sqlalchemy.Connection, session: Session) -> Connection | Adapter:
    """Begin a transaction that is a savepoint to the session, so that its `commit()` and `rollback()` cannot end it."""
    if getattr(session, "binds", None):
        raise InvalidArgument(ONE_ENGINE)
    driver = _begun(connection)
    if not driver.is_in_transaction():
        raise InvalidArgument(
            "using has an engine in AUTOCOMMIT mode, which has no transactions. "
            'Bind it to engine.execution_options(isolation_level="READ COMMITTED")'
        )
    session.bind = connection
    session.join_transaction_mode = "create_savepoint"
    if session.get_bind() is not connection:
        raise InvalidArgument("using must make sessions that run every statement on the engine they are bound to")
    return driver


def check_driver(dialect: sqlalchemy.Dialect, argument: str) -> None:
    if dialect.driver not in ("asyncpg", "psycopg"):
        raise InvalidArgument(
            f"{argument} must be on a postgresql+asyncpg or postgresql+psycopg engine, not {dialect.name}+"
            f"{dialect.driver}. With other PostgreSQL drivers, call the SQL functions bikesched_schedule and "
            "bikesched_publish"
        )


def _begun(connection: sqlalchemy.Connection) -> Connection | Adapter:
    """SQLAlchemy begins only with its own first statement. Before that, its `commit()` would not cover ours."""
    if not connection.in_transaction() or connection.invalidated or not _driver(connection).is_in_transaction():
        connection.exec_driver_sql("SELECT")
    return _driver(connection)


def _driver(connection: sqlalchemy.Connection) -> Connection | Adapter:
    driver = connection.connection.driver_connection
    assert driver is not None
    if connection.dialect.driver == "asyncpg":
        return cast("Connection", driver)
    from bikesched._store.psycopg_adapter import AsyncAdapter, BlockingAdapter

    return AsyncAdapter(driver) if connection.dialect.is_async else BlockingAdapter(driver)
