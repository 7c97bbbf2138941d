import os
import threading

from django.db import connection, transaction

from library.api import task
from library.models import Book

running, go_on = threading.Event(), threading.Event()


class OutOfPrint(Exception): ...


@task
def echo(*args, **kwargs):
    return [args, kwargs]


@task
def add_book(title):
    return Book.objects.create(title=title).title


@task
async def add_book_async(title):
    return (await Book.objects.acreate(title=title)).title


@task
def fail(kind):
    if kind == "unstorable":
        return object()
    raise {"own": OutOfPrint, "builtin": ValueError, "exit": SystemExit}[kind]("no more")


@task(takes_context=True, priority=5, queue_name="mail")
def describe(context):
    result = context.task_result
    return [context.attempt, result.id, result.status, result.task.priority, result.task.queue_name]


@task(takes_context=True)
def flaky(context, succeeds_at):
    if context.attempt < succeeds_at:
        raise OutOfPrint(context.attempt)
    return context.attempt


@task
def wait():
    running.set()
    assert go_on.wait(30)


@task
def in_turn(title):
    Book.objects.create(title=title)


def reader_of(reader, title):
    return reader


@task
def for_reader(reader, title): ...


@task
def process_id(fails=False):
    if fails:
        raise OutOfPrint
    return [os.getpid(), Book.objects.count()]


@task
def nightly():
    Book.objects.create(title="nightly")


@task
def leave_open(how):
    if how == "atomic":
        transaction.atomic().__enter__()
    elif how == "autocommit":
        transaction.set_autocommit(False)
    else:
        connection.cursor().execute("BEGIN")
    Book.objects.create(title="uncommitted")
