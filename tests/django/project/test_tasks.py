"""The backend, as Django's documentation of tasks describes one."""

import os
import sys
from contextlib import contextmanager
from datetime import datetime, timedelta
from uuid import uuid4

import pytest
from asgiref.sync import async_to_sync
from django.db import transaction
from django.utils import timezone
from django.utils.safestring import mark_safe
from library import tasks
from library.api import TaskResultStatus, default_task_backend, exceptions, signals
from library.elsewhere import hidden
from library.models import Book

from bikesched import JobCancelled
from bikesched.contrib.django import Backend, bikesched

READY, RUNNING = TaskResultStatus.READY, TaskResultStatus.RUNNING
SUCCESSFUL, FAILED = TaskResultStatus.SUCCESSFUL, TaskResultStatus.FAILED


def settled(harness, *results):
    harness.settle()
    for result in results:
        result.refresh()
    return results[0] if len(results) == 1 else results


def titles():
    return list(Book.objects.order_by("id").values_list("title", flat=True))


@contextmanager
def received():
    seen = []

    def receive(signal, sender, task_result, **_):
        assert sender is Backend
        name = next(name for name, value in vars(signals).items() if value is signal)
        value = task_result.return_value if task_result.status == SUCCESSFUL else sys.exc_info()[0]
        seen.append((task_result.id, name, task_result.status, value))

    for signal in (signals.task_enqueued, signals.task_started, signals.task_finished):
        signal.connect(receive)
    yield lambda result: sorted(entry[1:] for entry in seen if entry[0] == result.id)


def test_a_result_follows_its_task_from_ready_to_successful(harness):
    with transaction.atomic():
        result = tasks.wait.enqueue()
        result.refresh()
        assert (result.status, result.attempts, result.started_at, result.backend) == (READY, 0, None, "default")
    assert tasks.running.wait(30)
    result.refresh()
    assert (result.status, result.attempts, result.is_finished) == (RUNNING, 1, False)
    with pytest.raises(ValueError, match="not finished"):
        _ = result.return_value
    tasks.go_on.set()
    settled(harness, result)
    assert (result.status, result.return_value, result.errors, result.attempts) == (SUCCESSFUL, None, [], 1)
    assert result.enqueued_at <= result.started_at == result.last_attempted_at <= result.finished_at


def test_values_arrive_as_through_json_and_results_are_found_by_id(harness):
    result = settled(harness, tasks.echo.enqueue((1, 2), {3: None}, mark_safe("<b>"), b"bytes", nul="\0"))
    expected = [[[1, 2], {"3": None}, "<b>", "bytes"], {"nul": "\0"}]
    assert result.return_value == [result.args, result.kwargs] == expected
    assert tasks.echo.get_result(result.id) == default_task_backend.get_result(result.id) == result
    with pytest.raises(exceptions.TaskResultMismatch):
        tasks.add_book.get_result(result.id)
    for unknown in ("nonsense", str(uuid4()), str(bikesched.sync.schedule("no-task").id)):
        with pytest.raises(exceptions.TaskResultDoesNotExist):
            tasks.echo.get_result(unknown)
    with pytest.raises(TypeError):
        tasks.echo.enqueue(datetime.now())


def test_a_task_has_one_attempt_and_its_error_is_kept(harness):
    kinds = {"own": tasks.OutOfPrint, "builtin": ValueError, "exit": SystemExit, "unstorable": TypeError}
    for result, kind in zip(settled(harness, *map(tasks.fail.enqueue, kinds)), kinds.values(), strict=True):
        [error] = result.errors
        assert (result.status, result.attempts, error.exception_class) == (FAILED, 1, kind)
        assert error.traceback.startswith("Traceback")


def test_signals_come_once_each_and_a_failure_is_the_exception_being_handled(harness):
    def broken(**_):
        raise RuntimeError

    signals.task_finished.connect(broken)
    with received() as signals_of:
        good, bad = settled(harness, tasks.add_book.enqueue("a"), tasks.fail.enqueue("own"))
        flaky = tasks.flaky.enqueue(2)
        harness.advance(60)
    signals.task_finished.disconnect(broken)
    enqueued, started = ("task_enqueued", READY, None), ("task_started", RUNNING, None)
    assert signals_of(good) == [enqueued, ("task_finished", SUCCESSFUL, "a"), started]
    assert signals_of(bad) == [enqueued, ("task_finished", FAILED, tasks.OutOfPrint), started]
    assert signals_of(flaky) == [enqueued, ("task_finished", SUCCESSFUL, 2), started, started]
    assert good.status == SUCCESSFUL


