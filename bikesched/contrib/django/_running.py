"""The handler of every task."""

from __future__ import annotations

from typing import Any

from django.utils import timezone

from bikesched import BlockingJob, Retry, Suspended
from bikesched._run.context import run_summary, running
from bikesched._run.outcome import judge
from bikesched.contrib.django._orm import refuse_open_transactions
from bikesched.contrib.django._results import as_json, local, task_error, task_in, worker_ids
from bikesched.contrib.django._tasks_api import TaskContext, TaskResult, TaskResultStatus, signals

_set = object.__setattr__  # a TaskResult is frozen, and its backend updates it


def run_task(sender: type, retry: Retry, job: BlockingJob[Any]) -> Any:
    """An async task runs here too, as Django's `call` runs it, so that its queries use this thread's connection."""
    payload, run, now = job.payload or {}, run_summary(), timezone.now()
    task = task_in(job.name, payload)
    result: TaskResult[Any] = TaskResult(
        task=task,
        id=str(job.id),
        status=TaskResultStatus.RUNNING,
        enqueued_at=local(job.created_at),
        started_at=now,
        last_attempted_at=now,
        finished_at=None,
        args=payload.get("args", []),
        kwargs=payload.get("kwargs", {}),
        backend=task.backend,
        errors=[],
        worker_ids=worker_ids(job.attempt, None if run is None else run.node_name),
    )

    def finish(status: TaskResultStatus) -> None:
        if getattr(running.get(), "outcome", None) is None:  # else it was cancelled or timed out, and this is void
            _set(result, "status", status)
            _set(result, "finished_at", timezone.now())
            signals.task_finished.send_robust(sender, task_result=result)  # a receiver must not repeat the task

    try:
        signals.task_started.send(sender, task_result=result)
        context = (TaskContext(task_result=result),) if task.takes_context else ()
        value = as_json(task.call(*context, *result.args, **result.kwargs))
        refuse_open_transactions()  # before task_finished tells of a success
    except Suspended:
        raise
    except BaseException as error:
        if judge(error, retry, job.attempt, job.max_attempts).kind != "failed":
            raise
        result.errors.append(task_error(failure := error))
        if run is None or not run.conceals:
            finish(TaskResultStatus.FAILED)
            raise
    else:
        _set(result, "_return_value", value)
        finish(TaskResultStatus.SUCCESSFUL)
        return value
    finish(TaskResultStatus.FAILED)  # outside the except block, where Django's receiver finds no exception to log
    raise failure
