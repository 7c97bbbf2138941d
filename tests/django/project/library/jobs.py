import os
import signal

from django.db import connection, transaction

from bikesched import Job, Retry
from bikesched.contrib.django import bikesched
from library.models import Book

ONCE = Retry(attempts=1)


def count_connections() -> int:
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_sleep(0.02)")
        cursor.execute("SELECT count(*) FROM pg_stat_activity WHERE application_name = 'django' AND datname = %s",
                       [connection.settings_dict["NAME"]])  # fmt: skip
        return cursor.fetchone()[0]


@bikesched.handler("count-connections", retry=ONCE)
async def count(job: Job[None]) -> int:
    return await job.step("count", count_connections)


@bikesched.handler("async-orm", retry=ONCE)
async def async_orm(job: Job[None]) -> int:
    return await Book.objects.acount()


def die_once(marker: str) -> None:
    if not os.path.exists(marker):
        open(marker, "w").close()
        os.kill(os.getpid(), signal.SIGKILL)


def shelve(connection, folder: str, moment: str) -> None:
    Book.objects.create(title=moment)
    if moment == "before the commit":
        die_once(f"{folder}/before")
    else:
        transaction.on_commit(lambda: die_once(f"{folder}/after"))


def sessions():
    from sqlalchemy import NullPool, create_engine, orm

    return orm.sessionmaker(create_engine("postgresql+psycopg://", poolclass=NullPool))


def shelve_in_session(session, folder: str) -> None:
    session.connection().exec_driver_sql("INSERT INTO library_book (title) VALUES ('in a session')")
    session.commit()
    die_once(f"{folder}/session")


@bikesched.handler("shelve-and-die", retry=ONCE)
async def shelve_and_die(job: Job[str]) -> None:
    for moment in ("before the commit", "after the commit"):
        await job.transaction(moment, shelve, job.payload, moment, using="default")
    await job.transaction("with SQLAlchemy", shelve_in_session, job.payload, using=sessions())
