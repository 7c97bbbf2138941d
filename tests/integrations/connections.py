"""Every kind of connection that is not asyncpg's, behind one interface."""

import asyncio
import inspect
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from uuid import uuid4

import django
import psycopg
from django.conf import settings
from django.db import connections
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import namedtuple_row
from psycopg.types.string import TextBinaryLoader, TextLoader
from sqlalchemy import NullPool, create_engine
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session, scoped_session, sessionmaker

ASYNC_KINDS = ["psycopg async", "SQLAlchemy async session", "SQLAlchemy async connection"]
BLOCKING_KINDS = ["psycopg", "SQLAlchemy session", "SQLAlchemy scoped session", "SQLAlchemy connection", "Django"]
KINDS = ASYNC_KINDS + BLOCKING_KINDS


def engine_on(dsn, create=create_engine, **options):
    arguments = conninfo_to_dict(dsn) | {"prepare_threshold": None}
    return create("postgresql+psycopg://", connect_args=arguments, **{"poolclass": NullPool, **options})


def django_alias(dsn, **database):
    """Adds a database to Django's settings."""
    if not settings.configured:
        settings.configure(USE_TZ=False)  # so that Django's loaders give naive times
        django.setup()
    options, alias = conninfo_to_dict(dsn), uuid4().hex
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": options.pop("dbname"), "OPTIONS": options} | database
    connections.settings[alias] = connections.configure_settings({"default": database})["default"]
    return alias


class Caller:
    """Uses one connection with the face that fits it. A blocking one stays on one thread."""

    def __init__(self, kind, bikesched, thread):
        self.kind, self._thread = kind, thread
        self.face = bikesched if kind in ASYNC_KINDS else bikesched.sync

    async def run(self, fn, *args, **kwargs):
        if self.kind in BLOCKING_KINDS:
            return await asyncio.wrap_future(self._thread.submit(fn, *args, **kwargs))
        return await result if inspect.isawaitable(result := fn(*args, **kwargs)) else result

    def join(self, method, *args, **kwargs):
        return self.run(method, *args, connection=self.connection, **kwargs)

    def open(self, dsn):
        match self.kind.split():
            case ["psycopg"]:
                return _customised(psycopg.connect(dsn, row_factory=namedtuple_row, prepare_threshold=None))
            case ["psycopg", "async"]:
                return psycopg.AsyncConnection.connect(dsn, prepare_threshold=None)
            case ["SQLAlchemy", "async", "session"]:
                return AsyncSession(engine_on(dsn, create_async_engine))
            case ["SQLAlchemy", "async", "connection"]:
                return engine_on(dsn, create_async_engine).connect()
            case ["SQLAlchemy", "session"]:
                return Session(engine_on(dsn))
            case ["SQLAlchemy", "scoped", "session"]:
                return scoped_session(sessionmaker(engine_on(dsn)))
            case ["SQLAlchemy", "connection"]:
                return engine_on(dsn).connect()
        return connections[django_alias(dsn, AUTOCOMMIT=False)]

    @asynccontextmanager
    async def savepoint_that_rolls_back(self):
        if self.kind == "Django":
            undo = partial(self.connection.savepoint_rollback, await self.run(self.connection.savepoint))
        elif self.kind.startswith("psycopg"):
            await self.run(self.connection.execute, "SAVEPOINT s")
            undo = partial(self.connection.execute, "ROLLBACK TO s")
        else:
            undo = (await self.run(self.connection.begin_nested)).rollback
        yield
        await self.run(undo)


def _customised(connection):
    connection.adapters.register_loader("uuid", TextLoader)
    connection.adapters.register_loader("uuid", TextBinaryLoader)
    return connection


@asynccontextmanager
async def caller_on(kind, dsn, bikesched):
    with ThreadPoolExecutor(1) as thread:
        caller = Caller(kind, bikesched, thread)
        caller.connection = await caller.run(caller.open, dsn)
        try:
            yield caller
        finally:
            await caller.run(caller.connection.close)
