"""Transactions, the ORM's connections in a worker, and the test's database."""

import asyncio
import gc
import threading
from contextlib import suppress

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.core.exceptions import SynchronousOnlyOperation
from django.core.management import CommandError, call_command
from django.db import connection, transaction
from library import jobs, tasks
from library.models import Book

from bikesched import FixedRate, Mailbox, UsageError
from bikesched.contrib.django import _orm, bikesched


def write_one_of_each(title):
    tasks.add_book.enqueue(title)
    bikesched.sync.schedule("plain", reference=title)
    bikesched.sync.schedule_many("plain", [1], reference=title)
    bikesched.sync.publish("event", title)
    bikesched.sync.send(Mailbox("mailbox", str), title, title)
    bikesched.sync.recurring(title).set("plain", FixedRate(3600))


def test_blocking_calls_join_atomic_and_its_savepoints_unasked(harness):
    with suppress(ZeroDivisionError), transaction.atomic():
        write_one_of_each("rolled back")
        raise ZeroDivisionError
    with transaction.atomic():
        write_one_of_each("kept")
        with transaction.atomic():
            write_one_of_each("in a savepoint")
            transaction.set_rollback(True)
        assert bikesched.sync.admin.jobs().items == []
    harness.settle()
    admin = bikesched.sync.admin
    assert [book.title for book in Book.objects.all()] == [event.key for event in admin.events()] == ["kept"]
    assert [job.reference for job in admin.jobs(name="plain") if job.reference] == ["kept", "kept"]
    assert [recurrence.id for recurrence in admin.recurring(name="plain")] == ["kept"]
    with connection.cursor() as cursor:
        cursor.execute("SELECT count(*) FROM jobs.bikesched_messages")
        assert cursor.fetchone() == (1,)


@pytest.mark.django_db(transaction=True, databases=["default", "twin"])
def test_they_join_atomic_on_another_alias_of_the_same_database():
    with transaction.atomic("twin"):
        write_one_of_each("rolled back")
        transaction.set_rollback(True, "twin")
    assert bikesched.sync.admin.jobs().items == []


async def blocking_in_a_coroutine():
    bikesched.sync.schedule("plain")


@pytest.mark.parametrize(
    "call", [lambda: tasks.echo.aenqueue(), lambda: sync_to_async(bikesched.sync.schedule)("plain")]
)
def test_async_code_inside_atomic_joins_it_or_is_refused(transactional_db, call):
    async def run():
        await call()

    with transaction.atomic():
        async_to_sync(run)()
        with pytest.raises(UsageError, match="inside a transaction on 'default'"):
            asyncio.run(run())
        with pytest.raises(SynchronousOnlyOperation, match="sync_to_async"):
            asyncio.run(blocking_in_a_coroutine())
        with pytest.raises(SynchronousOnlyOperation, match="sync_to_async"):
            async_to_sync(blocking_in_a_coroutine)()
        transaction.set_rollback(True)
    assert bikesched.sync.admin.jobs().items == []
    with asyncio.Runner() as runner:  # one loop, first outside a transaction and then inside one
        runner.run(run())
        with transaction.atomic(), pytest.raises(UsageError, match="async_to_sync"):
            runner.run(run())
        runner.run(sync_to_async(lambda: connection.close())())
    assert len(bikesched.sync.admin.jobs().items) == 1


@pytest.mark.parametrize("how", ["atomic", "autocommit", "BEGIN"])
def test_a_transaction_that_is_left_open_fails_its_task_and_no_other(harness, how):
    result = tasks.leave_open.enqueue(how)
    harness.settle()
    assert "left a transaction open" in tasks.leave_open.get_result(result.id).errors[0].traceback
    tasks.add_book.enqueue("next")
    harness.settle()
    assert [book.title for book in Book.objects.all()] == ["next"]


def test_waiting_for_a_result_before_the_commit_raises(harness):
    with transaction.atomic():
        handle = bikesched.sync.schedule(jobs.async_orm)
        with pytest.raises(UsageError, match="after the atomic"):
            handle.result()
    assert handle.result(30) == 0


def test_150_steps_share_20_connections(harness):
    handles = bikesched.sync.schedule_many(jobs.count, [None] * 150)
    harness.settle()
    assert 2 < max(handle.result() for handle in handles) <= 20 + 2  # and the test's, and the async ORM's


def test_dropped_connections_fail_no_later_job(harness):
    others = """FROM pg_stat_activity
                WHERE pid <> pg_backend_pid() AND application_name = 'django' AND datname = current_database()"""

    def all_succeed():
        with transaction.atomic():
            results = [task.enqueue("a") for task in [tasks.add_book, tasks.add_book_async] * 5]
            handles = [bikesched.sync.schedule(job) for job in (jobs.count, jobs.async_orm)]
        harness.settle()
        assert all(result.task.get_result(result.id).return_value == "a" for result in results)
        assert all(handle.info().state == "succeeded" for handle in handles)

    all_succeed()
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT count(pg_terminate_backend(pid)) {others}")
        assert cursor.fetchone()[0] >= 2
        cursor.execute(f"SELECT pg_terminate_backend(pid, 30000) {others}")  # waits until they have gone
    all_succeed()


def test_a_thread_that_ends_closes_its_connection(transactional_db):
    drivers = []

    def work():
        with _orm.as_around_a_request():
            Book.objects.count()
            drivers.append(connection.connection)

    gc.disable()
    try:
        (thread := threading.Thread(target=work)).start()
        thread.join()
        assert drivers[0].closed
    finally:
        gc.enable()


@pytest.mark.parametrize("again", range(2))
def test_no_job_outlives_its_test(transactional_db, again, capsys):
    tasks.echo.enqueue()
    assert len(bikesched.sync.admin.jobs().items) == 1
    call_command("bikesched", "jobs", "list")
    assert "library.tasks.echo" in capsys.readouterr().out
    with pytest.raises(CommandError, match="exit code 2"):
        call_command("bikesched", "jobs", "show", "nonsense")


def test_a_test_in_a_transaction_sees_its_tasks_but_gets_no_harness(db, bikesched_sync_harness):
    result = tasks.echo.enqueue(1)
    assert tasks.echo.get_result(result.id).args == [1]
    with pytest.raises(UsageError, match="transaction=True"):
        bikesched_sync_harness(bikesched)


def test_a_test_with_no_database_cannot_enqueue():
    with pytest.raises(RuntimeError, match="Database access not allowed"):
        tasks.echo.enqueue()


@pytest.mark.django_db(transaction=True)
async def test_the_async_harness_is_on_djangos_database_too(bikesched_harness):
    harness = await bikesched_harness(bikesched)
    await tasks.add_book.aenqueue("a")
    await harness.settle()
    assert await Book.objects.acount() == 1