def test_priorities_queues_and_the_context(harness):
    assert default_task_backend.supports_priority
    with transaction.atomic():
        for priority in (0, -100, 100, 1):
            tasks.in_turn.using(priority=priority).enqueue(str(priority))
    bikesched.sync.queue("mail").pause()
    declared, changed = tasks.describe.enqueue(), tasks.describe.using(priority=-3, queue_name="default").enqueue()
    settled(harness, declared, changed)
    assert titles() == ["100", "1", "0", "-100"]
    assert (declared.status, changed.return_value) == (READY, [1, changed.id, "RUNNING", -3, "default"])
    assert tasks.describe.get_result(changed.id).task == changed.task
    bikesched.sync.queue("mail").resume()
    assert settled(harness, declared).return_value == [1, declared.id, "RUNNING", 5, "mail"]


@pytest.mark.parametrize("use_tz", [True, False])
def test_run_after_defers_a_task(harness, settings, use_tz):
    assert default_task_backend.supports_defer
    settings.USE_TZ = use_tz
    run_after = timezone.now() + timedelta(minutes=10)
    result = tasks.echo.using(run_after=run_after).enqueue()
    harness.advance(timedelta(minutes=9))
    assert settled(harness, result).status == READY
    harness.advance(timedelta(minutes=2))
    assert settled(harness, result).status == SUCCESSFUL
    assert abs(result.started_at - run_after) < timedelta(seconds=1)
    assert tasks.echo.get_result(result.id).task.run_after == run_after


def test_async_tasks_and_the_async_api(harness):
    assert default_task_backend.supports_async_task and default_task_backend.supports_get_result
    result = async_to_sync(tasks.add_book_async.aenqueue)("a")
    harness.settle()
    async_to_sync(result.arefresh)()
    assert result.return_value == async_to_sync(tasks.add_book_async.aget_result)(result.id).return_value == "a"


def test_options_give_retries_groups_and_recurrences(harness):
    lucky, hopeless = settled(harness, tasks.flaky.enqueue(3), tasks.flaky.enqueue(9))
    assert (lucky.status, lucky.attempts, lucky.errors[0].exception_class) == (READY, 1, tasks.OutOfPrint)
    patient = tasks.fail.using(backend="patient").enqueue("own")
    grouped = tasks.for_reader.enqueue("ada", title="a")
    harness.advance(timedelta(days=1))
    settled(harness, lucky, hopeless, patient)
    assert (lucky.return_value, hopeless.status, hopeless.attempts) == (3, FAILED, 3)
    assert (patient.status, patient.attempts, patient.backend) == (FAILED, 2, "patient")
    assert bikesched.sync.job(grouped.id).info().group == "ada"
    assert titles() == ["nightly"]


def test_a_task_can_run_in_a_process_with_the_tests_database(harness):
    Book.objects.create(title="a")
    pid, books = settled(harness, tasks.process_id.enqueue()).return_value
    assert (pid != os.getpid(), books) == (True, 1)


def test_a_task_that_fails_in_a_process_keeps_its_own_error(harness):
    assert settled(harness, tasks.process_id.enqueue(fails=True)).errors[0].exception_class is tasks.OutOfPrint


def test_a_task_outside_tasks_py_runs_under_the_shared_name(harness):
    result = settled(harness, hidden.enqueue(1))
    info = bikesched.sync.job(result.id).info()
    assert (result.return_value, info.name, info.reference) == (-1, "django.tasks.default", "library.elsewhere.hidden")


def test_a_cancelled_task_has_failed(harness):
    result = tasks.echo.using(run_after=timezone.now() + timedelta(hours=1)).enqueue()
    bikesched.sync.job(result.id).cancel()
    settled(harness, result)
    assert (result.status, result.attempts, result.errors[0].exception_class) == (FAILED, 0, JobCancelled)
